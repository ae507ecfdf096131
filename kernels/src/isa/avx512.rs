//! x86-64 with AVX-512 (F, BW, DQ and VL): Skylake servers, Zen 4 and later.

use std::arch::x86_64::*;

use super::simd::{SIGNED, Simd, intrinsics};
use super::x86::{QuadSums, opaque, sums_in_16_bits};

/// `VNNI` adds `vpdpbusd`, which multiplies bytes and sums them in one step: Cascade Lake, Zen 4 and later.
#[derive(Clone, Copy, Debug)]
pub struct Avx512<const VNNI: bool>(());

impl<const VNNI: bool> Avx512<VNNI> {
    pub(super) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"));
        present.then_some(Self(()))
    }
}

type F = __m512;
type I = __m512i;

/// `vector`, all of which the optimizer must take to be needed. Where only some words of each quad are, it would
/// otherwise load those alone, and join them with more instructions, which all wait for the one shuffle port.
#[inline]
#[target_feature(enable = "avx512f")]
fn whole(mut vector: I) -> I {
    // SAFETY: there is no instruction, so the value stays what it was.
    unsafe { std::arch::asm!("/* {} */", inout(zmm_reg) vector, options(pure, nomem, nostack, preserves_flags)) };
    vector
}

/// The longest table that is searched by shuffles. Beyond it, the gather instruction is as fast.
const MAX_SHUFFLED: usize = 256;

/// [`Simd::gather`]: the low five bits of an index pick from each 32 entries, and each further bit halves the choice.
///
/// # Safety
/// The CPU has AVX-512.
#[inline(always)]
unsafe fn shuffled_entries(table: &[u32], indices: I) -> I {
    // SAFETY: the caller vouches for the instructions, and they touch no memory.
    unsafe {
        let mut picks = [indices; MAX_SHUFFLED / 32];
        for (pick, &entries) in picks.iter_mut().zip(table.as_chunks::<32>().0) {
            let [low, high] = bytemuck::cast(entries);
            *pick = _mm512_permutex2var_epi32(low, indices, high);
        }
        for bit in [128, 64, 32] {
            let is_set = _mm512_test_epi32_mask(indices, _mm512_set1_epi32(bit as i32));
            for i in 0..if bit < table.len() { bit / 32 } else { 0 } {
                picks[i] = _mm512_mask_blend_epi32(is_set, picks[i], picks[i + bit / 32]);
            }
        }
        picks[0]
    }
}

