//! The grids that are worth trying for one group of weights, in each block format. This is all that rounding knows
//! of formats.

use half::f16;

use crate::kernels::{Isa, Levels, TRIALS, Trials};
use crate::quant::TensorType as T;
use crate::quant::codes::Codes;
use crate::quant::search::{extremes, peak};

/// `None` for a type that is not calibrated.
pub(super) fn levels(ty: T) -> Option<Levels> {
    Some(match ty {
        T::Q4_0 => Levels::Even(-8.0, 7.0),
        T::Q5_0 => Levels::Even(-16.0, 15.0),
        T::Q6_K => Levels::Even(-32.0, 31.0),
        T::Q8_0 => Levels::Even(-127.0, 127.0),
        T::Q4_1 | T::Q4_K => Levels::Even(0.0, 15.0),
        T::Q5_1 | T::Q5_K => Levels::Even(0.0, 31.0),
        T::IQ4_NL => Levels::Iq4,
        _ => return None,
    })
}

/// Trial number `index` of `count`, spread evenly from `low` to `high`.
fn spread(index: usize, count: usize, low: f32, high: f32) -> f32 {
    low + (high - low) * index as f32 / (count - 1) as f32
}

fn round_to_f16(numbers: &mut [f32; TRIALS]) {
    let mut bytes = [0; 2 * TRIALS];
    Isa::best().encode(T::F16, numbers, None, &mut bytes);
    Isa::best().decode(T::F16, &bytes, numbers);
}

/// Sets the grids of `trials` for `targets`, which are a group of `block`. In the formats whose groups share a unit,
/// `block` already has that unit.
pub(super) fn propose(ty: T, block: &Codes, targets: &[f32], trials: &mut Trials) {
    use std::array::from_fn;
    let (low, high) = match levels(ty) {
        Some(Levels::Even(low, high)) => (low, high),
        _ => (-127.0, 113.0),
    };
    // The largest weight goes near the level that is furthest from zero. Beyond it, it is clipped so that the others
    // get a finer grid; short of it, they get a different chance to fall on levels.
    let reach = |trial| match ty {
        T::Q4_0 => spread(trial, TRIALS, 6.6, 9.7),
        T::IQ4_NL => spread(trial, TRIALS, 100.0, 150.0),
        _ => spread(trial, TRIALS, -low - 2.5 + low / 16.0, 1.6 - low),
    };
    let (peak, (min, max)) = (peak(targets), extremes(targets));
    // Formats with an offset try 8 ranges, each at 4 heights.
    let range_step = |trial: usize| (max - min) / spread(trial / 4, 8, high - 1.4, high + 1.4);
    let centred_origin =
        |trial: usize, step: f32| (min + max - high * step) / 2.0 + step * spread(trial % 4, 4, -0.375, 0.375);
    let multiple = |wanted: f32, unit: f16, low: f32, high: f32| {
        let unit = unit.to_f32();
        if unit == 0.0 { 0.0 } else { unit * (wanted / unit).round_ties_even().clamp(low, high) }
    };
    match ty {
        T::Q4_1 | T::Q5_1 => {
            trials.steps = from_fn(range_step);
            trials.origins = from_fn(|trial| centred_origin(trial, trials.steps[trial]));
            round_to_f16(&mut trials.steps);
            round_to_f16(&mut trials.origins);
        }
        T::Q4_K | T::Q5_K => {
            trials.steps = from_fn(|trial| multiple(range_step(trial).max(max / (high + 1.4)), block.d, 1.0, 63.0));
            trials.origins = from_fn(|trial| multiple(centred_origin(trial, trials.steps[trial]), block.m, -63.0, 0.0));
        }
        T::Q6_K => trials.steps = from_fn(|trial| multiple(-peak / reach(trial), block.d, -128.0, 127.0)),
        _ => {
            trials.steps = from_fn(|trial| -peak / reach(trial));
            round_to_f16(&mut trials.steps);
        }
    }
}

/// Gives group number `group` of `block` a grid that [`propose`] offered.
pub(super) fn adopt(ty: T, block: &mut Codes, group: usize, step: f32, origin: f32) {
    if ty.block_len() == 32 {
        (block.d, block.m) = (f16::from_f32(step), f16::from_f32(origin));
    } else {
        // Where the unit is zero, the cast turns the NaN into 0.
        block.scale[group] = (step / block.d.to_f32()).round() as i8;
        block.offset[group] = (origin / block.m.to_f32()).round() as i8;
    }
}
