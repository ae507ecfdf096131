//! The [`Simd`] operations for aarch64: NEON, which every such CPU has, and its dotprod and i8mm extensions, which
//! multiply bytes faster. A vector has four 32-bit lanes.
//!
//! `simd.rs` says what each operation does. In the dot products, each lane holds the codes (ggml's quants) of a
//! different weight row.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::simd::{SIGNED, Simd, intrinsics};

/// The level of NEON with no extension.
pub(crate) const PLAIN: u8 = 0;
/// The level that adds `sdot`, on Cortex-A55 and A75, Neoverse N1, Apple M1 and later.
pub(crate) const DOTPROD: u8 = 1;
/// The level that also adds `smmla`, on Cortex-A510 and A710, Neoverse V1 and N2, Apple M2 and later.
pub(crate) const I8MM: u8 = 2;

/// NEON with the extensions up to `LEVEL`. Holding one proves that this CPU supports them.
#[derive(Clone, Copy, Debug)]
pub struct Neon<const LEVEL: u8>(());

impl<const LEVEL: u8> Neon<LEVEL> {
    pub(super) fn detect() -> Option<Self> {
        let present = (LEVEL < DOTPROD || is_aarch64_feature_detected!("dotprod"))
            && (LEVEL < I8MM || is_aarch64_feature_detected!("i8mm"));
        if present { Some(Self(())) } else { None }
    }
}

type F = float32x4_t;
type I = uint32x4_t;

// The next four functions use assembly, because Rust has no stable intrinsics for their instructions.

/// Adds to each lane of `sums` the dot product of its four bytes of `codes` with the four bytes in lane `LANE` of
/// `activations`.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot<const LANE: u8>(mut sums: I, codes: I, activations: I) -> I {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]", inout(vreg) sums, in(vreg) codes, in(vreg) activations, const LANE, options(pure, nomem, nostack))
    };
    sums
}

/// Returns the 2 × 2 matrix `sums + a·bᵀ`, where `a` and `b` each hold two rows of eight signed bytes.
#[inline]
#[target_feature(enable = "i8mm")]
fn smmla(mut sums: I, a: I, b: I) -> I {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("smmla {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack))
    };
    sums
}

/// Converts four f16, given as their bits, to f32.
#[inline(always)]
fn widen_f16(halves: uint16x4_t) -> F {
    let floats;
    // SAFETY: every aarch64 CPU has it, and it touches only these registers.
    unsafe { asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
    floats
}

/// Converts four f32 to the bits of four f16.
#[inline(always)]
fn narrow_to_f16(floats: F) -> uint16x4_t {
    let halves;
    // SAFETY: every aarch64 CPU has it, and it touches only these registers.
    unsafe { asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) floats, options(pure, nomem, nostack)) };
    halves
}

/// Loads the first four of `words` as a vector.
#[inline(always)]
fn four_words(words: &[u32]) -> I {
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&words[..4]))
}

/// Returns one vector with the low 64 bits of `a` and of `b`, and one with their high 64 bits.
#[inline(always)]
fn zip_halves(a: I, b: I) -> [I; 2] {
    // SAFETY: every aarch64 CPU has NEON.
    unsafe {
        bytemuck::cast([
            vzip1q_u64(bytemuck::cast(a), bytemuck::cast(b)),
            vzip2q_u64(bytemuck::cast(a), bytemuck::cast(b)),
        ])
    }
}

/// Returns `vector`, with its origin hidden from the optimizer. The optimizer would otherwise shrink a broadcast to
/// half a vector, and then spend an instruction on moving the upper codes down for each `smlal2`.
#[inline(always)]
fn opaque(mut vector: I) -> I {
    // SAFETY: there is no instruction, so the value stays what it was.
    unsafe { asm!("/* {:v} */", inout(vreg) vector, options(pure, nomem, nostack, preserves_flags)) };
    vector
}

