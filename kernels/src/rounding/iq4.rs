//! The 16 unevenly spaced levels of IQ4_NL and IQ4_XS, and rounding to the nearest of them.
//!
//! The encoders of both formats use this, and so does calibration. The input is a weight divided by its scale.

use crate::isa::Simd;

/// The level that each 4-bit code stands for, which is ggml's `kvalues_iq4nl`.
pub(crate) const LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Returns the point halfway between the levels of `code` and `code + 1`.
#[inline(always)]
fn midpoint_above(code: usize) -> f32 {
    (f32::from(LEVELS[code]) + f32::from(LEVELS[code + 1])) / 2.0
}

/// Returns the code of the level that is nearest to `x`. A tie goes to the higher level.
#[inline(always)]
pub(crate) fn nearest_code(x: f32) -> u8 {
    (0..15).map(|code| u8::from(x >= midpoint_above(code))).sum()
}

/// Returns the level (not its code) that is nearest to `x` in each SIMD lane. A tie goes to the higher level.
#[inline(always)]
pub(crate) fn nearest_levels<S: Simd>(s: S, x: S::F) -> S::F {
    let mut level = s.splat(LEVELS[0].into());
    for code in 0..15 {
        level = s.select(
            s.less(x, s.splat(midpoint_above(code))),
            level,
            s.splat(LEVELS[code + 1].into()),
        );
    }
    level
}
