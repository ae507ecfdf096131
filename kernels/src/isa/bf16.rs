//! The AVX-512 BF16 instructions, which multiply two BF16 numbers in each 32-bit lane. On Zen 4 and later, that is
//! twice the rate of f32.
//!
//! Only the product of BF16 weights in `tiles/bf16.rs` uses them.

use std::arch::x86_64::*;
use std::mem::transmute;

/// The AVX-512 BF16 extension. Holding one proves that this CPU supports it.
#[derive(Clone, Copy, Debug)]
pub struct Bf16(());

impl Bf16 {
    pub(super) fn detect() -> Option<Self> {
        if is_x86_feature_detected!("avx512bf16") {
            Some(Self(()))
        } else {
            None
        }
    }

    /// Calls `kernel` from a function that is compiled for these instructions.
    #[inline(always)]
    pub(crate) fn run(self, kernel: impl FnOnce()) {
        #[target_feature(enable = "avx512bf16")]
        fn with_bf16(kernel: impl FnOnce()) {
            kernel()
        }
        // SAFETY: `detect` found this feature.
        unsafe { with_bf16(kernel) }
    }

    /// Adds to each f32 lane of `sums` the dot product of two pairs of BF16, whose bits are in that lane of `a` and of
    /// `b` (`vdpbf16ps`).
    #[inline(always)]
    pub(crate) fn multiply_add_pairs(self, a: __m512, b: __m512, sums: __m512) -> __m512 {
        // SAFETY: `self` proves that the CPU has the instruction, and any bits are a vector of either type.
        unsafe { _mm512_dpbf16_ps(sums, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b)) }
    }

    /// Rounds 32 numbers to BF16, and returns each consecutive two as the bits of one f32.
    #[inline(always)]
    pub(crate) fn round_to_pairs(self, values: [f32; 32]) -> [f32; 16] {
        let [low, high] = bytemuck::cast(values);
        // SAFETY: `self` proves that the CPU has the instruction, and any bits are floats.
        unsafe { transmute::<__m512bh, [f32; 16]>(_mm512_cvtne2ps_pbh(high, low)) }
    }
}
