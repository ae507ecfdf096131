//! Rounds one sub-block of weights (a group) on many candidate grids at once, with one grid in each SIMD lane.
//!
//! A grid is the set of values `scale·level + minimum`, for the format's integer levels. The weights are rounded in
//! order, and each one's error shifts the targets of the later ones. That is the error feedback of GPTQ (Frantar et
//! al., arXiv 2210.17323), within one group. The caller provides the feedback matrix, and gets back each grid's levels
//! and loss.

use crate::isa::{Isa, Simd, with_simd};
use crate::rounding::iq4;

/// How many grids one call tries. It is a whole number of vectors on every instruction set.
pub const TRIALS: usize = 32;

/// The integers that a format's weights can be rounded to.
#[derive(Clone, Copy)]
pub(crate) enum Levels {
    /// All integers from the first field to the second.
    Uniform(f32, f32),
    /// The 16 unevenly spaced levels of IQ4_NL and IQ4_XS.
    Iq4,
}

/// One group of 16 or 32 weights to round, with what error feedback needs to know about them.
pub struct Rounding<'a> {
    /// The original weights, against which the errors that are fed back are measured.
    pub weights: &'a [f32],
    /// The values to round: the weights, shifted by the errors of earlier groups.
    pub targets: &'a [f32],
    /// A square, row-major matrix that is zero on and above its diagonal. Target k rises by `feedback[k][j]` times the
    /// error of weight j, which is that weight minus its quantized value.
    pub feedback: &'a [f32],
    /// The factor of each target's squared rounding error in the loss.
    pub costs: &'a [f32],
}

/// A [`Rounding`] whose length `N` is known at compile time, which spares the kernel all bounds checks.
struct FixedRounding<'a, const N: usize> {
    weights: &'a [f32; N],
    targets: &'a [f32; N],
    feedback: &'a [[f32; N]; N],
    costs: &'a [f32; N],
}

impl<'a> Rounding<'a> {
    /// Converts the slices to arrays, and panics unless the group has `N` weights.
    #[inline(always)]
    fn with_fixed_len<const N: usize>(&self) -> FixedRounding<'a, N> {
        let row = |values: &'a [f32]| values.try_into().expect("there is a value for each weight");
        let feedback = self
            .feedback
            .as_chunks()
            .0
            .try_into()
            .expect("there is a row for each weight");
        FixedRounding {
            weights: row(self.weights),
            targets: row(self.targets),
            feedback,
            costs: row(self.costs),
        }
    }
}

/// The candidate grids of one group, and the results of rounding on each. Grid t holds the values
/// `scales[t]·level + minimums[t]`.
pub struct Trials {
    pub scales: [f32; TRIALS],
    pub minimums: [f32; TRIALS],
    /// Each grid's sum of squared rounding errors, weighted by [`Rounding::costs`].
    pub losses: [f32; TRIALS],
    /// The level of each weight on each grid, in the shape `[weight][grid]`.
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
    /// Fills in the levels and the losses for the scales and minimums that `self` already holds.
    pub(super) fn round(&mut self, isa: Isa, levels: Levels, rounding: &Rounding) {
        match rounding.weights.len() {
            16 => with_simd!(isa, |s| try_grids(s, levels, &rounding.with_fixed_len::<16>(), self)),
            _ => with_simd!(isa, |s| try_grids(s, levels, &rounding.with_fixed_len::<32>(), self)),
        }
    }
}

/// Returns the level that is nearest to `x` in each lane.
#[inline(always)]
fn nearest_level<S: Simd>(s: S, levels: Levels, x: S::F) -> S::F {
    match levels {
        Levels::Uniform(low, high) => s.round(s.min(s.max(x, s.splat(low)), s.splat(high))),
        Levels::Iq4 => iq4::nearest_levels(s, x),
    }
}

/// Rounds the `N` weights on every grid of `trials`, one vector of grids at a time.
#[inline(always)]
fn try_grids<S: Simd, const N: usize>(s: S, levels: Levels, rounding: &FixedRounding<N>, trials: &mut Trials) {
    // This many targets stay in registers while the errors of all earlier weights are applied to them.
    const BATCH: usize = 8;
    let zero = s.splat(0.0);
    for at in (0..TRIALS).step_by(S::LANES) {
        let scale = s.load(&trials.scales[at..]);
        let minimum = s.load(&trials.minimums[at..]);
        // Everything is measured in steps of the grid, which shortens the chain of dependent instructions from one
        // weight to the next. A scale of zero is replaced by one that is far below any that can be stored.
        let step = s.select(s.less(s.abs(scale), s.splat(1e-10)), s.splat(1e-10), scale);
        let inv_scale = s.div(s.splat(1.0), step);
        let offset = s.sub(zero, s.mul(minimum, inv_scale));
        let mut errors = [zero; N];
        let mut loss = zero;
        for first in (0..N).step_by(BATCH) {
            let mut targets = [zero; BATCH];
            let feedback = &rounding.feedback[first..first + BATCH];
            for (k, target) in targets.iter_mut().enumerate() {
                *target = s.mul_add(s.splat(rounding.targets[first + k]), inv_scale, offset);
            }
            for (j, &error) in errors[..first].iter().enumerate() {
                for (target, feedback) in targets.iter_mut().zip(feedback) {
                    *target = s.mul_add(error, s.splat(feedback[j]), *target);
                }
            }
            for k in 0..BATCH {
                let level = nearest_level(s, levels, targets[k]);
                s.store(level, &mut trials.levels[first + k][at..]);
                let residual = s.sub(targets[k], level);
                loss = s.mul_add(s.mul(residual, s.splat(rounding.costs[first + k])), residual, loss);
                errors[first + k] = s.sub(
                    s.mul_add(s.splat(rounding.weights[first + k]), inv_scale, offset),
                    level,
                );
                // Updating all the targets, a fixed count, keeps them in registers. Those that are already rounded
                // have a feedback of zero.
                for (target, feedback) in targets.iter_mut().zip(feedback) {
                    *target = s.mul_add(errors[first + k], s.splat(feedback[first + k]), *target);
                }
            }
        }
        s.store(s.mul(loss, s.mul(step, step)), &mut trials.losses[at..]);
    }
}
