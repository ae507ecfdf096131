//! Gives the columns whose errors cost most more of their blocks' levels.

use ggmill_kernels::Isa;

use super::fit::Matrix;
use crate::ops::Pool;

/// For each column, the sum of its squared weights. Each row has scales of its own, so only its shape counts.
pub(crate) fn powers<'a>(rows: impl Iterator<Item = &'a [f32]>, columns: usize) -> Vec<f32> {
    let mut squares = vec![0.0; columns];
    for row in rows {
        let gain = 1.0 / Isa::best().dot(row, row).max(1e-30);
        squares.iter_mut().zip(row).for_each(|(sum, w)| *sum += w * w * gain);
    }
    squares
}

/// What each column is multiplied by. The fourth root of the ratio of cost to power gives the least total cost.
pub(crate) fn balance(costs: &[f32], powers: &[f32]) -> Vec<f32> {
    let log = |(cost, power): (&f32, &f32)| 0.25 * cost.ln() - 0.25 * power.max(1e-12).ln();
    let logs = Vec::from_iter(costs.iter().zip(powers).map(log));
    let centre = logs.iter().sum::<f32>() / logs.len() as f32;
    if !centre.is_finite() {
        return vec![1.0; logs.len()];
    }
    // Within these limits, the scales of a rescaled producer stay well inside F16's range.
    Vec::from_iter(logs.iter().map(|log| (log - centre).exp().clamp(1.0 / 8.0, 8.0)))
}

/// The [`balance`] of `matrices`. `channel` maps each column to the one whose scale it must share.
pub(super) fn scales(pool: &Pool, matrices: &[Matrix], costs: &[f32], channel: &dyn Fn(usize) -> usize) -> Vec<f32> {
    let columns = costs.len();
    let tiles = matrices
        .iter()
        .flat_map(|matrix| matrix.tiles(256).map(move |rows| (matrix, rows)));
    let parts = pool.map(tiles, |(matrix, rows)| powers(matrix.original(rows).rows(), columns));
    let powers = Vec::from_iter((0..columns).map(|column| parts.iter().map(|part| part[column]).sum()));

    let shared = |numbers: &[f32]| {
        let mut sums = vec![0.0f32; columns];
        (0..columns).for_each(|column| sums[channel(column)] += numbers[column]);
        Vec::from_iter((0..columns).map(|column| sums[channel(column)]))
    };
    balance(&shared(costs), &shared(&powers))
}
