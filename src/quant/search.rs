//! The searches that fit a grid to one group of weights by weighted least squares.
//!
//! Each tries a few slightly different ways to spread the group over the levels, solves for the best grid given the
//! resulting levels, and keeps the one with the least error.

use super::iq4;

/// A group whose largest magnitude is below this is treated as all zero.
pub(crate) const NEGLIGIBLE: f32 = 1e-15;

/// Which kind of grid to look for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Method {
    /// `step·level`, for levels from −n to n − 1.
    Symmetric(f32),
    /// `step·level + origin`, for levels from 0 to `top`, with the origin at or below zero. Trial k spreads the
    /// group's range over `first + pace·k + top` levels.
    Affine { top: f32, first: f32, pace: f32, trials: u8 },
    /// `step·level`, for IQ4's uneven levels.
    Table,
}

impl Method {
    /// The finer affine search that goes with an importance matrix.
    pub const fn weighted_affine(top: f32) -> Self {
        Self::Affine { top, first: -0.9, pace: 0.05, trials: 37 }
    }
}

/// The grid that a search chose, and the trial that it came from.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Fit {
    pub step: f32,
    pub origin: f32,
    /// The winning trial rounded `(x − trial_origin)·trial_gain`.
    pub trial_gain: f32,
    pub trial_origin: f32,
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
            Method::Table => unreachable!("IQ4 takes its levels from the final step"),
        };
        for (level, x) in levels.iter_mut().zip(x) {
            *level = nearest(clamp(self.trial_gain * (x - self.trial_origin), low, high)) as i8;
        }
    }
}

/// Fits many groups and rounds them. The kernels fit with one group in each vector lane.
pub(crate) trait Search: Copy {
    /// One fit for each `N` of `values`, whose squared errors count `weights` times.
    fn fit<const N: usize>(self, method: Method, values: &[f32], weights: &[f32]) -> Vec<Fit>;

    /// The levels, from `low` to `high`, that put a group nearest on the grid `step·level + origin`.
    fn round<const N: usize>(self, x: &[f32; N], step_and_origin: (f32, f32), low_and_high: [i8; 2], levels: &mut [i8]);
}

/// The searches as they are defined.
#[derive(Clone, Copy)]
pub(crate) struct Scalar;

impl Search for Scalar {
    fn fit<const N: usize>(self, method: Method, values: &[f32], weights: &[f32]) -> Vec<Fit> {
        let fit_one = |(x, w): (&[f32], &[f32])| match method {
            Method::Symmetric(n) => symmetric(x, w, n),
            Method::Affine { top, first, pace, trials } => {
                affine(x, w, top, (0..trials).map(|k| first + pace * f32::from(k) + top))
            }
            Method::Table => table(x, w),
        };
        values.chunks_exact(N).zip(weights.chunks_exact(N)).map(fit_one).collect()
    }

    fn round<const N: usize>(self, x: &[f32; N], (step, origin): (f32, f32), [low, high]: [i8; 2], levels: &mut [i8]) {
        for (level, x) in levels.iter_mut().zip(x) {
            *level = nearest((x - origin) / step).clamp(low.into(), high.into()) as i8;
        }
    }
}

