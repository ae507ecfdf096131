//! The searches, with a group in each lane.

use super::polish::polish;
use crate::isa::Simd;
use crate::rounding::iq4;
use crate::rounding::numbers::{NEGLIGIBLE, ROUNDER};
use crate::rounding::search::{Loss, Method, symmetric_targets, table_targets};

/// A `Fit` for each lane.
#[derive(Clone, Copy)]
pub(super) struct Fits<S: Simd> {
    pub scale: S::F,
    pub minimum: S::F,
    pub trial_gain: S::F,
    pub trial_minimum: S::F,
}

impl<S: Simd> Fits<S> {
    #[inline(always)]
    pub fn zero(s: S) -> Self {
        let zero = s.splat(0.0);
        Self {
            scale: zero,
            minimum: zero,
            trial_gain: zero,
            trial_minimum: zero,
        }
    }

    #[inline(always)]
    fn select(s: S, mask: S::Mask, yes: Self, no: Self) -> Self {
        Self {
            scale: s.select(mask, yes.scale, no.scale),
            minimum: s.select(mask, yes.minimum, no.minimum),
            trial_gain: s.select(mask, yes.trial_gain, no.trial_gain),
            trial_minimum: s.select(mask, yes.trial_minimum, no.trial_minimum),
        }
    }
}

#[inline(always)]
pub(super) fn fit<S: Simd, const N: usize>(s: S, method: Method, x: &[S::F; N], w: &[S::F; N]) -> Fits<S> {
    match method {
        Method::Symmetric(n) => symmetric(s, x, w, n),
        Method::Affine {
            top,
            first,
            increment,
            trials,
            loss,
        } => affine(
            s,
            x,
            w,
            top,
            loss,
            (0..trials).map(|k| first + increment * f32::from(k) + top),
        ),
        Method::Polished(n) => polish(s, x, w, n),
        Method::Table => table(s, x, w),
    }
}

#[inline(always)]
pub(super) fn peak<S: Simd>(s: S, x: &[S::F]) -> S::F {
    let mut peak = s.splat(0.0);
    let mut largest = s.splat(0.0);
    for &x in x {
        peak = s.select(s.less(largest, s.abs(x)), x, peak);
        largest = s.max(s.abs(x), largest);
    }
    peak
}

#[inline(always)]
pub(super) fn extremes<S: Simd>(s: S, x: &[S::F]) -> (S::F, S::F) {
    let mut min = x[0];
    let mut max = x[0];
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

/// By the mantissa, as in the scalar code, so that even a number that is out of range gets the same level.
#[inline(always)]
pub(super) fn nearest_level<S: Simd>(s: S, x: S::F, [low, high]: [f32; 2]) -> S::F {
    let mantissa = s.field(s.to_bits(s.add(x, s.splat(ROUNDER))), 0, 0x7f_ffff);
    let nearest = s.sub(s.to_float(mantissa), s.splat(0x40_0000 as f32));
    s.min(s.max(nearest, s.splat(low)), s.splat(high))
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
    let mut fit = Fits {
        trial_gain: first_gain,
        ..Fits::zero(s)
    };
    let mut best = zero;
    for target in std::iter::once(None).chain(targets.map(Some)) {
        let trial_gain = match target {
            Some(target) => s.div(s.splat(target), peak),
            None => first_gain,
        };
        let mut p = zero;
        let mut q = zero;
        for i in 0..N {
            let (p_term, q_term) = terms(trial_gain, i);
            p = s.add(p, p_term);
            q = s.add(q, q_term);
        }
        let better = match target {
            Some(_) => s.less(
                s.mul(best, q),
                s.select(s.less(zero, q), s.mul(p, p), s.splat(f32::NAN)),
            ),
            None => s.less(zero, q),
        };
        fit = Fits::select(
            s,
            better,
            Fits {
                scale: s.div(p, q),
                trial_gain,
                ..fit
            },
            fit,
        );
        best = s.select(better, s.mul(fit.scale, p), best);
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
            let level = iq4::nearest_levels(s, s.mul(gain, x[i]));
            let weighted = s.mul(w[i], level);
            (s.mul(weighted, x[i]), s.mul(weighted, level))
        },
    )
}

#[inline(always)]
fn affine_error<S: Simd, const N: usize>(
    s: S,
    loss: Loss,
    fit: &Fits<S>,
    levels: &[S::F; N],
    x: &[S::F; N],
    w: &[S::F; N],
) -> S::F {
    let mut error = s.splat(0.0);
    for i in 0..N {
        let miss = s.sub(s.add(s.mul(fit.scale, levels[i]), fit.minimum), x[i]);
        let cost = match loss {
            Loss::Squared => s.mul(miss, miss),
            Loss::Absolute => s.abs(miss),
        };
        error = s.add(error, s.mul(w[i], cost));
    }
    error
}

#[inline(always)]
fn affine<S: Simd, const N: usize>(
    s: S,
    x: &[S::F; N],
    w: &[S::F; N],
    top: f32,
    loss: Loss,
    spreads: impl Iterator<Item = f32>,
) -> Fits<S> {
    let zero = s.splat(0.0);
    let (min, max) = extremes(s, x);
    let low = s.select(s.less(zero, min), zero, min);
    let gain = s.finite_or(s.div(s.splat(top), s.sub(max, low)), zero);
    let scale = s.finite_or(s.div(s.splat(1.0), gain), zero);
    let mut fit = Fits {
        scale,
        minimum: low,
        trial_gain: gain,
        trial_minimum: low,
    };
    let mut levels = *x;
    let mut sum_w = zero;
    let mut sum_x = zero;
    for i in 0..N {
        levels[i] = level(s, s.mul(gain, s.sub(x[i], low)), 0.0, top);
        sum_w = s.add(sum_w, w[i]);
        sum_x = s.add(sum_x, s.mul(w[i], x[i]));
    }
    let mut best = affine_error(s, loss, &fit, &levels, x, w);

    for spread in spreads {
        let trial_gain = s.finite_or(s.div(s.splat(spread), s.sub(max, fit.minimum)), zero);
        let mut sum_l = zero;
        let mut sum_ll = zero;
        let mut sum_lx = zero;
        for i in 0..N {
            levels[i] = level(s, s.mul(trial_gain, s.sub(x[i], fit.minimum)), 0.0, top);
            let weighted = s.mul(w[i], levels[i]);
            sum_l = s.add(sum_l, weighted);
            sum_ll = s.add(sum_ll, s.mul(weighted, levels[i]));
            sum_lx = s.add(sum_lx, s.mul(weighted, x[i]));
        }
        let determinant = s.sub(s.mul(sum_w, sum_ll), s.mul(sum_l, sum_l));
        let scale = s.div(s.sub(s.mul(sum_w, sum_lx), s.mul(sum_x, sum_l)), determinant);
        let minimum = s.div(s.sub(s.mul(sum_ll, sum_x), s.mul(sum_l, sum_lx)), determinant);
        let above_zero = s.less(zero, minimum);
        let trial = Fits {
            scale: s.select(above_zero, s.div(sum_lx, sum_ll), scale),
            minimum: s.select(above_zero, zero, minimum),
            trial_gain,
            trial_minimum: fit.minimum,
        };
        let error = s.select(
            s.less(zero, determinant),
            affine_error(s, loss, &trial, &levels, x, w),
            best,
        );
        let better = s.less(error, best);
        fit = Fits::select(s, better, trial, fit);
        best = s.select(better, error, best);
    }
    fit
}
