//! The searches of `quant::search`, with a group in each lane. Every lane does the same operations in the same order
//! as the scalar code, so the results are the same to the bit.

use bytemuck::Zeroable;

use super::simd::Simd;
use super::trials::nearest_iq4_level;
use crate::quant::search::{Fit, Method, NEGLIGIBLE, ROUNDER, Scalar, Search, symmetric_targets, table_targets};

#[derive(Clone, Copy)]
pub(super) struct Lanes<S>(pub S);

/// A [`Fit`] for each lane.
#[derive(Clone, Copy)]
struct Fits<S: Simd> {
    step: S::F,
    origin: S::F,
    trial_gain: S::F,
    trial_origin: S::F,
}

impl<S: Simd> Fits<S> {
    #[inline(always)]
    fn zero(s: S) -> Self {
        let zero = s.splat(0.0);
        Self { step: zero, origin: zero, trial_gain: zero, trial_origin: zero }
    }

    #[inline(always)]
    fn select(s: S, mask: S::Mask, yes: Self, no: Self) -> Self {
        Self {
            step: s.select(mask, yes.step, no.step),
            origin: s.select(mask, yes.origin, no.origin),
            trial_gain: s.select(mask, yes.trial_gain, no.trial_gain),
            trial_origin: s.select(mask, yes.trial_origin, no.trial_origin),
        }
    }
}

impl<S: Simd> Search for Lanes<S> {
    fn fit<const N: usize>(self, method: Method, values: &[f32], weights: &[f32]) -> Vec<Fit> {
        let s = self.0;
        let mut fits = Vec::with_capacity(values.len() / N);
        let (mut x, mut w) = ([S::F::zeroed(); N], [S::F::zeroed(); N]);
        for (values, weights) in values.chunks_exact(N * S::LANES).zip(weights.chunks_exact(N * S::LANES)) {
            let [step, origin, gain, from] = s.run(
                #[inline(always)]
                || {
                    s.load_groups(values, &mut x);
                    s.load_groups(weights, &mut w);
                    let found = match method {
                        Method::Symmetric(n) => symmetric(s, &x, &w, n),
                        Method::Affine { top, first, pace, trials } => {
                            affine(s, &x, &w, top, (0..trials).map(|k| first + pace * f32::from(k) + top))
                        }
                        Method::Table => table(s, &x, &w),
                    };
                    [s.lanes(found.step), s.lanes(found.origin), s.lanes(found.trial_gain), s.lanes(found.trial_origin)]
                },
            );
            fits.extend((0..S::LANES).map(|i| Fit {
                step: step[i],
                origin: origin[i],
                trial_gain: gain[i],
                trial_origin: from[i],
            }));
        }
        let done = fits.len() * N;
        fits.extend(Scalar.fit::<N>(method, &values[done..], &weights[done..]));
        fits
    }

    #[inline(always)]
    fn round<const N: usize>(self, x: &[f32; N], (step, origin): (f32, f32), [low, high]: [i8; 2], levels: &mut [i8]) {
        const { assert!(N.is_multiple_of(S::LANES)) };
        let s = self.0;
        for at in (0..N).step_by(S::LANES) {
            // By the mantissa, as in the scalar code, so that even a quotient out of range gets the same level.
            let shifted = s.add(s.div(s.sub(s.load(&x[at..]), s.splat(origin)), s.splat(step)), s.splat(ROUNDER));
            let nearest = s.sub(s.to_float(s.field(s.to_bits(shifted), 0, 0x7f_ffff)), s.splat(0x40_0000 as f32));
            let level = s.min(s.max(nearest, s.splat(low.into())), s.splat(high.into()));
            s.store_bytes(s.truncate(level), &mut levels[at..]);
        }
    }
}

#[inline(always)]
pub(super) fn peak<S: Simd>(s: S, x: &[S::F]) -> S::F {
    let (mut peak, mut largest) = (s.splat(0.0), s.splat(0.0));
    for &x in x {
        peak = s.select(s.less(largest, s.abs(x)), x, peak);
        largest = s.max(s.abs(x), largest);
    }
    peak
}

#[inline(always)]
pub(super) fn extremes<S: Simd>(s: S, x: &[S::F]) -> (S::F, S::F) {
    let (mut min, mut max) = (x[0], x[0]);
    for &x in x {
        min = s.select(s.less(x, min), x, min);
        max = s.select(s.less(max, x), x, max);
    }
    (min, max)
}

#[inline(always)]
fn level<S: Simd>(s: S, x: S::F, low: f32, high: f32) -> S::F {
    s.round(s.min(s.max(x, s.splat(low)), s.splat(high)))
}

