//! aarch64: NEON, which every such CPU has, and the two extensions that multiply bytes faster.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::simd::{SIGNED, Simd, intrinsics};

pub(crate) const PLAIN: u8 = 0;
/// `sdot`: Cortex-A55 and A75, Neoverse N1, Apple M1 and later.
pub(crate) const DOTPROD: u8 = 1;
/// `smmla`: Cortex-A510 and A710, Neoverse V1 and N2, Apple M2 and later.
pub(crate) const I8MM: u8 = 2;

#[derive(Clone, Copy, Debug)]
pub struct Neon<const LEVEL: u8>(());

impl<const LEVEL: u8> Neon<LEVEL> {
    pub(super) fn detect() -> Option<Self> {
        let present = (LEVEL < DOTPROD || is_aarch64_feature_detected!("dotprod"))
            && (LEVEL < I8MM || is_aarch64_feature_detected!("i8mm"));
        present.then_some(Self(()))
    }
}

type F = float32x4_t;
type I = uint32x4_t;

// The intrinsics for the next four instructions are not stable yet.

/// To each lane of `sums`, adds its four bytes of `codes` times the four in lane `LANE` of `activations`.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot<const LANE: u8>(mut sums: I, codes: I, activations: I) -> I {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]", inout(vreg) sums, in(vreg) codes, in(vreg) activations, const LANE, options(pure, nomem, nostack))
    };
    sums
}

/// `sums += a·bᵀ`, where `a` and `b` each hold two rows of eight bytes.
#[inline]
#[target_feature(enable = "i8mm")]
fn smmla(mut sums: I, a: I, b: I) -> I {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("smmla {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack))
    };
    sums
}

#[inline(always)]
fn widen_f16(halves: uint16x4_t) -> F {
    let floats;
    // SAFETY: every aarch64 CPU has it, and it touches only these registers.
    unsafe { asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
    floats
}

#[inline(always)]
fn narrow_to_f16(floats: F) -> uint16x4_t {
    let halves;
    // SAFETY: every aarch64 CPU has it, and it touches only these registers.
    unsafe { asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) floats, options(pure, nomem, nostack)) };
    halves
}

#[inline(always)]
fn four_words(words: &[u32]) -> I {
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&words[..4]))
}

/// The first halves of `a` and `b`, and their second halves.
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

/// `vector`, with its origin hidden from the optimizer. That would otherwise shrink a broadcast to half a vector, and
/// then spend an instruction on moving the upper codes down for each `smlal2`.
#[inline(always)]
fn opaque(mut vector: I) -> I {
    // SAFETY: there is no instruction, so the value stays what it was.
    unsafe { asm!("/* {:v} */", inout(vreg) vector, options(pure, nomem, nostack, preserves_flags)) };
    vector
}

/// Without `sdot`: products gather in 16 bits for as long as they cannot overflow.
#[inline(always)]
fn dot_by_widening(top: u8, codes: &[I], activations: &[u32]) -> I {
    let run = i16::MAX as usize / (127 * if top == SIGNED { 128 } else { usize::from(top) });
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
            if (i + 1) % run == 0 || i + 1 == codes.len() {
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
    const UNROLLS_TILE: bool = false;
    const TOKENS_IN_TWOS: bool = LEVEL == I8MM;
    const PAIRS_FOR_MANY: bool = LEVEL != PLAIN;
    const PAIRS_FOR_ONE: bool = LEVEL != PLAIN;
    type F = F;
    type I = I;
    type Mask = I;

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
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
        fn even_words(a: I, b: I) -> I { vuzp1q_u32(a, b) }
        fn odd_words(a: I, b: I) -> I { vuzp2q_u32(a, b) }
        fn spread_halves(a: I) -> I { vmovl_u16(vget_low_u16(vreinterpretq_u16_u32(a))) }
        fn store_bytes(a: I, to: &mut [i8]) -> () {{
            let bytes: [i8; 8] = bytemuck::cast(vmovn_u16(vcombine_u16(vmovn_u32(a), vdup_n_u16(0))));
            to[..4].copy_from_slice(&bytes[..4]);
        }}
        fn settled(a: F) -> F {{
            let mut a = a;
            asm!("/* {:v} */", inout(vreg) a, options(nomem, nostack, preserves_flags));
            a
        }}
        fn prefetch(address: *const u8) -> () { asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }

        fn dot(top: u8, codes: &[I], activations: &[u32]) -> I {{
            if LEVEL == PLAIN {
                return dot_by_widening(top, codes, activations);
            }
            let mut sums = vdupq_n_u32(0);
            for at in (0..codes.len()).step_by(4) {
                let a = four_words(&activations[at..]);
                sums = sdot::<3>(sdot::<2>(sdot::<1>(sdot::<0>(sums, codes[at], a), codes[at + 1], a), codes[at + 2], a), codes[at + 3], a);
            }
            sums
        }}

        fn dot_two(_top: u8, codes: &[I], activations: [&[u32]; 2]) -> [I; 2] {{
            assert!(Self::TOKENS_IN_TWOS);
            // Each of these is two tokens by two rows. The zips of the codes leave the loop over tokens.
            let mut first_rows = vdupq_n_u32(0);
            let mut last_rows = vdupq_n_u32(0);
            for at in (0..codes.len()).step_by(2) {
                let tokens = zip_halves(four_words(&activations[0][at / 4 * 4..]), four_words(&activations[1][at / 4 * 4..]))[at / 2 % 2];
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
    unsafe fn read_columns(self, first: *const u8, stride: usize) -> [I; 4] {
        // SAFETY: the caller vouches for 16 bytes of each row.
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
        // SAFETY: the caller vouches for 16 bytes.
        unsafe { first.cast::<I>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn read_f16(self, from: *const u8) -> F {
        // SAFETY: the caller vouches for 8 bytes.
        widen_f16(unsafe { from.cast::<uint16x4_t>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn read_bf16(self, from: *const u8) -> F {
        // SAFETY: the caller vouches for 8 bytes.
        self.as_float(unsafe { vshll_n_u16::<16>(from.cast::<uint16x4_t>().read_unaligned()) })
    }
}
