//! Channel rescaling (`--rescale-channels`): multiplies each column of a matrix by a scale sⱼ, and divides that input
//! channel by it. The product stays the same, but a column that is scaled up gets more of its block's levels, and so a
//! smaller relative error.
//!
//! This is the transformation of AWQ (Lin et al., arXiv 2306.00978) and SmoothQuant (Xiao et al., arXiv 2211.10438). As
//! there, the division is folded into the norm or the matrix that produces the input; `model_calibrator.rs` does that.
//!
//! The scales are chosen differently. AWQ searches for the best power of the activations' mean magnitudes, and
//! SmoothQuant uses the largest activations and weights. Here there is a closed form. Let cⱼ be the cost of a squared
//! error in column j, and eⱼ the energy of that column's weights. The variance of the rounding error grows with Σ
//! eⱼ·sⱼ², and the cost of that variance is Σ cⱼ/sⱼ². Their product is least for
//!
//! ```text
//! sⱼ ∝ (cⱼ/eⱼ)^¼
//! ```
//!
//! If cⱼ were the Hessian's diagonal, this would be SmoothQuant's formula for α = ½, with root mean squares for its
//! maxima. Calibration uses the cost that remains after error feedback instead.

use ggmill_kernels::Isa;

use super::matrix::PlannedMatrix;
use crate::ops::{Pool, Rows};

/// The largest scale, and the reciprocal of the smallest. Within these limits, the block scales of the matrix that
/// absorbs the division stay well inside the range of F16.
const MAX_SCALE: f32 = 8.0;
/// The number of rows whose energies one thread sums at a time.
const ROWS_PER_TASK: usize = 256;

/// Says which columns of a matrix must share a scale, because the same row of the producing matrix feeds them. With
/// grouped-query attention, each head of V reaches the attention output matrix once for every query head that shares
/// it.
#[derive(Clone, Copy)]
pub(super) struct ChannelLayout {
    /// The number of channels in a head.
    pub head_dim: usize,
    /// How many times in a row each of the producer's heads appears among the columns.
    pub repeats: usize,
}

impl ChannelLayout {
    /// The layout in which every column has a scale of its own, as after a norm.
    pub const INDEPENDENT: Self = Self {
        head_dim: 1,
        repeats: 1,
    };

    /// The first of the columns that row `row` of the producing matrix feeds.
    pub fn first_column_of_row(self, row: usize) -> usize {
        let head = row / self.head_dim;
        head * self.head_dim * self.repeats + row % self.head_dim
    }

    /// The first of the columns that share a scale with `column`.
    fn first_sharing_column(self, column: usize) -> usize {
        let columns_per_head = self.head_dim * self.repeats;
        column / columns_per_head * columns_per_head + column % self.head_dim
    }

    /// Replaces each column's value by the sum over all the columns that share its scale.
    fn sum_over_sharing_columns(self, values: &[f32]) -> Vec<f32> {
        let mut sums = vec![0.0f32; values.len()];
        for (column, value) in values.iter().enumerate() {
            sums[self.first_sharing_column(column)] += value;
        }
        (0..values.len())
            .map(|column| sums[self.first_sharing_column(column)])
            .collect()
    }
}

/// Returns each column's energy eⱼ, the sum of its squared weights. Each row is first normalised to length 1, because
/// it has block scales of its own, and so only its shape matters.
pub(crate) fn column_energies<'a>(rows: impl Iterator<Item = &'a [f32]>, columns: usize) -> Vec<f32> {
    let mut energies = vec![0.0; columns];
    for row in rows {
        let inverse_squared_norm = 1.0 / Isa::best().dot(row, row).max(1e-30);
        for (energy, weight) in energies.iter_mut().zip(row) {
            *energy += weight * weight * inverse_squared_norm;
        }
    }
    energies
}

/// Returns the scale `(cost/energy)^¼` for each column. The scales are normalised to a geometric mean of 1, and then
/// clamped. If any cost is zero or not finite, they are all 1.
pub(crate) fn optimal_scales(costs: &[f32], energies: &[f32]) -> Vec<f32> {
    let mut log_scales = Vec::with_capacity(costs.len());
    for (cost, energy) in costs.iter().zip(energies) {
        log_scales.push(0.25 * cost.ln() - 0.25 * energy.max(1e-12).ln());
    }
    let mean = log_scales.iter().sum::<f32>() / log_scales.len() as f32;
    if !mean.is_finite() {
        return vec![1.0; log_scales.len()];
    }
    log_scales
        .iter()
        .map(|log_scale| (log_scale - mean).exp().clamp(1.0 / MAX_SCALE, MAX_SCALE))
        .collect()
}

/// Returns one set of [`optimal_scales`] for all `matrices`, which share an input. `costs` has cⱼ for each column.
pub(super) fn channel_scales(
    pool: &Pool,
    matrices: &[&PlannedMatrix],
    costs: &[f32],
    channels: ChannelLayout,
) -> Vec<f32> {
    let columns = costs.len();
    let mut tasks = Vec::new();
    for &matrix in matrices {
        tasks.extend(matrix.row_chunks(ROWS_PER_TASK).map(|rows| (matrix, rows)));
    }
    let partial_energies = pool.map(tasks, |(matrix, rows)| {
        column_energies(matrix.original_weights(rows).rows(), columns)
    });
    let energies: Vec<f32> = (0..columns)
        .map(|column| partial_energies.iter().map(|partial| partial[column]).sum())
        .collect();
    optimal_scales(
        &channels.sum_over_sharing_columns(costs),
        &channels.sum_over_sharing_columns(&energies),
    )
}

/// Multiplies each column of `weights` by its entry of `scales`.
pub(super) fn scale_columns(weights: &mut Rows, scales: &[f32]) {
    for row in weights.rows_mut() {
        for (weight, scale) in row.iter_mut().zip(scales) {
            *weight *= scale;
        }
    }
}
