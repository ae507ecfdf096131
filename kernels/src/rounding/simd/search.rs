//! The SIMD form of `rounding/search.rs`: llama-quantize's searches for the scale, and any minimum, of a sub-block (a
//! group).
//!
//! Each 32-bit lane holds a different group, so `x[i]` is weight i of every group, and `w[i]` is the weight of its
//! error. A search makes several trials, each of which rounds the weights to integer levels l and solves for the scale
//! that fits those best. Where the scalar code branches, this code selects by lane. The operations and their order are
//! otherwise the same, so the results are the same to the bit.

use super::coordinate_descent::coordinate_descent;
use crate::isa::Simd;
use crate::rounding::iq4;
use crate::rounding::numbers::{NEGLIGIBLE, ROUNDING_MAGIC};
use crate::rounding::search::{Loss, Method, iq4_targets, symmetric_targets};

/// The fields of the scalar code's `Fit`, for the group in each lane: the scale and minimum that were chosen, and the
/// inverse scale and minimum with which the winning trial rounded.
#[derive(Clone, Copy)]
pub(super) struct Fits<S: Simd> {
    pub scale: S::F,
    pub minimum: S::F,
    pub trial_inv_scale: S::F,
    pub trial_minimum: S::F,
}

impl<S: Simd> Fits<S> {
    #[inline(always)]
    pub fn zero(s: S) -> Self {
        let zero = s.splat(0.0);
        Self {
            scale: zero,
            minimum: zero,
            trial_inv_scale: zero,
            trial_minimum: zero,
        }
    }

    /// Takes `yes` in the lanes where `mask` is true, and `no` in the others.
    #[inline(always)]
    fn select(s: S, mask: S::Mask, yes: Self, no: Self) -> Self {
        Self {
            scale: s.select(mask, yes.scale, no.scale),
            minimum: s.select(mask, yes.minimum, no.minimum),
            trial_inv_scale: s.select(mask, yes.trial_inv_scale, no.trial_inv_scale),
            trial_minimum: s.select(mask, yes.trial_minimum, no.trial_minimum),
        }
    }
}

/// Runs the search that `method` names on the group in each lane.
#[inline(always)]
pub(super) fn fit<S: Simd, const N: usize>(s: S, method: Method, x: &[S::F; N], w: &[S::F; N]) -> Fits<S> {
    match method {
        Method::Symmetric(n) => fit_symmetric(s, x, w, n),
        Method::Affine {
            max_level,
            first,
            increment,
            trials,
            loss,
        } => {
            let spreads = (0..trials).map(|k| first + increment * f32::from(k) + max_level);
            fit_affine(s, x, w, max_level, loss, spreads)
        }
        Method::CoordinateDescent(n) => coordinate_descent(s, x, w, n),
        Method::Iq4 => fit_iq4(s, x, w),
    }
}

/// Returns each group's value of largest magnitude, with its sign. The earliest wins a tie.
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

/// Returns each group's least and greatest value. The earliest wins a tie.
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

/// Clamps `x` to the range from `low` to `high`, and then rounds it to the nearest integer.
#[inline(always)]
fn clamp_and_round<S: Simd>(s: S, x: S::F, low: f32, high: f32) -> S::F {
    s.round(s.min(s.max(x, s.splat(low)), s.splat(high)))
}

/// Rounds `x` to the nearest integer, and then clamps it. It reads the integer from the mantissa, as the scalar
/// `nearest` does, so that even a number that is out of that function's range gets the same level.
#[inline(always)]
pub(super) fn nearest_level<S: Simd>(s: S, x: S::F, [low, high]: [f32; 2]) -> S::F {
    let mantissa = s.bit_field(s.to_bits(s.add(x, s.splat(ROUNDING_MAGIC))), 0, 0x7f_ffff);
    let nearest = s.sub(s.to_float(mantissa), s.splat(0x40_0000 as f32));
    s.min(s.max(nearest, s.splat(low)), s.splat(high))
}

/// Tries `first_inv_scale`, and then the inverse scales that take `peak` to each of `targets`, and returns the fit with
/// the least error.
///
/// `terms(inv_scale, i)` returns weight i's terms of `sum_lx = Σ w·x·l` and `sum_ll = Σ w·l²`. The best scale for a
/// trial's levels is `sum_lx / sum_ll`, and its error falls as `sum_lx² / sum_ll` rises.
#[inline(always)]
fn best_trial<S: Simd, const N: usize>(
    s: S,
    peak: S::F,
    first_inv_scale: S::F,
    targets: impl Iterator<Item = f32>,
    terms: impl Fn(S::F, usize) -> (S::F, S::F),
) -> Fits<S> {
    let zero = s.splat(0.0);
    let mut fit = Fits {
        trial_inv_scale: first_inv_scale,
        ..Fits::zero(s)
    };
    let mut best = zero;
    // `None` stands for the first trial, so that one copy of the loop's body serves all trials.
    for target in std::iter::once(None).chain(targets.map(Some)) {
        let trial_inv_scale = match target {
            Some(target) => s.div(s.splat(target), peak),
            None => first_inv_scale,
        };
        let mut sum_lx = zero;
        let mut sum_ll = zero;
        for i in 0..N {
            let (lx_term, ll_term) = terms(trial_inv_scale, i);
            sum_lx = s.add(sum_lx, lx_term);
            sum_ll = s.add(sum_ll, ll_term);
        }
        // NaN makes the comparison false in the lanes where `sum_ll` is not positive.
        let better = match target {
            Some(_) => s.less(
                s.mul(best, sum_ll),
                s.select(s.less(zero, sum_ll), s.mul(sum_lx, sum_lx), s.splat(f32::NAN)),
            ),
            None => s.less(zero, sum_ll),
        };
        fit = Fits::select(
            s,
            better,
            Fits {
                scale: s.div(sum_lx, sum_ll),
                trial_inv_scale,
                ..fit
            },
            fit,
        );
        best = s.select(better, s.mul(fit.scale, sum_lx), best);
    }
    Fits::select(s, s.less(s.abs(peak), s.splat(NEGLIGIBLE)), Fits::zero(s), fit)
}

