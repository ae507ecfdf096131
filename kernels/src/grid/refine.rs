//! Improves a block that is already quantized, by searching more scales and minimums for each of its sub-blocks
//! (groups).
//!
//! A grid is the set of values `scale·level + minimum` that a group can hold. Each group is rounded to nearest on the
//! candidate grids that calibration uses, and takes the one with the least importance-weighted squared error, if that
//! beats what it has. The root crate's writer calls this after the usual encoder.

use std::array::from_fn;

use super::{Grid, Rounding, ScaleStorage, Spacing, TRIALS, Trials};
use crate::block::{Codes, Layout};
use crate::isa::Isa;

/// A feedback matrix of zeros, with which no weight's rounding error is passed on to later weights.
static NO_FEEDBACK: [f32; 32 * 32] = [0.0; 32 * 32];

impl Grid {
    /// Improves `block`, which is the quantized form of `values`. No group's error rises. `importance` has the weight
    /// of each value's squared error, and `trials` is only scratch space.
    pub fn refine(
        &self,
        isa: Isa,
        layout: &Layout,
        values: &[f32],
        importance: &[f32],
        block: &mut Codes,
        trials: &mut Trials,
    ) {
        let len = layout.group_len;
        let groups = values.chunks_exact(len).zip(importance.chunks_exact(len));
        for (group, (values, costs)) in groups.enumerate() {
            let rounding = Rounding {
                weights: values,
                targets: values,
                feedback: &NO_FEEDBACK[..len * len],
                costs,
            };
            let (scale, minimum) = block.scale_and_minimum(group);
            let levels = &block.levels[group * len..][..len];
            let loss = |k: usize| costs[k] * (values[k] - scale * f32::from(levels[k]) - minimum).powi(2);
            let mut least_loss: f32 = (0..len).map(loss).sum();
            for is_mirrored in [false, true] {
                if !self.try_candidates(isa, block, &rounding, is_mirrored, trials) {
                    continue;
                }
                let best = (0..TRIALS)
                    .min_by(|&a, &b| trials.losses[a].total_cmp(&trials.losses[b]))
                    .expect("there are trials");
                if trials.losses[best] < least_loss {
                    least_loss = trials.losses[best];
                    self.adopt(block, group, trials.scales[best], trials.minimums[best]);
                    for k in 0..len {
                        block.levels[group * len + k] = trials.levels[k][best] as i8;
                    }
                }
            }
        }
    }

    /// Rounds the group on one set of candidate grids, into `trials`, and returns false if the format has no such set.
    ///
    /// A format with no minimum has levels that are not quite symmetric, such as −8 to 7, so scales of the opposite
    /// sign give other grids. `is_mirrored` asks for those, and that call must follow the one without it, whose scales
    /// it may negate.
    fn try_candidates(
        &self,
        isa: Isa,
        block: &Codes,
        rounding: &Rounding,
        is_mirrored: bool,
        trials: &mut Trials,
    ) -> bool {
        trials.scales = match (self.spacing, self.storage) {
            // A 6-bit sub-scale has so few values that the two calls can try all of them.
            (Spacing::Symmetric { .. }, ScaleStorage::SubScales([low, _])) if low == -(TRIALS as f32) => {
                let first = if is_mirrored { low } else { 0.0 };
                from_fn(|trial| block.d.to_f32() * (first + trial as f32))
            }
            _ if !is_mirrored => {
                self.try_all(isa, block, rounding, trials);
                return true;
            }
            (Spacing::Symmetric { .. }, ScaleStorage::F16) => trials.scales.map(|scale| -scale),
            _ => return false,
        };
        trials.round(isa, self.levels, rounding);
        true
    }
}
