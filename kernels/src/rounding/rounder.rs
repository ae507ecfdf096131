//! The [`Rounder`] trait, through which a format's encoder runs the searches that take most of its time, and the
//! trait's scalar implementation.
//!
//! The scalar code defines the results. `SimdRounder` in `simd/` gives the same bits faster, and `codec.rs` passes one
//! or the other to the encoder. A group is a sub-block: the `N` weights that share a scale. A level is the integer that
//! a weight is rounded to.

use super::codebook::{BlockChoice, CodebookSearch};
use super::direct::Direct;
use super::numbers::nearest;
use super::search::{Fit, Method};
use crate::block::Codes;
use crate::isa::Portable;

/// The steps of quantization that have both a scalar and a SIMD implementation.
pub(crate) trait Rounder: Copy {
    /// Fits a scale, and any minimum, to each group of `N` `values`. `weights` has the weight of each value's squared
    /// error.
    fn fit<const N: usize>(self, method: Method, values: &[f32], weights: &[f32]) -> Vec<Fit>;

    /// Rounds the group `x` to the `levels`, from `low` to `high`, for which `scale·level + minimum` is nearest.
    fn round<const N: usize>(
        self,
        x: &[f32; N],
        scale_and_minimum: (f32, f32),
        low_and_high: [i8; 2],
        levels: &mut [i8],
    );

    /// Finds the codebook entries, signs and scales of one super-block `x` of IQ2 or IQ3. `w` has the weight of each
    /// value's squared error.
    fn search_codebook(self, search: &CodebookSearch, x: &[f32; 256], w: &[f32; 256]) -> BlockChoice;

    /// Encodes `values` in blocks of 32, with no search. `pack` is the format's function that packs one block.
    fn direct(self, direct: Direct, values: &[f32], bytes: &mut [u8], pack: fn(&Codes, &mut [u8]));
}

/// Sets the levels of a K-quant's super-block `x`, once `codes` holds its quantized scales and minimums.
///
/// Each group of `N` is rounded again, since those differ from the fitted ones. As in llama-quantize, a group whose
/// scale was quantized to zero keeps the levels of its fit.
#[inline(always)]
pub(crate) fn round_groups<const N: usize>(
    rounder: impl Rounder,
    method: Method,
    fits: &[Fit],
    x: &[f32],
    low_and_high: [i8; 2],
    codes: &mut Codes,
) {
    let d = codes.d.to_f32();
    let dmin = codes.dmin.to_f32();
    let groups = x.as_chunks::<N>().0.iter().zip(codes.levels.as_chunks_mut::<N>().0);
    for (group, (x, levels)) in groups.enumerate() {
        let scale = d * codes.scales[group];
        if scale == 0.0 {
            fits[group].levels(method, x, levels);
        } else {
            let minimum = dmin * f32::from(codes.minimums[group]);
            rounder.round(x, (scale, minimum), low_and_high, levels);
        }
    }
}

/// The [`Rounder`] in scalar code, which defines the results.
#[derive(Clone, Copy)]
pub(crate) struct ScalarRounder;

impl Rounder for ScalarRounder {
    #[inline(never)]
    fn fit<const N: usize>(self, method: Method, values: &[f32], weights: &[f32]) -> Vec<Fit> {
        values
            .chunks_exact(N)
            .zip(weights.chunks_exact(N))
            .map(|(x, w)| method.fit(x, w))
            .collect()
    }

    fn round<const N: usize>(
        self,
        x: &[f32; N],
        (scale, minimum): (f32, f32),
        [low, high]: [i8; 2],
        levels: &mut [i8],
    ) {
        for (level, x) in levels.iter_mut().zip(x) {
            *level = nearest((x - minimum) / scale).clamp(low.into(), high.into()) as i8;
        }
    }

    #[inline(never)]
    fn search_codebook(self, search: &CodebookSearch, x: &[f32; 256], w: &[f32; 256]) -> BlockChoice {
        search.block(Portable, x, w)
    }

    #[inline(never)]
    fn direct(self, direct: Direct, values: &[f32], bytes: &mut [u8], pack: fn(&Codes, &mut [u8])) {
        let mut codes = Codes::default();
        let blocks = bytes.chunks_exact_mut(direct.block_bytes());
        for (x, block) in values.as_chunks().0.iter().zip(blocks) {
            direct.round(x, &mut codes);
            pack(&codes, block);
        }
    }
}
