//! Rounds one group of weights on many grids at once, a grid in each lane, passing each error on to the later weights.

use super::Isa;
use super::simd::Simd;
use crate::quant::IQ4_LEVELS;

/// Grids in one call: a whole number of vectors on every instruction set.
pub(crate) const TRIALS: usize = 32;

#[derive(Clone, Copy)]
pub(crate) enum Levels {
    /// All integers from the first to the second.
    Even(f32, f32),
    Iq4,
}

/// What is to be rounded. `N` weights are taken in order.
pub(crate) struct Rounding<'a, const N: usize> {
    pub levels: Levels,
    pub weights: &'a [f32; N],
    /// The weights, moved by the errors of earlier groups.
    pub targets: &'a [f32; N],
    /// How far target k moves for each unit by which weight j, before it, was rounded down: `[k][j]`.
    pub feedback: &'a [[f32; N]; N],
    /// What missing each target costs, for each squared unit.
    pub costs: &'a [f32; N],
}

/// A grid holds `step·level + origin`.
pub(crate) struct Trials {
    pub steps: [f32; TRIALS],
    pub origins: [f32; TRIALS],
    pub losses: [f32; TRIALS],
    /// For each weight, its level on each grid.
    pub levels: [[f32; TRIALS]; 32],
}

impl Default for Trials {
    fn default() -> Self {
        Self { steps: [0.0; TRIALS], origins: [0.0; TRIALS], losses: [0.0; TRIALS], levels: [[0.0; TRIALS]; 32] }
    }
}

impl Isa {
    /// Fills in the levels and losses of the grids in `trials`.
    pub fn try_grids<const N: usize>(self, rounding: &Rounding<N>, trials: &mut Trials) {
        with_simd!(self, |s| try_grids(s, rounding, trials))
    }
}

#[inline(always)]
fn nearest_level<S: Simd>(s: S, levels: Levels, x: S::F) -> S::F {
    match levels {
        Levels::Even(low, high) => s.round(s.min(s.max(x, s.splat(low)), s.splat(high))),
        Levels::Iq4 => nearest_iq4_level(s, x),
    }
}

/// A tie goes up.
#[inline(always)]
pub(super) fn nearest_iq4_level<S: Simd>(s: S, x: S::F) -> S::F {
    let mut level = s.splat(IQ4_LEVELS[0].into());
    for above in 1..16 {
        let (low, high) = (f32::from(IQ4_LEVELS[above - 1]), f32::from(IQ4_LEVELS[above]));
        level = s.select(s.less(x, s.splat((low + high) / 2.0)), level, s.splat(high));
    }
    level
}

#[inline(always)]
fn try_grids<S: Simd, const N: usize>(s: S, rounding: &Rounding<N>, trials: &mut Trials) {
    // Eight targets at a time stay in registers while the errors before them stream past.
    const RUN: usize = 8;
    let zero = s.splat(0.0);
    for at in (0..TRIALS).step_by(S::LANES) {
        let (step, origin) = (s.load(&trials.steps[at..]), s.load(&trials.origins[at..]));
        let gain = s.finite_or(s.div(s.splat(1.0), step), zero);
        let (mut errors, mut loss) = ([zero; N], zero);
        for first in (0..N).step_by(RUN) {
            let (mut targets, feedback) = ([zero; RUN], &rounding.feedback[first..first + RUN]);
            for (k, target) in targets.iter_mut().enumerate() {
                *target = s.sub(s.splat(rounding.targets[first + k]), origin);
            }
            for (j, &error) in errors[..first].iter().enumerate() {
                for (target, feedback) in targets.iter_mut().zip(feedback) {
                    *target = s.mul_add(error, s.splat(feedback[j]), *target);
                }
            }
            for k in 0..RUN {
                let level = nearest_level(s, rounding.levels, s.mul(targets[k], gain));
                s.store(level, &mut trials.levels[first + k][at..]);
                let value = s.mul(level, step);
                let miss = s.sub(targets[k], value);
                loss = s.mul_add(s.mul(miss, s.splat(rounding.costs[first + k])), miss, loss);
                errors[first + k] = s.sub(s.sub(s.splat(rounding.weights[first + k]), origin), value);
                // A fixed count keeps the targets in registers. Those that are done have a feedback of zero.
                for (target, feedback) in targets.iter_mut().zip(feedback) {
                    *target = s.mul_add(errors[first + k], s.splat(feedback[first + k]), *target);
                }
            }
        }
        s.store(loss, &mut trials.losses[at..]);
    }
}
