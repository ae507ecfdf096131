//! The SIMD implementation of [`Rounder`], which runs the encoders' searches on many sub-blocks (groups) at once.
//!
//! Each 32-bit lane of a vector holds a different group. Every lane does the same operations in the same order as
//! [`ScalarRounder`], so the results are the same to the bit. Groups that are left over after the last whole vector go
//! to the scalar code.

mod coordinate_descent;
mod direct;
mod search;

use bytemuck::Zeroable;

use super::codebook::{BlockChoice, CodebookSearch};
use super::direct::Direct;
use super::rounder::{Rounder, ScalarRounder};
use super::search::{Fit, Method};
use crate::block::Codes;
use crate::isa::Simd;

/// The [`Rounder`] for the instruction set `S`.
#[derive(Clone, Copy)]
pub(crate) struct SimdRounder<S>(pub S);

impl<S: Simd> Rounder for SimdRounder<S> {
    #[inline(never)]
    fn fit<const N: usize>(self, method: Method, values: &[f32], weights: &[f32]) -> Vec<Fit> {
        let s = self.0;
        let mut fits = Vec::with_capacity(values.len() / N);
        let mut x = [S::F::zeroed(); N];
        let mut w = [S::F::zeroed(); N];
        for (values, weights) in values
            .chunks_exact(N * S::LANES)
            .zip(weights.chunks_exact(N * S::LANES))
        {
            let [scale, minimum, trial_inv_scale, trial_minimum] = s.run(
                #[inline(always)]
                || {
                    s.load_groups(values, &mut x);
                    s.load_groups(weights, &mut w);
                    let fit = search::fit(s, method, &x, &w);
                    [
                        s.lanes(fit.scale),
                        s.lanes(fit.minimum),
                        s.lanes(fit.trial_inv_scale),
                        s.lanes(fit.trial_minimum),
                    ]
                },
            );
            fits.extend((0..S::LANES).map(|lane| Fit {
                scale: scale[lane],
                minimum: minimum[lane],
                trial_inv_scale: trial_inv_scale[lane],
                trial_minimum: trial_minimum[lane],
            }));
        }
        let done = fits.len() * N;
        fits.extend(ScalarRounder.fit::<N>(method, &values[done..], &weights[done..]));
        fits
    }

    #[inline(always)]
    fn round<const N: usize>(
        self,
        x: &[f32; N],
        (scale, minimum): (f32, f32),
        [low, high]: [i8; 2],
        levels: &mut [i8],
    ) {
        // This step has no sums, so the lanes hold consecutive weights of one group.
        const { assert!(N.is_multiple_of(S::LANES)) };
        let s = self.0;
        for at in (0..N).step_by(S::LANES) {
            let quotient = s.div(s.sub(s.load(&x[at..]), s.splat(minimum)), s.splat(scale));
            let level = search::nearest_level(s, quotient, [low.into(), high.into()]);
            s.store_bytes(s.truncate(level), &mut levels[at..]);
        }
    }

    #[inline(never)]
    fn search_codebook(self, search: &CodebookSearch, x: &[f32; 256], w: &[f32; 256]) -> BlockChoice {
        self.0.run(
            #[inline(always)]
            || search.block(self.0, x, w),
        )
    }

    #[inline(always)]
    fn direct(self, direct: Direct, values: &[f32], bytes: &mut [u8], pack: fn(&Codes, &mut [u8])) {
        let done = direct::encode(self.0, direct, values, bytes);
        let remaining_bytes = &mut bytes[done / 32 * direct.block_bytes()..];
        ScalarRounder.direct(direct, &values[done..], remaining_bytes, pack);
    }
}
