//! llama-quantize's searches for the scale, and any minimum, of one sub-block of weights (a group), by weighted least
//! squares.
//!
//! Each search makes several trials. A trial rounds the weights x to integer levels l with a slightly different scale,
//! and then solves for the scale and minimum that fit those levels best. The trial with the least error wins.
//! Throughout, w is the weight of each value's error, and the peak is the value of largest magnitude, with its sign.
//!
//! The encoders in `formats/` reach these through `Rounder::fit`. This scalar code defines the results, and
//! `simd/search.rs` gives the same bits faster.

use super::coordinate_descent::coordinate_descent;
use super::iq4;
use super::numbers::{NEGLIGIBLE, clamp, extremes, nearest, peak};

/// How the difference between a weight and its quantized value is counted.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Loss {
    Squared,
    Absolute,
}

/// A search, with the levels that it rounds to.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Method {
    /// Fits `scale·level`, for levels from −n to n − 1, where n is the field. This is ggml's `make_qx_quants`.
    Symmetric(f32),
    /// Fits the same levels by changing one at a time, as ggml's `make_q3_quants` does. The weight of each error must
    /// be the square of its value.
    CoordinateDescent(f32),
    /// Fits `scale·level + minimum`, for levels from 0 to `max_level`, with the minimum at or below zero. Trial k
    /// spreads the group's range over `first + increment·k + max_level` steps. This is ggml's `make_qkx2_quants` and
    /// `make_qkx3_quants`.
    Affine {
        max_level: f32,
        first: f32,
        increment: f32,
        trials: u8,
        loss: Loss,
    },
    /// Fits `scale·level`, for the unevenly spaced levels of IQ4_NL and IQ4_XS.
    Iq4,
}

impl Method {
    /// Returns the finer affine search that llama-quantize uses with an importance matrix.
    pub const fn weighted_affine(max_level: f32) -> Self {
        Self::Affine {
            max_level,
            first: -0.9,
            increment: 0.05,
            trials: 37,
            loss: Loss::Squared,
        }
    }

    /// Runs the search on the group `x`, whose errors have the weights `w`.
    pub(super) fn fit(self, x: &[f32], w: &[f32]) -> Fit {
        match self {
            Self::Symmetric(n) => fit_symmetric(x, w, n),
            Self::Affine {
                max_level,
                first,
                increment,
                trials,
                loss,
            } => {
                let spreads = (0..trials).map(|k| first + increment * f32::from(k) + max_level);
                fit_affine(x, w, max_level, loss, spreads)
            }
            Self::CoordinateDescent(n) => coordinate_descent(x, |i| w[i], n, &mut [0; 32][..x.len()]),
            Self::Iq4 => fit_iq4(x, w),
        }
    }
}

/// The scale and minimum that a search chose for a group, and the trial that they came from.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Fit {
    pub scale: f32,
    pub minimum: f32,
    /// The winning trial found its levels by rounding `(x − trial_minimum)·trial_inv_scale`.
    pub trial_inv_scale: f32,
    /// The minimum with which the winning trial rounded. It is 0 except in an affine search.
    pub trial_minimum: f32,
}

impl Fit {
    /// Recomputes the levels that the winning trial gave to the group `x`. `method` is the search that made this fit.
    #[inline(always)]
    pub fn levels(&self, method: Method, x: &[f32], levels: &mut [i8]) {
        let (low, high) = match method {
            // A group that was too near zero to be fitted stores code 0, which is the lowest level.
            Method::Symmetric(n) if self.trial_inv_scale == 0.0 => (-n, -n),
            Method::Symmetric(n) => (-n, n - 1.0),
            Method::Affine { max_level, .. } => (0.0, max_level),
            Method::CoordinateDescent(n) => {
                coordinate_descent(x, |i| x[i] * x[i], n, levels);
                return;
            }
            Method::Iq4 => unreachable!("IQ4 takes its levels from the final scale"),
        };
        for (level, x) in levels.iter_mut().zip(x) {
            *level = nearest(clamp(self.trial_inv_scale * (x - self.trial_minimum), low, high)) as i8;
        }
    }
}

/// Tries the inverse scale `first` and then each of `inv_scales`, and returns the fit with the least error.
///
/// For an inverse scale, `sums` returns `sum_lx = Σ w·x·l` and `sum_ll = Σ w·l²`. The best scale for those levels is
/// `sum_lx / sum_ll`, and its error falls as `sum_lx² / sum_ll` rises.
fn best_trial(first: f32, inv_scales: impl Iterator<Item = f32>, sums: impl Fn(f32) -> (f32, f32)) -> Fit {
    let (sum_lx, sum_ll) = sums(first);
    let mut fit = Fit {
        scale: if sum_ll > 0.0 { sum_lx / sum_ll } else { 0.0 },
        trial_inv_scale: first,
        ..Fit::default()
    };
    let mut best = fit.scale * sum_lx;
    for inv_scale in inv_scales {
        let (sum_lx, sum_ll) = sums(inv_scale);
        if sum_ll > 0.0 && sum_lx * sum_lx > best * sum_ll {
            fit.scale = sum_lx / sum_ll;
            fit.trial_inv_scale = inv_scale;
            best = fit.scale * sum_lx;
        }
    }
    fit
}

