//! Gives each group of a rounded block the grid on which its weighted error is least.

use std::array::from_fn;

use super::{Grid, Rounding, ScaleStorage, Spacing, TRIALS, Trials};
use crate::block::{Codes, Layout};
use crate::isa::Isa;

/// No error is passed on.
static NO_FEEDBACK: [f32; 32 * 32] = [0.0; 32 * 32];

impl Grid {
    /// `block` is `values`, rounded. No group of it gets worse. `trials` is only room to work in.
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
            let mut least: f32 = (0..len).map(loss).sum();
            for is_mirrored in [false, true] {
                if !self.try_side(isa, block, &rounding, is_mirrored, trials) {
                    continue;
                }
                let best = (0..TRIALS).min_by(|&a, &b| trials.losses[a].total_cmp(&trials.losses[b]));
                if let Some(best) = best.filter(|&best| trials.losses[best] < least) {
                    least = trials.losses[best];
                    self.adopt(block, group, trials.scales[best], trials.minimums[best]);
                    (0..len).for_each(|k| block.levels[group * len + k] = trials.levels[k][best] as i8);
                }
            }
        }
    }

    /// Symmetric grids are not quite so, and a scale of the other sign is a second chance. False if there is none.
    fn try_side(&self, isa: Isa, block: &Codes, rounding: &Rounding, is_mirrored: bool, trials: &mut Trials) -> bool {
        trials.scales = match (self.spacing, self.storage) {
            // So few multiples can all be tried.
            (Spacing::Symmetric { .. }, ScaleStorage::Multiples([low, _])) if low == -(TRIALS as f32) => {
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
