//! What a format's encoder asks of an instruction set, and the scalar code that defines the answers.

use super::codebook::{Found, Search};
use super::direct::Direct;
use super::numbers::nearest;
use super::search::{Fit, Method};
use crate::block::Codes;
use crate::isa::Portable;

pub(crate) trait Rounder: Copy {
    /// One fit for each `N` of `values`, whose squared errors count `weights` times.
    fn fit<const N: usize>(self, method: Method, values: &[f32], weights: &[f32]) -> Vec<Fit>;

    /// The levels, from `low` to `high`, that put a group nearest on the grid `scale·level + minimum`.
    fn round<const N: usize>(
        self,
        x: &[f32; N],
        scale_and_minimum: (f32, f32),
        low_and_high: [i8; 2],
        levels: &mut [i8],
    );

    /// For one block, whose squared errors count `w` times.
    fn search_codebook(self, search: &Search, x: &[f32; 256], w: &[f32; 256]) -> Found;

    /// Encodes blocks of 32 with no search.
    fn direct(self, direct: Direct, values: &[f32], bytes: &mut [u8], pack: fn(&Codes, &mut [u8]));
}

/// Rounds each `N` of `x` on the grid that `codes` has for it. A group whose scale came to zero keeps the levels of its fit.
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
            rounder.round(
                x,
                (scale, dmin * f32::from(codes.minimums[group])),
                low_and_high,
                levels,
            );
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Scalar;

impl Rounder for Scalar {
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
    fn search_codebook(self, search: &Search, x: &[f32; 256], w: &[f32; 256]) -> Found {
        search.block(Portable, x, w)
    }

    #[inline(never)]
    fn direct(self, direct: Direct, values: &[f32], bytes: &mut [u8], pack: fn(&Codes, &mut [u8])) {
        let mut codes = Codes::default();
        for (x, block) in values
            .as_chunks()
            .0
            .iter()
            .zip(bytes.chunks_exact_mut(direct.block_bytes()))
        {
            direct.round(x, &mut codes);
            pack(&codes, block);
        }
    }
}
