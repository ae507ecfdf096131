//! Rounds one group of weights on many grids at once, a grid in each lane, passing each error on to the later weights.

use crate::isa::{Isa, Simd, with_simd};
use crate::rounding::iq4;

/// Grids in one call: a whole number of vectors on every instruction set.
pub const TRIALS: usize = 32;

#[derive(Clone, Copy)]
pub(crate) enum Levels {
    /// All integers from the first to the second.
    Even(f32, f32),
    Iq4,
}

/// One group of 16 or 32 weights, which are rounded in order.
pub struct Rounding<'a> {
    pub weights: &'a [f32],
    /// The weights, moved by the errors of earlier groups.
    pub targets: &'a [f32],
    /// How far target k moves for each unit by which weight j, before it, was rounded down: row k, column j.
    pub feedback: &'a [f32],
    /// What missing each target costs, for each squared unit.
    pub costs: &'a [f32],
}

/// The same with its sizes known, which spares the kernel all checks of bounds.
struct Sized<'a, const N: usize> {
    weights: &'a [f32; N],
    targets: &'a [f32; N],
    feedback: &'a [[f32; N]; N],
    costs: &'a [f32; N],
}

impl<'a> Rounding<'a> {
    #[inline(always)]
    fn sized<const N: usize>(&self) -> Sized<'a, N> {
        let row = |values: &'a [f32]| values.try_into().expect("there is a value for each weight");
        let feedback = self
            .feedback
            .as_chunks()
            .0
            .try_into()
            .expect("there is a row for each weight");
        Sized {
            weights: row(self.weights),
            targets: row(self.targets),
            feedback,
            costs: row(self.costs),
        }
    }
}

/// A grid holds `scale·level + minimum`.
pub struct Trials {
    pub scales: [f32; TRIALS],
    pub minimums: [f32; TRIALS],
    pub losses: [f32; TRIALS],
    /// For each weight, its level on each grid.
    pub levels: [[f32; TRIALS]; 32],
}

impl Default for Trials {
    fn default() -> Self {
        Self {
            scales: [0.0; TRIALS],
            minimums: [0.0; TRIALS],
            losses: [0.0; TRIALS],
            levels: [[0.0; TRIALS]; 32],
        }
    }
}

impl Trials {
    /// Fills in the levels and losses of the grids.
    pub(super) fn round(&mut self, isa: Isa, levels: Levels, rounding: &Rounding) {
        match rounding.weights.len() {
            16 => with_simd!(isa, |s| try_grids(s, levels, &rounding.sized::<16>(), self)),
            _ => with_simd!(isa, |s| try_grids(s, levels, &rounding.sized::<32>(), self)),
        }
    }
}

#[inline(always)]
fn nearest_level<S: Simd>(s: S, levels: Levels, x: S::F) -> S::F {
    match levels {
        Levels::Even(low, high) => s.round(s.min(s.max(x, s.splat(low)), s.splat(high))),
        Levels::Iq4 => iq4::nearest_levels(s, x),
    }
}

#[inline(always)]
fn try_grids<S: Simd, const N: usize>(s: S, levels: Levels, rounding: &Sized<N>, trials: &mut Trials) {
    // Eight targets at a time stay in registers while the errors before them stream past.
    const RUN: usize = 8;
    let zero = s.splat(0.0);
    for at in (0..TRIALS).step_by(S::LANES) {
        let scale = s.load(&trials.scales[at..]);
        let minimum = s.load(&trials.minimums[at..]);
        // All is counted in steps of the grid, which shortens the chain from one weight to the next. A scale of zero
        // becomes one far below any that can be stored.
        let step = s.select(s.less(s.abs(scale), s.splat(1e-10)), s.splat(1e-10), scale);
        let gain = s.div(s.splat(1.0), step);
        let offset = s.sub(zero, s.mul(minimum, gain));
        let mut errors = [zero; N];
        let mut loss = zero;
        for first in (0..N).step_by(RUN) {
            let mut targets = [zero; RUN];
            let feedback = &rounding.feedback[first..first + RUN];
            for (k, target) in targets.iter_mut().enumerate() {
                *target = s.mul_add(s.splat(rounding.targets[first + k]), gain, offset);
            }
            for (j, &error) in errors[..first].iter().enumerate() {
                for (target, feedback) in targets.iter_mut().zip(feedback) {
                    *target = s.mul_add(error, s.splat(feedback[j]), *target);
                }
            }
            for k in 0..RUN {
                let level = nearest_level(s, levels, targets[k]);
                s.store(level, &mut trials.levels[first + k][at..]);
                let miss = s.sub(targets[k], level);
                loss = s.mul_add(s.mul(miss, s.splat(rounding.costs[first + k])), miss, loss);
                errors[first + k] = s.sub(s.mul_add(s.splat(rounding.weights[first + k]), gain, offset), level);
                // A fixed count keeps the targets in registers. Those that are done have a feedback of zero.
                for (target, feedback) in targets.iter_mut().zip(feedback) {
                    *target = s.mul_add(errors[first + k], s.splat(feedback[first + k]), *target);
                }
            }
        }
        s.store(s.mul(loss, s.mul(step, step)), &mut trials.losses[at..]);
    }
}
