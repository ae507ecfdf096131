//! AVX-512's products of BF16 pairs, which on Zen 4 and later have twice the rate of floats.

use std::arch::x86_64::*;
use std::mem::transmute;

/// Holding one proves that this CPU has them.
#[derive(Clone, Copy, Debug)]
pub struct Bf16(());

impl Bf16 {
    pub(super) fn detect() -> Option<Self> {
        is_x86_feature_detected!("avx512bf16").then_some(Self(()))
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

    /// `sums` plus, in each lane, the products of the two BF16 whose bits `a` and `b` hold.
    #[inline(always)]
    pub(crate) fn multiply_add_pairs(self, a: __m512, b: __m512, sums: __m512) -> __m512 {
        // SAFETY: `self` vouches for the instruction, and any bits are a vector of either type.
        unsafe { _mm512_dpbf16_ps(sums, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b)) }
    }

    /// Rounds 32 numbers, into the bits of 16.
    #[inline(always)]
    pub(crate) fn pairs(self, values: [f32; 32]) -> [f32; 16] {
        let [low, high] = bytemuck::cast(values);
        // SAFETY: `self` vouches for the instruction, and any bits are floats.
        unsafe { transmute::<__m512bh, [f32; 16]>(_mm512_cvtne2ps_pbh(high, low)) }
    }
}
