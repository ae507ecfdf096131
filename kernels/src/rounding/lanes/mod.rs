//! The rounding of [`Scalar`], with a group in each lane. Every lane does the same operations in the same order as the
//! scalar code, so the results are the same to the bit.

mod direct;
mod polish;
mod search;

use bytemuck::Zeroable;

use super::codebook::{Found, Search};
use super::direct::Direct;
use super::rounder::{Rounder, Scalar};
use super::search::{Fit, Method};
use crate::block::Codes;
use crate::isa::Simd;

#[derive(Clone, Copy)]
pub(crate) struct Lanes<S>(pub S);

impl<S: Simd> Rounder for Lanes<S> {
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
            let [scale, minimum, trial_gain, trial_minimum] = s.run(
                #[inline(always)]
                || {
                    s.load_groups(values, &mut x);
                    s.load_groups(weights, &mut w);
                    let fit = search::fit(s, method, &x, &w);
                    [
                        s.lanes(fit.scale),
                        s.lanes(fit.minimum),
                        s.lanes(fit.trial_gain),
                        s.lanes(fit.trial_minimum),
                    ]
                },
            );
            fits.extend((0..S::LANES).map(|lane| Fit {
                scale: scale[lane],
                minimum: minimum[lane],
                trial_gain: trial_gain[lane],
                trial_minimum: trial_minimum[lane],
            }));
        }
        let done = fits.len() * N;
        fits.extend(Scalar.fit::<N>(method, &values[done..], &weights[done..]));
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
        const { assert!(N.is_multiple_of(S::LANES)) };
        let s = self.0;
        for at in (0..N).step_by(S::LANES) {
            let quotient = s.div(s.sub(s.load(&x[at..]), s.splat(minimum)), s.splat(scale));
            let level = search::nearest_level(s, quotient, [low.into(), high.into()]);
            s.store_bytes(s.truncate(level), &mut levels[at..]);
        }
    }

    #[inline(never)]
    fn search_codebook(self, search: &Search, x: &[f32; 256], w: &[f32; 256]) -> Found {
        self.0.run(
            #[inline(always)]
            || search.block(self.0, x, w),
        )
    }

    #[inline(always)]
    fn direct(self, direct: Direct, values: &[f32], bytes: &mut [u8], pack: fn(&Codes, &mut [u8])) {
        let done = direct::encode(self.0, direct, values, bytes);
        Scalar.direct(
            direct,
            &values[done..],
            &mut bytes[done / 32 * direct.block_bytes()..],
            pack,
        );
    }
}