/// Returns the unrounded level that the peak is scaled to in each trial of a symmetric search, after the first.
pub(crate) fn symmetric_targets(n: f32) -> impl Iterator<Item = f32> {
    (-9i8..=9).filter(|&k| k != 0).map(move |k| -(n + 0.1 * f32::from(k)))
}

/// Returns the unrounded level that the peak is scaled to in each trial of an IQ4 search, after the first.
pub(crate) fn iq4_targets() -> impl Iterator<Item = f32> {
    (-7i8..=7).map(|k| f32::from(k) - 127.0)
}

/// Runs the search of [`Method::Symmetric`].
fn fit_symmetric(x: &[f32], w: &[f32], n: f32) -> Fit {
    let peak = peak(x);
    if peak.abs() < NEGLIGIBLE {
        return Fit::default();
    }
    best_trial(
        -n / peak,
        symmetric_targets(n).map(|target| target / peak),
        |inv_scale| {
            x.iter().zip(w).fold((0.0, 0.0), |(sum_lx, sum_ll), (x, w)| {
                let level = clamp(inv_scale * x, -n, n - 1.0).round_ties_even();
                (sum_lx + w * x * level, sum_ll + w * level * level)
            })
        },
    )
}

/// Runs the search of [`Method::Iq4`].
fn fit_iq4(x: &[f32], w: &[f32]) -> Fit {
    let peak = peak(x);
    if peak.abs() < NEGLIGIBLE {
        return Fit::default();
    }
    best_trial(
        1.0 / (peak / 127.0),
        iq4_targets().map(|target| target / peak),
        |inv_scale| {
            x.iter().zip(w).fold((0.0, 0.0), |(sum_lx, sum_ll), (x, w)| {
                let level = f32::from(iq4::LEVELS[usize::from(iq4::nearest_code(inv_scale * x))]);
                (sum_lx + w * level * x, sum_ll + w * level * level)
            })
        },
    )
}

/// Runs the search of [`Method::Affine`]. `spreads` gives, for each trial, the number of steps that the group's range
/// is spread over.
fn fit_affine(x: &[f32], w: &[f32], max_level: f32, loss: Loss, spreads: impl Iterator<Item = f32>) -> Fit {
    let (min, max) = extremes(x);
    let low = if min > 0.0 { 0.0 } else { min };
    // A range so small that the inverse scale overflows gets a single level, like a range of zero.
    let inv_scale_for = |spread: f32, low: f32| {
        let inv_scale = spread / (max - low);
        if inv_scale.is_finite() { inv_scale } else { 0.0 }
    };
    let level = |trial: &Fit, x: f32| {
        clamp(trial.trial_inv_scale * (x - trial.trial_minimum), 0.0, max_level).round_ties_even()
    };
    let sum = |term: &dyn Fn(f32, f32) -> f32| x.iter().zip(w).fold(0.0, |sum, (&x, &w)| sum + term(x, w));
    let cost = |residual: f32| match loss {
        Loss::Squared => residual * residual,
        Loss::Absolute => residual.abs(),
    };
    let error = |trial: &Fit| sum(&|x, w| w * cost(trial.scale * level(trial, x) + trial.minimum - x));

    let inv_scale = inv_scale_for(max_level, low);
    let mut fit = Fit {
        scale: if inv_scale == 0.0 { 0.0 } else { 1.0 / inv_scale },
        minimum: low,
        trial_inv_scale: inv_scale,
        trial_minimum: low,
    };
    let mut best = error(&fit);
    let sum_w = sum(&|_, w| w);
    let sum_x = sum(&|x, w| w * x);
    for spread in spreads {
        let mut trial = Fit {
            trial_inv_scale: inv_scale_for(spread, fit.minimum),
            trial_minimum: fit.minimum,
            ..fit
        };
        // Solve the normal equations for the scale and the minimum, given this trial's levels.
        let sum_l = sum(&|x, w| w * level(&trial, x));
        let sum_ll = sum(&|x, w| w * level(&trial, x) * level(&trial, x));
        let sum_lx = sum(&|x, w| w * level(&trial, x) * x);
        let determinant = sum_w * sum_ll - sum_l * sum_l;
        trial.scale = (sum_w * sum_lx - sum_x * sum_l) / determinant;
        trial.minimum = (sum_ll * sum_x - sum_l * sum_lx) / determinant;
        if trial.minimum > 0.0 {
            trial.scale = sum_lx / sum_ll;
            trial.minimum = 0.0;
        }
        let error = error(&trial);
        if determinant > 0.0 && error < best {
            fit = trial;
            best = error;
        }
    }
    fit
}
