//! Round-to-nearest quantization with no search, in which the extremes of a block of 32 weights set its scale.
//!
//! This is how llama-quantize encodes Q8_0, and Q4_0, Q4_1, Q5_0 and Q5_1 when it has no importance matrix. The scalar
//! code here defines the result, and `simd/direct.rs` gives the same bytes faster.

use half::f16;

use super::numbers::{extremes, peak, reciprocal};
use crate::block::Codes;

/// The ways to derive a block's scale from its extremes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direct {
    /// Q4_0 and Q5_0, with this many codes. The value of largest magnitude takes the lowest code.
    Symmetric(i8),
    /// Q4_1 and Q5_1, with this many codes, which span the range from the least value to the greatest.
    Affine(i8),
    /// Q8_0, whose codes are signed bytes. The value of largest magnitude takes ±127.
    Bytes,
}

impl Direct {
    /// Returns the size of a block, which holds its f16 scale, any f16 minimum, and then its 32 codes.
    #[inline(always)]
    pub const fn block_bytes(self) -> usize {
        match self {
            Self::Symmetric(count) => 2 + 4 * count.ilog2() as usize,
            Self::Affine(count) => 4 + 4 * count.ilog2() as usize,
            Self::Bytes => 34,
        }
    }

    /// Quantizes the block `x`, and sets the scale, any minimum, and the first 32 levels of `codes`.
    pub(super) fn round(self, x: &[f32; 32], codes: &mut Codes) {
        let (d, levels) = match self {
            Self::Symmetric(count) => {
                let half = count / 2;
                let d = peak(x) / -f32::from(half);
                let code = |x: f32| match reciprocal(d) {
                    Some(inv_scale) => (x * inv_scale + (f32::from(half) + 0.5)) as i8,
                    None => 0,
                };
                (d, x.map(|x| code(x).min(count - 1) - half))
            }
            Self::Affine(count) => {
                let (min, max) = extremes(x);
                let d = (max - min) / f32::from(count - 1);
                let inv_scale = reciprocal(d).unwrap_or(0.0);
                codes.dmin = f16::from_f32(min);
                (d, x.map(|x| (((x - min) * inv_scale + 0.5) as i8).min(count - 1)))
            }
            Self::Bytes => {
                let d = peak(x).abs() / 127.0;
                let inv_scale = reciprocal(d).unwrap_or(0.0);
                (d, x.map(|x| (x * inv_scale).round() as i8))
            }
        };
        codes.d = f16::from_f32(d);
        codes.levels[..32].copy_from_slice(&levels);
    }
}
