//! One block with its bit packing undone. Every block format is a way to store this.

use half::f16;

/// Weight `i`, in group `g`, is `(d·scales[g])·levels[i] + dmin·minimums[g]`.
///
/// A format of one group leaves `scales` and `minimums` at 1; one with no minimum leaves `dmin` at 0.
#[derive(Clone)]
pub struct Codes {
    pub d: f16,
    pub dmin: f16,
    pub scales: [f32; 16],
    pub minimums: [i8; 16],
    pub levels: [i8; 256],
}

impl Default for Codes {
    #[inline]
    fn default() -> Self {
        Self {
            d: f16::ZERO,
            dmin: f16::ZERO,
            scales: [1.0; 16],
            minimums: [1; 16],
            levels: [0; 256],
        }
    }
}

impl Codes {
    /// The distance between a group's levels, and the value of its level 0.
    #[inline]
    pub(crate) fn scale_and_minimum(&self, group: usize) -> (f32, f32) {
        let scale = self.d.to_f32() * self.scales[group];
        let minimum = self.dmin.to_f32() * f32::from(self.minimums[group]);
        (scale, minimum)
    }

    #[inline]
    pub(crate) fn values(&self, group_len: usize, values: &mut [f32]) {
        let groups = values
            .chunks_exact_mut(group_len)
            .zip(self.levels.chunks_exact(group_len));
        for (group, (values, levels)) in groups.enumerate() {
            let (scale, minimum) = self.scale_and_minimum(group);
            for (value, &level) in values.iter_mut().zip(levels) {
                *value = scale * f32::from(level) + minimum;
            }
        }
    }
}
