//! One block of a quantized tensor, with its bit packing undone.
//!
//! Every block format unpacks into [`Codes`], so dequantization, the scalar matrix product and calibration are each
//! written once for all formats. A group is a sub-block: the consecutive weights that share a scale.

use half::f16;

/// The scales and integer levels of one block of up to 256 weights.
///
/// Weight `i`, in group `g`, is `(d·scales[g])·levels[i] + dmin·minimums[g]`. A format whose block is one group leaves
/// `scales` and `minimums` at 1, and a format with no minimum leaves `dmin` at 0.
#[derive(Clone)]
pub struct Codes {
    /// The scale of the block, which is ggml's `d`.
    pub d: f16,
    /// The factor of the groups' minimums, which is ggml's `dmin`, or `m` in Q4_1 and Q5_1.
    pub dmin: f16,
    /// Each group's scale, as a multiple of `d`.
    pub scales: [f32; 16],
    /// Each group's minimum, as a multiple of `dmin`. The K-quants subtract their stored mins, so those are negated
    /// here.
    pub minimums: [i8; 16],
    /// The integer that each weight's stored code stands for, such as −8 to 7 in Q4_0.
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
    /// Returns the distance between a group's levels, and the value of its level 0.
    #[inline]
    pub(crate) fn scale_and_minimum(&self, group: usize) -> (f32, f32) {
        let scale = self.d.to_f32() * self.scales[group];
        let minimum = self.dmin.to_f32() * f32::from(self.minimums[group]);
        (scale, minimum)
    }

    /// Dequantizes the block into `values`, for a format whose groups have `group_len` weights.
    #[inline]
    pub(crate) fn dequantize(&self, group_len: usize, values: &mut [f32]) {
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