/// `terms` gives one weight's share of P and of Q, for a gain.
#[inline(always)]
fn best_of<S: Simd, const N: usize>(
    s: S,
    peak: S::F,
    first_gain: S::F,
    targets: impl Iterator<Item = f32>,
    terms: impl Fn(S::F, usize) -> (S::F, S::F),
) -> Fits<S> {
    let zero = s.splat(0.0);
    let mut fit = Fits { trial_gain: first_gain, ..Fits::zero(s) };
    let mut best = zero;
    for target in std::iter::once(None).chain(targets.map(Some)) {
        let trial_gain = match target {
            Some(target) => s.div(s.splat(target), peak),
            None => first_gain,
        };
        let (mut p, mut q) = (zero, zero);
        for i in 0..N {
            let (p_term, q_term) = terms(trial_gain, i);
            (p, q) = (s.add(p, p_term), s.add(q, q_term));
        }
        let better = match target {
            Some(_) => s.less(s.mul(best, q), s.select(s.less(zero, q), s.mul(p, p), s.splat(f32::NAN))),
            None => s.less(zero, q),
        };
        fit = Fits::select(s, better, Fits { step: s.div(p, q), trial_gain, ..fit }, fit);
        best = s.select(better, s.mul(fit.step, p), best);
    }
    Fits::select(s, s.less(s.abs(peak), s.splat(NEGLIGIBLE)), Fits::zero(s), fit)
}

#[inline(always)]
fn symmetric<S: Simd, const N: usize>(s: S, x: &[S::F; N], w: &[S::F; N], n: f32) -> Fits<S> {
    let peak = peak(s, x);
    let mut wx = *x;
    for i in 0..N {
        wx[i] = s.mul(w[i], x[i]);
    }
    best_of::<S, N>(
        s,
        peak,
        s.div(s.splat(-n), peak),
        symmetric_targets(n),
        #[inline(always)]
        |gain, i| {
            let level = level(s, s.mul(gain, x[i]), -n, n - 1.0);
            (s.mul(wx[i], level), s.mul(s.mul(w[i], level), level))
        },
    )
}

#[inline(always)]
fn table<S: Simd, const N: usize>(s: S, x: &[S::F; N], w: &[S::F; N]) -> Fits<S> {
    let peak = peak(s, x);
    best_of::<S, N>(
        s,
        peak,
        s.div(s.splat(1.0), s.div(peak, s.splat(127.0))),
        table_targets(),
        #[inline(always)]
        |gain, i| {
            let level = nearest_iq4_level(s, s.mul(gain, x[i]));
            let weighted = s.mul(w[i], level);
            (s.mul(weighted, x[i]), s.mul(weighted, level))
        },
    )
}

#[inline(always)]
fn affine_error<S: Simd, const N: usize>(
    s: S,
    fit: &Fits<S>,
    levels: &[S::F; N],
    x: &[S::F; N],
    w: &[S::F; N],
) -> S::F {
    let mut error = s.splat(0.0);
    for i in 0..N {
        let miss = s.sub(s.add(s.mul(fit.step, levels[i]), fit.origin), x[i]);
        error = s.add(error, s.mul(w[i], s.mul(miss, miss)));
    }
    error
}

#[inline(always)]
fn affine<S: Simd, const N: usize>(
    s: S,
    x: &[S::F; N],
    w: &[S::F; N],
    top: f32,
    spreads: impl Iterator<Item = f32>,
) -> Fits<S> {
    let zero = s.splat(0.0);
    let (min, max) = extremes(s, x);
    let low = s.select(s.less(zero, min), zero, min);
    let gain = s.finite_or(s.div(s.splat(top), s.sub(max, low)), zero);
    let step = s.finite_or(s.div(s.splat(1.0), gain), zero);
    let mut fit = Fits { step, origin: low, trial_gain: gain, trial_origin: low };
    let (mut levels, mut sum_w, mut sum_x) = (*x, zero, zero);
    for i in 0..N {
        levels[i] = level(s, s.mul(gain, s.sub(x[i], low)), 0.0, top);
        (sum_w, sum_x) = (s.add(sum_w, w[i]), s.add(sum_x, s.mul(w[i], x[i])));
    }
    let mut best = affine_error(s, &fit, &levels, x, w);

    for spread in spreads {
        let trial_gain = s.finite_or(s.div(s.splat(spread), s.sub(max, fit.origin)), zero);
        let (mut sum_l, mut sum_ll, mut sum_lx) = (zero, zero, zero);
        for i in 0..N {
            levels[i] = level(s, s.mul(trial_gain, s.sub(x[i], fit.origin)), 0.0, top);
            let weighted = s.mul(w[i], levels[i]);
            sum_l = s.add(sum_l, weighted);
            sum_ll = s.add(sum_ll, s.mul(weighted, levels[i]));
            sum_lx = s.add(sum_lx, s.mul(weighted, x[i]));
        }
        let determinant = s.sub(s.mul(sum_w, sum_ll), s.mul(sum_l, sum_l));
        let step = s.div(s.sub(s.mul(sum_w, sum_lx), s.mul(sum_x, sum_l)), determinant);
        let origin = s.div(s.sub(s.mul(sum_ll, sum_x), s.mul(sum_l, sum_lx)), determinant);
        let above_zero = s.less(zero, origin);
        let trial = Fits {
            step: s.select(above_zero, s.div(sum_lx, sum_ll), step),
            origin: s.select(above_zero, zero, origin),
            trial_gain,
            trial_origin: fit.origin,
        };
        let error = s.select(s.less(zero, determinant), affine_error(s, &trial, &levels, x, w), best);
        let better = s.less(error, best);
        (fit, best) = (Fits::select(s, better, trial, fit), s.select(better, error, best));
    }
    fit
}