/// Fits `scale·level`, for levels from −n to n − 1.
#[inline(always)]
fn fit_symmetric<S: Simd, const N: usize>(s: S, x: &[S::F; N], w: &[S::F; N], n: f32) -> Fits<S> {
    let peak = peak(s, x);
    let mut wx = *x;
    for i in 0..N {
        wx[i] = s.mul(w[i], x[i]);
    }
    best_trial::<S, N>(
        s,
        peak,
        s.div(s.splat(-n), peak),
        symmetric_targets(n),
        #[inline(always)]
        |inv_scale, i| {
            let level = clamp_and_round(s, s.mul(inv_scale, x[i]), -n, n - 1.0);
            (s.mul(wx[i], level), s.mul(s.mul(w[i], level), level))
        },
    )
}

/// Fits `scale·level`, for the unevenly spaced levels of IQ4_NL and IQ4_XS.
#[inline(always)]
fn fit_iq4<S: Simd, const N: usize>(s: S, x: &[S::F; N], w: &[S::F; N]) -> Fits<S> {
    let peak = peak(s, x);
    best_trial::<S, N>(
        s,
        peak,
        s.div(s.splat(1.0), s.div(peak, s.splat(127.0))),
        iq4_targets(),
        #[inline(always)]
        |inv_scale, i| {
            let level = iq4::nearest_levels(s, s.mul(inv_scale, x[i]));
            let weighted = s.mul(w[i], level);
            (s.mul(weighted, x[i]), s.mul(weighted, level))
        },
    )
}

/// Returns the weighted error of representing `x` as `fit.scale·levels + fit.minimum`.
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
        let residual = s.sub(s.add(s.mul(fit.scale, levels[i]), fit.minimum), x[i]);
        let cost = match loss {
            Loss::Squared => s.mul(residual, residual),
            Loss::Absolute => s.abs(residual),
        };
        error = s.add(error, s.mul(w[i], cost));
    }
    error
}

/// Fits `scale·level + minimum`, for levels from 0 to `max_level`, with the minimum at or below zero. `spreads` gives,
/// for each trial, the number of steps that the group's range is spread over.
#[inline(always)]
fn fit_affine<S: Simd, const N: usize>(
    s: S,
    x: &[S::F; N],
    w: &[S::F; N],
    max_level: f32,
    loss: Loss,
    spreads: impl Iterator<Item = f32>,
) -> Fits<S> {
    let zero = s.splat(0.0);
    let (min, max) = extremes(s, x);
    let low = s.select(s.less(zero, min), zero, min);
    let inv_scale = s.finite_or(s.div(s.splat(max_level), s.sub(max, low)), zero);
    let scale = s.finite_or(s.div(s.splat(1.0), inv_scale), zero);
    let mut fit = Fits {
        scale,
        minimum: low,
        trial_inv_scale: inv_scale,
        trial_minimum: low,
    };
    let mut levels = *x;
    let mut sum_w = zero;
    let mut sum_x = zero;
    for i in 0..N {
        levels[i] = clamp_and_round(s, s.mul(inv_scale, s.sub(x[i], low)), 0.0, max_level);
        sum_w = s.add(sum_w, w[i]);
        sum_x = s.add(sum_x, s.mul(w[i], x[i]));
    }
    let mut best = affine_error(s, loss, &fit, &levels, x, w);

    for spread in spreads {
        let trial_inv_scale = s.finite_or(s.div(s.splat(spread), s.sub(max, fit.minimum)), zero);
        let mut sum_l = zero;
        let mut sum_ll = zero;
        let mut sum_lx = zero;
        for i in 0..N {
            levels[i] = clamp_and_round(s, s.mul(trial_inv_scale, s.sub(x[i], fit.minimum)), 0.0, max_level);
            let weighted = s.mul(w[i], levels[i]);
            sum_l = s.add(sum_l, weighted);
            sum_ll = s.add(sum_ll, s.mul(weighted, levels[i]));
            sum_lx = s.add(sum_lx, s.mul(weighted, x[i]));
        }
        // Solve the normal equations for the scale and the minimum, given this trial's levels.
        let determinant = s.sub(s.mul(sum_w, sum_ll), s.mul(sum_l, sum_l));
        let scale = s.div(s.sub(s.mul(sum_w, sum_lx), s.mul(sum_x, sum_l)), determinant);
        let minimum = s.div(s.sub(s.mul(sum_ll, sum_x), s.mul(sum_l, sum_lx)), determinant);
        let above_zero = s.less(zero, minimum);
        let trial = Fits {
            scale: s.select(above_zero, s.div(sum_lx, sum_ll), scale),
            minimum: s.select(above_zero, zero, minimum),
            trial_inv_scale,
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
