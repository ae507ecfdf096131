//! Rounding with no search, where the extremes of a block of 32 set its grid.

use half::f16;

use super::numbers::{extremes, peak, reciprocal};
use crate::block::Codes;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direct {
    /// This many codes. The largest magnitude takes the lowest.
    Symmetric(i8),
    /// This many codes, from the least value to the greatest.
    Affine(i8),
    /// Signed bytes. The largest magnitude takes ±127.
    Bytes,
}

impl Direct {
    /// A block has its f16 scale, any f16 minimum, and then its codes.
    #[inline(always)]
    pub const fn block_bytes(self) -> usize {
        match self {
            Self::Symmetric(count) => 2 + 4 * count.ilog2() as usize,
            Self::Affine(count) => 4 + 4 * count.ilog2() as usize,
            Self::Bytes => 34,
        }
    }

    pub(super) fn round(self, x: &[f32; 32], codes: &mut Codes) {
        let (d, levels) = match self {
            Self::Symmetric(count) => {
                let half = count / 2;
                let d = peak(x) / -f32::from(half);
                let code = |x: f32| reciprocal(d).map_or(0, |gain| (x * gain + (f32::from(half) + 0.5)) as i8);
                (d, x.map(|x| code(x).min(count - 1) - half))
            }
            Self::Affine(count) => {
                let (min, max) = extremes(x);
                let d = (max - min) / f32::from(count - 1);
                let gain = reciprocal(d).unwrap_or(0.0);
                codes.dmin = f16::from_f32(min);
                (d, x.map(|x| (((x - min) * gain + 0.5) as i8).min(count - 1)))
            }
            Self::Bytes => {
                let d = peak(x).abs() / 127.0;
                let gain = reciprocal(d).unwrap_or(0.0);
                (d, x.map(|x| (x * gain).round() as i8))
            }
        };
        codes.d = f16::from_f32(d);
        codes.levels[..32].copy_from_slice(&levels);
    }
}
