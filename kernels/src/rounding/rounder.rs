//! What a format's encoder asks of an instruction set, and the scalar code that defines the answers.

use super::direct::Direct;
use super::numbers::nearest;
use super::search::{Fit, Method};
use crate::block::Codes;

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

    /// Encodes blocks of 32 with no search.
    fn direct(self, direct: Direct, values: &[f32], bytes: &mut [u8], pack: fn(&Codes, &mut [u8]));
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