/// Computes [`Simd::dot`] without `sdot`. Products gather in 16 bits for as many steps as they cannot overflow, and are
/// then added to 32-bit totals.
#[inline(always)]
fn dot_by_widening(max_code: u8, codes: &[I], activations: &[u32]) -> I {
    let safe_steps = i16::MAX as usize / (127 * if max_code == SIGNED { 128 } else { usize::from(max_code) });
    // SAFETY: every aarch64 CPU has NEON.
    unsafe {
        let mut totals = [vdupq_n_s32(0); 2];
        let mut products = [vdupq_n_s16(0); 2];
        for i in 0..codes.len() {
            let w = vreinterpretq_s8_u32(codes[i]);
            let a = vreinterpretq_s8_u32(opaque(vdupq_n_u32(activations[i])));
            products = [
                vmlal_s8(products[0], vget_low_s8(w), vget_low_s8(a)),
                vmlal_high_s8(products[1], w, a),
            ];
            if (i + 1) % safe_steps == 0 || i + 1 == codes.len() {
                totals = [vpadalq_s16(totals[0], products[0]), vpadalq_s16(totals[1], products[1])];
                products = [vdupq_n_s16(0); 2];
            }
        }
        vreinterpretq_u32_s32(vpaddq_s32(totals[0], totals[1]))
    }
}

