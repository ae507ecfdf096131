//! The searches that fit a grid to one group of weights by weighted least squares.
//!
//! Each tries a few slightly different ways to spread the group over the levels, solves for the best grid given the
//! resulting levels, and keeps the one with the least error.

use super::iq4;
use super::numbers::{NEGLIGIBLE, clamp, extremes, nearest, peak};
use super::polish::polish;

/// What a weight's error costs.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Loss {
    Squared,
    Absolute,
}

/// Which kind of grid to look for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Method {
    /// `scale·level`, for levels from −n to n − 1.
    Symmetric(f32),
    /// The same grids, found by polishing one rounding. Each error must count by the square of its value.
    Polished(f32),
    /// `scale·level + minimum`, for levels from 0 to `top`, with the minimum at or below zero. Trial k spreads the
    /// group's range over `first + increment·k + top` levels.
    Affine {
        top: f32,
        first: f32,
        increment: f32,
        trials: u8,
        loss: Loss,
    },
    /// `scale·level`, for IQ4's uneven levels.
    Table,
}

impl Method {
    /// The finer affine search that goes with an importance matrix.
    pub const fn weighted_affine(top: f32) -> Self {
        Self::Affine {
            top,
            first: -0.9,
            increment: 0.05,
            trials: 37,
            loss: Loss::Squared,
        }
    }

    /// The best grid for the group `x`, whose squared errors count `w` times.
    pub(super) fn fit(self, x: &[f32], w: &[f32]) -> Fit {
        match self {
            Self::Symmetric(n) => symmetric(x, w, n),
            Self::Affine {
                top,
                first,
                increment,
                trials,
                loss,
            } => affine(
                x,
                w,
                top,
                loss,
                (0..trials).map(|k| first + increment * f32::from(k) + top),
            ),
            Self::Polished(n) => polish(x, |i| w[i], n, &mut [0; 32][..x.len()]),
            Self::Table => table(x, w),
        }
    }
}

/// The grid that a search chose, and the trial that it came from.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Fit {
    pub scale: f32,
    pub minimum: f32,
    /// The winning trial rounded `(x − trial_minimum)·trial_gain`.
    pub trial_gain: f32,
    pub trial_minimum: f32,
}

impl Fit {
    /// The levels of the winning trial.
    #[inline(always)]
    pub fn levels(&self, method: Method, x: &[f32], levels: &mut [i8]) {
        let (low, high) = match method {
            // A group with no grid stores code 0, the lowest level.
            Method::Symmetric(n) if self.trial_gain == 0.0 => (-n, -n),
            Method::Symmetric(n) => (-n, n - 1.0),
            Method::Affine { top, .. } => (0.0, top),
            Method::Polished(n) => {
                polish(x, |i| x[i] * x[i], n, levels);
                return;
            }
            Method::Table => unreachable!("IQ4 takes its levels from the final scale"),
        };
        for (level, x) in levels.iter_mut().zip(x) {
            *level = nearest(clamp(self.trial_gain * (x - self.trial_minimum), low, high)) as i8;
        }
    }
}

/// Keeps the trial with the greatest P²/Q, where `sums` gives P = Σw·x·level and Q = Σw·level² for a gain.
fn best_of(first: f32, gains: impl Iterator<Item = f32>, sums: impl Fn(f32) -> (f32, f32)) -> Fit {
    let (p, q) = sums(first);
    let mut fit = Fit {
        scale: if q > 0.0 { p / q } else { 0.0 },
        trial_gain: first,
        ..Fit::default()
    };
    let mut best = fit.scale * p;
    for gain in gains {
        let (p, q) = sums(gain);
        if q > 0.0 && p * p > best * q {
            fit.scale = p / q;
            fit.trial_gain = gain;
            best = fit.scale * p;
        }
    }
    fit
}

/// Where a symmetric search's later trials put the peak.
pub(crate) fn symmetric_targets(n: f32) -> impl Iterator<Item = f32> {
    (-9i8..=9).filter(|&k| k != 0).map(move |k| -(n + 0.1 * f32::from(k)))
}

/// Where a table search's later trials put the peak.
pub(crate) fn table_targets() -> impl Iterator<Item = f32> {
    (-7i8..=7).map(|k| f32::from(k) - 127.0)
}

fn symmetric(x: &[f32], w: &[f32], n: f32) -> Fit {
    let peak = peak(x);
    if peak.abs() < NEGLIGIBLE {
        return Fit::default();
    }
    best_of(-n / peak, symmetric_targets(n).map(|target| target / peak), |gain| {
        x.iter().zip(w).fold((0.0, 0.0), |(p, q), (x, w)| {
            let level = clamp(gain * x, -n, n - 1.0).round_ties_even();
            (p + w * x * level, q + w * level * level)
        })
    })
}

fn table(x: &[f32], w: &[f32]) -> Fit {
    let peak = peak(x);
    if peak.abs() < NEGLIGIBLE {
        return Fit::default();
    }
    best_of(
        1.0 / (peak / 127.0),
        table_targets().map(|target| target / peak),
        |gain| {
            x.iter().zip(w).fold((0.0, 0.0), |(p, q), (x, w)| {
                let level = f32::from(iq4::LEVELS[usize::from(iq4::nearest_code(gain * x))]);
                (p + w * level * x, q + w * level * level)
            })
        },
    )
}

fn affine(x: &[f32], w: &[f32], top: f32, loss: Loss, spreads: impl Iterator<Item = f32>) -> Fit {
    let (min, max) = extremes(x);
    let low = if min > 0.0 { 0.0 } else { min };
    // A range so small that the gain overflows has one level, like no range at all.
    let gain_for = |spread: f32, low: f32| {
        Some(spread / (max - low))
            .filter(|gain| gain.is_finite())
            .unwrap_or(0.0)
    };
    let level = |trial: &Fit, x: f32| clamp(trial.trial_gain * (x - trial.trial_minimum), 0.0, top).round_ties_even();
    let sum = |term: &dyn Fn(f32, f32) -> f32| x.iter().zip(w).fold(0.0, |sum, (&x, &w)| sum + term(x, w));
    let cost = |miss: f32| match loss {
        Loss::Squared => miss * miss,
        Loss::Absolute => miss.abs(),
    };
    let error = |trial: &Fit| sum(&|x, w| w * cost(trial.scale * level(trial, x) + trial.minimum - x));

    let gain = gain_for(top, low);
    let mut fit = Fit {
        scale: if gain == 0.0 { 0.0 } else { 1.0 / gain },
        minimum: low,
        trial_gain: gain,
        trial_minimum: low,
    };
    let mut best = error(&fit);
    let sum_w = sum(&|_, w| w);
    let sum_x = sum(&|x, w| w * x);
    for spread in spreads {
        let mut trial = Fit {
            trial_gain: gain_for(spread, fit.minimum),
            trial_minimum: fit.minimum,
            ..fit
        };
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