impl QuadSums for Avx512<true> {
    intrinsics! {
        fn add_quads(sums: I, unsigned: I, signed: I) -> I { _mm512_dpbusd_epi32(sums, unsigned, signed) }
    }
}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;
    const UNROLLS_RUNS: bool = true;
    const PAIRS_FOR_MANY: bool = true;
    const MULTIPLIES_HALVES: bool = true;
    type F = F;
    type I = I;
    type Mask = __mmask16;

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn with_avx512<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn with_vnni<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found these features.
        unsafe { if VNNI { with_vnni(kernel) } else { with_avx512(kernel) } }
    }

    intrinsics! {
        fn splat(x: f32) -> F { _mm512_set1_ps(x) }
        fn add(a: F, b: F) -> F { _mm512_add_ps(a, b) }
        fn sub(a: F, b: F) -> F { _mm512_sub_ps(a, b) }
        fn mul(a: F, b: F) -> F { _mm512_mul_ps(a, b) }
        fn div(a: F, b: F) -> F { _mm512_div_ps(a, b) }
        fn mul_add(a: F, b: F, c: F) -> F { _mm512_fmadd_ps(a, b, c) }
        fn min(a: F, b: F) -> F { _mm512_min_ps(a, b) }
        fn max(a: F, b: F) -> F { _mm512_max_ps(a, b) }
        fn round(a: F) -> F { _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(a) }
        fn less(a: F, b: F) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b) }
        fn select(mask: __mmask16, yes: F, no: F) -> F { _mm512_mask_blend_ps(mask, no, yes) }
        fn truncate(a: F) -> I { _mm512_cvttps_epi32(a) }
        fn to_float(a: I) -> F { _mm512_cvtepi32_ps(a) }
        fn splat_bits(bits: u32) -> I { _mm512_set1_epi32(bits as i32) }
        fn and(a: I, b: I) -> I { _mm512_and_si512(a, b) }
        fn or(a: I, b: I) -> I { _mm512_or_si512(a, b) }
        fn xor(a: I, b: I) -> I { _mm512_xor_si512(a, b) }
        fn even_words(a: I, b: I) -> I { bytemuck::cast(_mm512_shuffle_ps::<0x88>(bytemuck::cast(a), bytemuck::cast(b))) }
        fn odd_words(a: I, b: I) -> I { bytemuck::cast(_mm512_shuffle_ps::<0xdd>(bytemuck::cast(a), bytemuck::cast(b))) }
        fn spread_halves(a: I) -> I { _mm512_unpacklo_epi16(a, _mm512_setzero_si512()) }
        fn add_ints(a: I, b: I) -> I { _mm512_add_epi32(a, b) }
        fn mul_ints(a: I, b: I) -> I { _mm512_mullo_epi32(a, b) }
        fn multiply_add_words(a: I, b: I, sum: I) -> I {
            if VNNI { _mm512_dpwssd_epi32(sum, a, b) } else { _mm512_add_epi32(sum, _mm512_madd_epi16(a, b)) }
        }
        fn shift_left(a: I, bits: u32) -> I { _mm512_sllv_epi32(a, _mm512_set1_epi32(bits as i32)) }
        fn shift_right(a: I, bits: u32) -> I { _mm512_srlv_epi32(a, _mm512_set1_epi32(bits as i32)) }
        fn look_up(bytes: I, table: [i8; 16]) -> I { _mm512_shuffle_epi8(bytemuck::cast([table; 4]), bytes) }
        fn low_f16(a: I) -> F { _mm512_cvtph_ps(_mm512_cvtepi32_epi16(a)) }
        fn store_f16(a: F, to: &mut [[u8; 2]]) -> () {
            to[..16].copy_from_slice(bytemuck::cast_slice(&[_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)]))
        }
        fn store_bytes(a: I, to: &mut [i8]) -> () {
            to[..16].copy_from_slice(bytemuck::cast_slice(&[_mm512_cvtepi32_epi8(a)]))
        }
        fn prefetch(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }

        fn dot(top: u8, codes: &[I], activations: &[u32]) -> I {{
            if VNNI {
                return Avx512::<true>(()).dots(top, codes, [activations])[0];
            }
            let zero = _mm512_setzero_si512();
            let mut total = zero;
            let mut pairs = zero;
            for i in 0..codes.len() {
                let mut w = codes[i];
                let mut a = _mm512_set1_epi32(activations[i] as i32);
                if top == SIGNED {
                    // `maddubs` wants one side unsigned, so a signed code hands its sign to the activation.
                    (w, a) = (_mm512_abs_epi8(w), _mm512_mask_sub_epi8(a, _mm512_movepi8_mask(w), zero, a));
                }
                pairs = _mm512_add_epi16(pairs, _mm512_maddubs_epi16(w, a));
                if (i + 1) % sums_in_16_bits(top) == 0 || i + 1 == codes.len() {
                    total = _mm512_add_epi32(total, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
                    pairs = zero;
                }
            }
            total
        }}
    }

    #[inline(always)]
    fn any(self, mask: __mmask16) -> bool {
        mask != 0
    }

    #[inline(always)]
    fn gather(self, table: &[u32], indices: I) -> I {
        assert!(table.len().is_power_of_two() && table.len() < 1 << 31);
        if (32..=MAX_SHUFFLED).contains(&table.len()) {
            // SAFETY: `self` vouches for the instructions.
            return unsafe { shuffled_entries(table, indices) };
        }
        // SAFETY: the mask keeps each index within the table, and `self` vouches for the instructions.
        unsafe { _mm512_i32gather_epi32::<4>(self.field(indices, 0, table.len() as u32 - 1), table.as_ptr().cast()) }
    }

    #[inline(always)]
    unsafe fn read_columns(self, first: *const u8, stride: usize) -> [I; 4] {
        // SAFETY: the caller vouches for 16 bytes of each row, and `self` for the instructions.
        unsafe {
            let mut rows = [_mm512_setzero_si512(); 4];
            let mut row = first;
            let apart = 4 * stride;
            for four in &mut rows {
                *four = _mm512_castsi128_si512(_mm_loadu_si128(row.cast()));
                *four = _mm512_inserti32x4::<1>(*four, _mm_loadu_si128(row.add(apart).cast()));
                *four = _mm512_inserti32x4::<2>(*four, _mm_loadu_si128(row.add(2 * apart).cast()));
                *four = _mm512_inserti32x4::<3>(*four, _mm_loadu_si128(row.add(3 * apart).cast()));
                *four = whole(*four);
                row = opaque(row.wrapping_add(stride));
            }
            let a = _mm512_unpacklo_epi32(rows[0], rows[1]);
            let b = _mm512_unpackhi_epi32(rows[0], rows[1]);
            let c = _mm512_unpacklo_epi32(rows[2], rows[3]);
            let d = _mm512_unpackhi_epi32(rows[2], rows[3]);
            [
                _mm512_unpacklo_epi64(a, c),
                _mm512_unpackhi_epi64(a, c),
                _mm512_unpacklo_epi64(b, d),
                _mm512_unpackhi_epi64(b, d),
            ]
        }
    }

    #[inline(always)]
    unsafe fn read_quads(self, first: *const u8, near: usize, far: usize) -> I {
        // SAFETY: the caller vouches for all four quads, and `self` for the instructions.
        unsafe {
            let quads = _mm512_castsi128_si512(_mm_loadu_si128(first.cast()));
            let quads = _mm512_inserti32x4::<1>(quads, _mm_loadu_si128(first.add(near).cast()));
            let quads = _mm512_inserti32x4::<2>(quads, _mm_loadu_si128(first.add(far).cast()));
            _mm512_inserti32x4::<3>(quads, _mm_loadu_si128(first.add(far + near).cast()))
        }
    }

    #[inline(always)]
    unsafe fn read_f16(self, from: *const u8) -> F {
        // SAFETY: the caller vouches for 32 bytes, and `self` for the instructions.
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
    }

    #[inline(always)]
    unsafe fn read_bf16(self, from: *const u8) -> F {
        // SAFETY: the caller vouches for 32 bytes, and `self` for the instructions.
        self.as_float(self.shift_left(unsafe { _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())) }, 16))
    }
}
