//! The unevenly spaced levels of IQ4_NL and IQ4_XS.

use crate::isa::Simd;

pub(crate) const LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

#[inline(always)]
fn midpoint_above(code: usize) -> f32 {
    (f32::from(LEVELS[code]) + f32::from(LEVELS[code + 1])) / 2.0
}

/// The code of the level nearest to `x`. A tie goes up.
#[inline(always)]
pub(crate) fn nearest_code(x: f32) -> u8 {
    (0..15).map(|code| u8::from(x >= midpoint_above(code))).sum()
}

/// That level itself, in each lane.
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