impl<const LEVEL: u8> Simd for Neon<LEVEL> {
    const LANES: usize = 4;
    const TILE_VECTORS: usize = 4;
    const UNROLLS_GEMM_TILE: bool = false;
    const HAS_TWO_TOKEN_DOT: bool = LEVEL == I8MM;
    const TWO_VECTORS_FOR_MANY_TOKENS: bool = LEVEL != PLAIN;
    const TWO_VECTORS_FOR_ONE_TOKEN: bool = LEVEL != PLAIN;
    type F = F;
    type I = I;
    type Mask = I;

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        // NEON needs no target feature. As a function of its own, each kernel has a symbol, by which
        // `tools/arm_loops.py` finds it.
        #[inline(never)]
        fn with_neon<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "dotprod")]
        fn with_dotprod<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "dotprod,i8mm")]
        fn with_i8mm<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found the features of this level.
        unsafe {
            if const { LEVEL == I8MM } {
                with_i8mm(kernel)
            } else if const { LEVEL == DOTPROD } {
                with_dotprod(kernel)
            } else {
                with_neon(kernel)
            }
        }
    }

    intrinsics! {
        fn splat(x: f32) -> F { vdupq_n_f32(x) }
        fn add(a: F, b: F) -> F { vaddq_f32(a, b) }
        fn sub(a: F, b: F) -> F { vsubq_f32(a, b) }
        fn mul(a: F, b: F) -> F { vmulq_f32(a, b) }
        fn div(a: F, b: F) -> F { vdivq_f32(a, b) }
        fn mul_add(a: F, b: F, c: F) -> F { vfmaq_f32(c, a, b) }
        fn min(a: F, b: F) -> F { vbslq_f32(vcltq_f32(a, b), a, b) }
        fn max(a: F, b: F) -> F { vbslq_f32(vcgtq_f32(a, b), a, b) }
        fn round(a: F) -> F { vrndnq_f32(a) }
        fn less(a: F, b: F) -> I { vcltq_f32(a, b) }
        fn select(mask: I, yes: F, no: F) -> F { vbslq_f32(mask, yes, no) }
        fn truncate(a: F) -> I { vreinterpretq_u32_s32(vcvtq_s32_f32(a)) }
        fn to_float(a: I) -> F { vcvtq_f32_s32(vreinterpretq_s32_u32(a)) }
        fn splat_bits(bits: u32) -> I { vdupq_n_u32(bits) }
        fn and(a: I, b: I) -> I { vandq_u32(a, b) }
        fn or(a: I, b: I) -> I { vorrq_u32(a, b) }
        fn xor(a: I, b: I) -> I { veorq_u32(a, b) }
        fn add_ints(a: I, b: I) -> I { vaddq_u32(a, b) }
        fn mul_ints(a: I, b: I) -> I { vmulq_u32(a, b) }
        fn any(mask: I) -> bool { vmaxvq_u32(mask) != 0 }
        fn shift_left(a: I, bits: u32) -> I { vshlq_u32(a, vdupq_n_s32(bits as i32)) }
        fn shift_right(a: I, bits: u32) -> I { vshlq_u32(a, vdupq_n_s32(-(bits as i32))) }
        fn look_up(bytes: I, table: [i8; 16]) -> I { vreinterpretq_u32_u8(vqtbl1q_u8(bytemuck::cast(table), vreinterpretq_u8_u32(bytes))) }
        fn low_f16(a: I) -> F { widen_f16(vmovn_u32(a)) }
        fn even_lanes(a: I, b: I) -> I { vuzp1q_u32(a, b) }
        fn odd_lanes(a: I, b: I) -> I { vuzp2q_u32(a, b) }
        fn widen_low_u16(a: I) -> I { vmovl_u16(vget_low_u16(vreinterpretq_u16_u32(a))) }
        fn store_bytes(a: I, to: &mut [i8]) -> () {{
            let bytes: [i8; 8] = bytemuck::cast(vmovn_u16(vcombine_u16(vmovn_u32(a), vdup_n_u16(0))));
            to[..4].copy_from_slice(&bytes[..4]);
        }}
        fn compute_now(a: F) -> F {{
            let mut a = a;
            asm!("/* {:v} */", inout(vreg) a, options(nomem, nostack, preserves_flags));
            a
        }}
        fn prefetch(address: *const u8) -> () { asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }

        fn dot(max_code: u8, codes: &[I], activations: &[u32]) -> I {{
            if LEVEL == PLAIN {
                return dot_by_widening(max_code, codes, activations);
            }
            let mut sums = vdupq_n_u32(0);
            for at in (0..codes.len()).step_by(4) {
                let a = four_words(&activations[at..]);
                sums = sdot::<3>(sdot::<2>(sdot::<1>(sdot::<0>(sums, codes[at], a), codes[at + 1], a), codes[at + 2], a), codes[at + 3], a);
            }
            sums
        }}

        fn dot_two_tokens(_max_code: u8, codes: &[I], activations: [&[u32]; 2]) -> [I; 2] {{
            assert!(Self::HAS_TWO_TOKEN_DOT);
            // Each accumulator is a 2 × 2 matrix of two tokens by two rows. The zips of the codes do not depend on the
            // tokens, so the compiler moves them out of the caller's loop over tokens.
            let mut first_rows = vdupq_n_u32(0);
            let mut last_rows = vdupq_n_u32(0);
            for at in (0..codes.len()).step_by(2) {
                let first_token = four_words(&activations[0][at / 4 * 4..]);
                let second_token = four_words(&activations[1][at / 4 * 4..]);
                let tokens = zip_halves(first_token, second_token)[at / 2 % 2];
                first_rows = smmla(first_rows, tokens, vzip1q_u32(codes[at], codes[at + 1]));
                last_rows = smmla(last_rows, tokens, vzip2q_u32(codes[at], codes[at + 1]));
            }
            zip_halves(first_rows, last_rows)
        }}
    }

    #[inline(always)]
    fn store_f16(self, a: F, to: &mut [[u8; 2]]) {
        to[..4].copy_from_slice(bytemuck::cast_slice(&[narrow_to_f16(a)]));
    }

    #[inline(always)]
    unsafe fn read_transposed(self, first: *const u8, stride: usize) -> [I; 4] {
        // SAFETY: the caller guarantees that 16 bytes of each row can be read.
        unsafe {
            let mut rows = [vdupq_n_u32(0); 4];
            for (r, row) in rows.iter_mut().enumerate() {
                *row = first.add(r * stride).cast::<I>().read_unaligned();
            }
            let [a, c] = zip_halves(vtrn1q_u32(rows[0], rows[1]), vtrn1q_u32(rows[2], rows[3]));
            let [b, d] = zip_halves(vtrn2q_u32(rows[0], rows[1]), vtrn2q_u32(rows[2], rows[3]));
            [a, b, c, d]
        }
    }

    #[inline(always)]
    unsafe fn read_quads(self, first: *const u8, _near: usize, _far: usize) -> I {
        // SAFETY: the caller guarantees that 16 bytes can be read.
        unsafe { first.cast::<I>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn read_f16(self, from: *const u8) -> F {
        // SAFETY: the caller guarantees that 8 bytes can be read.
        widen_f16(unsafe { from.cast::<uint16x4_t>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn read_bf16(self, from: *const u8) -> F {
        // SAFETY: the caller guarantees that 8 bytes can be read.
        self.as_float(unsafe { vshll_n_u16::<16>(from.cast::<uint16x4_t>().read_unaligned()) })
    }
}
