//! The grids that calibration tries for one group of weights. This is all that calibration knows of formats.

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

/// The grids that a format can store.
#[derive(Clone, Copy)]
pub struct Grid {
    pub(crate) levels: Levels,
    pub(crate) spacing: Spacing,
    pub(crate) storage: ScaleStorage,
}

#[derive(Clone, Copy)]
pub(crate) enum Spacing {
    /// `scale·level`. The largest weight goes near the level that is furthest from zero: from the first of these
    /// distances to the second. Beyond that level, it is clipped so that the others get a finer grid; short of it, they
    /// get a different chance to fall on levels.
    Symmetric { reach: [f32; 2] },
    /// `scale·level + minimum`, for levels up to `top`.
    Affine { top: f32 },
}

#[derive(Clone, Copy)]
pub(crate) enum ScaleStorage {
    /// The block is one group, with its own f16 numbers.
    F16,
    /// Multiples, in this range, of the units that the block's groups share. Minimums go as far below zero.
    Multiples([f32; 2]),
}

/// Trial number `index` of `count`, spread evenly from `low` to `high`.
fn spread(index: usize, count: usize, [low, high]: [f32; 2]) -> f32 {
    low + (high - low) * index as f32 / (count - 1) as f32
}

fn round_to_f16(isa: Isa, numbers: &mut [f32; TRIALS]) {
    let mut bytes = [0; 2 * TRIALS];
    Float::F16.encode(isa, numbers, &mut bytes);
    Float::F16.decode(isa, &bytes, numbers);
}

fn nearest_multiple(wanted: f32, unit: f16, [low, high]: [f32; 2]) -> f32 {
    let unit = unit.to_f32();
    if unit == 0.0 {
        0.0
    } else {
        unit * (wanted / unit).round_ties_even().clamp(low, high)
    }
}

impl Grid {
    /// Evenly spaced levels around zero.
    pub(crate) const fn symmetric(low: f32, high: f32, storage: ScaleStorage) -> Self {
        let reach = [-low - 2.5 + low / 16.0, 1.6 - low];
        Self {
            levels: Levels::Even(low, high),
            spacing: Spacing::Symmetric { reach },
            storage,
        }
    }

    /// Evenly spaced levels, from a minimum.
    pub(crate) const fn affine(top: f32, storage: ScaleStorage) -> Self {
        Self {
            levels: Levels::Even(0.0, top),
            spacing: Spacing::Affine { top },
            storage,
        }
    }

    /// Rounds a group of `block` on each of [`TRIALS`] grids. In the formats whose groups share units, `block` already
    /// has those.
    pub fn try_all(&self, isa: Isa, block: &Codes, rounding: &Rounding, trials: &mut Trials) {
        match self.spacing {
            Spacing::Symmetric { reach } => self.propose_symmetric(reach, block, rounding.targets, trials),
            Spacing::Affine { top } => self.propose_affine(top, block, rounding.targets, trials),
        }
        if let ScaleStorage::F16 = self.storage {
            round_to_f16(isa, &mut trials.scales);
            if let Spacing::Affine { .. } = self.spacing {
                round_to_f16(isa, &mut trials.minimums);
            }
        }
        trials.round(isa, self.levels, rounding);
    }

    fn propose_symmetric(&self, reach: [f32; 2], block: &Codes, targets: &[f32], trials: &mut Trials) {
        let peak = peak(targets);
        // So few multiples are within reach that half the trials cover them. Uneven levels give new grids when mirrored.
        let on_a_side = match (self.levels, self.storage) {
            (Levels::Iq4, ScaleStorage::Multiples(_)) => TRIALS / 2,
            _ => TRIALS,
        };
        let side = |trial: usize| if trial < on_a_side { -peak } else { peak };
        trials.scales = from_fn(|trial| side(trial) / spread(trial & (on_a_side - 1), on_a_side, reach));
        if let ScaleStorage::Multiples(range) = self.storage {
            trials.scales = trials.scales.map(|scale| nearest_multiple(scale, block.d, range));
        }
    }

    /// Eight ranges, each at four heights.
    fn propose_affine(&self, top: f32, block: &Codes, targets: &[f32], trials: &mut Trials) {
        let (min, max) = extremes(targets);
        trials.scales = from_fn(|trial| (max - min) / spread(trial / 4, 8, [top - 1.4, top + 1.4]));
        if let ScaleStorage::Multiples(range) = self.storage {
            // The minimum cannot be above zero, so the grid must reach from there to the greatest weight.
            let least = max / (top + 1.4);
            trials.scales = trials
                .scales
                .map(|scale| nearest_multiple(scale.max(least), block.d, range));
        }
        trials.minimums = from_fn(|trial| {
            let scale = trials.scales[trial];
            (min + max - top * scale) / 2.0 + scale * spread(trial % 4, 4, [-0.375, 0.375])
        });
        if let ScaleStorage::Multiples([_, most]) = self.storage {
            trials.minimums = trials
                .minimums
                .map(|minimum| nearest_multiple(minimum, block.dmin, [-most, 0.0]));
        }
    }

    /// Gives group number `group` of `block` a grid that [`Grid::try_all`] tried.
    pub fn adopt(&self, block: &mut Codes, group: usize, scale: f32, minimum: f32) {
        match self.storage {
            ScaleStorage::F16 => {
                block.d = f16::from_f32(scale);
                block.dmin = f16::from_f32(minimum);
            }
            // Where the unit is zero, the cast turns the NaN into 0.
            ScaleStorage::Multiples(_) => {
                block.scales[group] = f32::from((scale / block.d.to_f32()).round() as i8);
                block.minimums[group] = (minimum / block.dmin.to_f32()).round() as i8;
            }
        }
    }
}
