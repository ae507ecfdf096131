//! The candidate scales and minimums that calibration tries for one sub-block of weights (a group).
//!
//! A grid is the set of values that a group can hold once its scale and minimum are fixed: `scale·level + minimum`, for
//! each of the format's integer levels. [`Grid`] describes which grids a format can store, and it is all that
//! calibration knows of formats. Calibration calls [`Grid::try_all`] to round a group on [`TRIALS`] grids at once,
//! picks one by its loss, and records it with [`Grid::adopt`].
//!
//! This file proposes the grids, and `trials.rs` rounds on them. `refine.rs` uses both to improve a block that is
//! already quantized, and `exact.rs` recovers a grid that the weights already lie on.

mod exact;
mod refine;
mod trials;

use std::array::from_fn;

use half::f16;

use crate::block::Codes;
use crate::floats::Float;
use crate::isa::Isa;
use crate::rounding::numbers::{extremes, peak};
pub(crate) use trials::Levels;
pub use trials::{Rounding, TRIALS, Trials};

/// The grids that a format can store, and which of them are worth trying.
#[derive(Clone, Copy)]
pub struct Grid {
    pub(crate) levels: Levels,
    pub(crate) spacing: Spacing,
    pub(crate) storage: ScaleStorage,
}

/// Whether a format's grids have a minimum, and how the candidates are spread.
#[derive(Clone, Copy)]
pub(crate) enum Spacing {
    /// A weight is `scale·level`. The candidates scale the weight of largest magnitude to distances from zero that span
    /// `peak_range`, around that of the furthest level. Beyond that level, the weight is clipped so that the others get
    /// a finer grid. Short of it, the others get a different chance to fall on levels.
    Symmetric { peak_range: [f32; 2] },
    /// A weight is `scale·level + minimum`, for levels from 0 to `max_level`.
    Affine { max_level: f32 },
}

/// How a format stores a group's scale and minimum, which limits the values that they can take.
#[derive(Clone, Copy)]
pub(crate) enum ScaleStorage {
    /// The block is one group, and stores its scale and any minimum as f16.
    F16,
    /// A group's scale is the super-block's `d` times an integer in this inclusive range. Its minimum is `dmin` times
    /// an integer from minus the range's upper end to 0.
    SubScales([f32; 2]),
}

/// Returns number `index` of `count` evenly spaced values from `low` to `high`.
fn linspace(index: usize, count: usize, [low, high]: [f32; 2]) -> f32 {
    low + (high - low) * index as f32 / (count - 1) as f32
}

/// Rounds each number to the nearest f16.
fn round_to_f16(isa: Isa, numbers: &mut [f32; TRIALS]) {
    let mut bytes = [0; 2 * TRIALS];
    Float::F16.encode(isa, numbers, &mut bytes);
    Float::F16.decode(isa, &bytes, numbers);
}

/// Returns the multiple of `super_scale` that is nearest to `wanted`, among those from `low` to `high` times it.
fn nearest_multiple(wanted: f32, super_scale: f16, [low, high]: [f32; 2]) -> f32 {
    let super_scale = super_scale.to_f32();
    if super_scale == 0.0 {
        0.0
    } else {
        super_scale * (wanted / super_scale).round_ties_even().clamp(low, high)
    }
}

impl Grid {
    /// Describes a format with no minimum, whose levels are the integers from `low` to `high`.
    pub(crate) const fn symmetric(low: f32, high: f32, storage: ScaleStorage) -> Self {
        let peak_range = [-low - 2.5 + low / 16.0, 1.6 - low];
        Self {
            levels: Levels::Uniform(low, high),
            spacing: Spacing::Symmetric { peak_range },
            storage,
        }
    }

    /// Describes a format with a minimum, whose levels are the integers from 0 to `max_level`.
    pub(crate) const fn affine(max_level: f32, storage: ScaleStorage) -> Self {
        Self {
            levels: Levels::Uniform(0.0, max_level),
            spacing: Spacing::Affine { max_level },
            storage,
        }
    }

    /// Proposes [`TRIALS`] grids for the group in `rounding`, rounds it on each, and leaves the results in `trials`. If
    /// the format has super-blocks, `block` must already hold their `d` and `dmin`.
    pub fn try_all(&self, isa: Isa, block: &Codes, rounding: &Rounding, trials: &mut Trials) {
        match self.spacing {
            Spacing::Symmetric { peak_range } => self.propose_symmetric(peak_range, block, rounding.targets, trials),
            Spacing::Affine { max_level } => self.propose_affine(max_level, block, rounding.targets, trials),
        }
        if let ScaleStorage::F16 = self.storage {
            round_to_f16(isa, &mut trials.scales);
            if let Spacing::Affine { .. } = self.spacing {
                round_to_f16(isa, &mut trials.minimums);
            }
        }
        trials.round(isa, self.levels, rounding);
    }

    /// Fills `trials.scales` with candidates for a format that has no minimum.
    fn propose_symmetric(&self, peak_range: [f32; 2], block: &Codes, targets: &[f32], trials: &mut Trials) {
        let peak = peak(targets);
        // The levels of IQ4_NL and IQ4_XS are not symmetric, so a scale of the opposite sign gives a really new grid.
        let trials_per_sign = match self.levels {
            Levels::Iq4 => TRIALS / 2,
            Levels::Uniform(..) => TRIALS,
        };
        let signed_peak = |trial: usize| if trial < trials_per_sign { -peak } else { peak };
        trials.scales =
            from_fn(|trial| signed_peak(trial) / linspace(trial & (trials_per_sign - 1), trials_per_sign, peak_range));
        if let ScaleStorage::SubScales(range) = self.storage {
            trials.scales = trials.scales.map(|scale| nearest_multiple(scale, block.d, range));
        }
    }

    /// Fills `trials.scales` and `trials.minimums` with candidates for a format that has a minimum: eight scales, each
    /// with four minimums around the one that centres the grid on the weights.
    fn propose_affine(&self, max_level: f32, block: &Codes, targets: &[f32], trials: &mut Trials) {
        let (min, max) = extremes(targets);
        trials.scales = from_fn(|trial| (max - min) / linspace(trial / 4, 8, [max_level - 1.4, max_level + 1.4]));
        if let ScaleStorage::SubScales(range) = self.storage {
            // The minimum cannot be above zero, so the grid must reach from there to the greatest weight.
            let least = max / (max_level + 1.4);
            trials.scales = trials
                .scales
                .map(|scale| nearest_multiple(scale.max(least), block.d, range));
        }
        trials.minimums = from_fn(|trial| {
            let scale = trials.scales[trial];
            (min + max - max_level * scale) / 2.0 + scale * linspace(trial % 4, 4, [-0.375, 0.375])
        });
        if let ScaleStorage::SubScales([_, max_multiple]) = self.storage {
            trials.minimums = trials
                .minimums
                .map(|minimum| nearest_multiple(minimum, block.dmin, [-max_multiple, 0.0]));
        }
    }

    /// Stores in `block`, for group number `group`, the scale and minimum of a grid that [`Grid::try_all`] tried.
    pub fn adopt(&self, block: &mut Codes, group: usize, scale: f32, minimum: f32) {
        match self.storage {
            ScaleStorage::F16 => {
                block.d = f16::from_f32(scale);
                block.dmin = f16::from_f32(minimum);
            }
            // Where `d` or `dmin` is zero, the quotient is NaN, which the cast turns into 0.
            ScaleStorage::SubScales(_) => {
                block.scales[group] = f32::from((scale / block.d.to_f32()).round() as i8);
                block.minimums[group] = (minimum / block.dmin.to_f32()).round() as i8;
            }
        }
    }
}
