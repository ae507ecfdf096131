//! Gives the columns whose errors cost most more of their blocks' levels.

use ggmill_kernels::Isa;

use super::fit::Matrix;
use crate::ops::Pool;

/// For each column, the sum of its squared weights. Each row has scales of its own, so only its shape counts.
fn powers(pool: &Pool, matrices: &[Matrix], columns: usize) -> Vec<f32> {
    let tiles = matrices
        .iter()
        .flat_map(|matrix| matrix.tiles(256).map(move |rows| (matrix, rows)));

    let parts = pool.map(tiles, |(matrix, rows)| {
        let mut squares = vec![0.0; columns];
        for row in matrix.original(rows).rows() {
            let gain = 1.0 / Isa::best().dot(row, row).max(1e-30);
            squares.iter_mut().zip(row).for_each(|(sum, w)| *sum += w * w * gain);
        }
        squares
    });
    (0..columns)
        .map(|column| parts.iter().map(|part| part[column]).sum())
        .collect()
}

/// What each column is multiplied by. The fourth root of the ratio of cost to mean square gives the least total cost.
/// `channel` maps each column to the one whose scale it must share.
pub(super) fn scales(pool: &Pool, matrices: &[Matrix], costs: &[f32], channel: &dyn Fn(usize) -> usize) -> Vec<f32> {
    let by_channel = |numbers: &[f32]| {
        let mut sums = vec![0.0f32; numbers.len()];
        numbers
            .iter()
            .enumerate()
            .for_each(|(column, x)| sums[channel(column)] += x);
        sums
    };
    let [cost, power] = [by_channel(costs), by_channel(&powers(pool, matrices, costs.len()))];
    let log = |channel: usize| 0.25 * cost[channel].ln() - 0.25 * power[channel].max(1e-12).ln();
    let logs = Vec::from_iter((0..costs.len()).map(channel).map(log));
    let centre = logs.iter().sum::<f32>() / logs.len() as f32;
    // Within these limits, the scales of a rescaled producer stay well inside F16's range.
    logs.iter()
        .map(|log| {
            if centre.is_finite() {
                (log - centre).exp().clamp(1.0 / 8.0, 8.0)
            } else {
                1.0
            }
        })
        .collect()
}