/// Keeps the trial with the greatest P²/Q, where `sums` gives P = Σw·x·level and Q = Σw·level² for a gain.
fn best_of(first: f32, gains: impl Iterator<Item = f32>, sums: impl Fn(f32) -> (f32, f32)) -> Fit {
    let (p, q) = sums(first);
    let mut fit = Fit { step: if q > 0.0 { p / q } else { 0.0 }, trial_gain: first, ..Fit::default() };
    let mut best = fit.step * p;
    for gain in gains {
        let (p, q) = sums(gain);
        if q > 0.0 && p * p > best * q {
            (fit.step, fit.trial_gain) = (p / q, gain);
            best = fit.step * p;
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
    best_of(1.0 / (peak / 127.0), table_targets().map(|target| target / peak), |gain| {
        x.iter().zip(w).fold((0.0, 0.0), |(p, q), (x, w)| {
            let level = f32::from(iq4::LEVELS[usize::from(iq4::nearest_code(gain * x))]);
            (p + w * level * x, q + w * level * level)
        })
    })
}

fn affine(x: &[f32], w: &[f32], top: f32, spreads: impl Iterator<Item = f32>) -> Fit {
    let (min, max) = extremes(x);
    let low = if min > 0.0 { 0.0 } else { min };
    // A range so small that the gain overflows has one level, like no range at all.
    let gain_for = |spread: f32, low: f32| Some(spread / (max - low)).filter(|gain| gain.is_finite()).unwrap_or(0.0);
    let level = |trial: &Fit, x: f32| clamp(trial.trial_gain * (x - trial.trial_origin), 0.0, top).round_ties_even();
    let sum = |term: &dyn Fn(f32, f32) -> f32| x.iter().zip(w).fold(0.0, |sum, (&x, &w)| sum + term(x, w));
    let error = |trial: &Fit| sum(&|x, w| w * (trial.step * level(trial, x) + trial.origin - x).powi(2));

    let gain = gain_for(top, low);
    let mut fit =
        Fit { step: if gain == 0.0 { 0.0 } else { 1.0 / gain }, origin: low, trial_gain: gain, trial_origin: low };
    let mut best = error(&fit);
    let (sum_w, sum_x) = (sum(&|_, w| w), sum(&|x, w| w * x));
    for spread in spreads {
        let mut trial = Fit { trial_gain: gain_for(spread, fit.origin), trial_origin: fit.origin, ..fit };
        let sum_l = sum(&|x, w| w * level(&trial, x));
        let sum_ll = sum(&|x, w| w * level(&trial, x) * level(&trial, x));
        let sum_lx = sum(&|x, w| w * level(&trial, x) * x);
        let determinant = sum_w * sum_ll - sum_l * sum_l;
        trial.step = (sum_w * sum_lx - sum_x * sum_l) / determinant;
        trial.origin = (sum_ll * sum_x - sum_l * sum_lx) / determinant;
        if trial.origin > 0.0 {
            (trial.step, trial.origin) = (sum_lx / sum_ll, 0.0);
        }
        let error = error(&trial);
        if determinant > 0.0 && error < best {
            (fit, best) = (trial, error);
        }
    }
    fit
}

/// The value of largest magnitude, with its sign. The earliest wins a tie, and all zeros give +0.
pub(crate) fn peak(x: &[f32]) -> f32 {
    x.iter().fold(0.0f32, |peak, &x| if x.abs() > peak.abs() { x } else { peak })
}

/// The least and the greatest value. The earliest wins a tie, which decides the sign of a zero.
pub(crate) fn extremes(x: &[f32]) -> (f32, f32) {
    x.iter().fold((x[0], x[0]), |(min, max), &x| (if x < min { x } else { min }, if x > max { x } else { max }))
}

#[inline(always)]
pub(super) fn mean_square(x: &[f32]) -> f32 {
    x.iter().fold(0.0, |sum, x| sum + x * x) / x.len() as f32
}

/// `f32::clamp` without its checks, in the form that compiles to two vector instructions.
#[inline(always)]
pub(super) fn clamp(x: f32, low: f32, high: f32) -> f32 {
    let x = if x > low { x } else { low };
    if x < high { x } else { high }
}

/// 1.5·2²³. Adding it leaves a number's nearest integer in the mantissa, 2²² above zero.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// The nearest integer, ties to even, for magnitudes below 2²². It is read from the mantissa, which unlike
/// a cast compiles to vector code. NaN gives 0, and infinity a multiple of 256 below zero.
#[inline(always)]
pub(super) fn nearest(x: f32) -> i32 {
    ((x + ROUNDER).to_bits() & 0x7f_ffff) as i32 - 0x40_0000
}
