//! What a matrix's rounding errors cost, given how its inputs vary together, in the form that rounding uses.
//!
//! With H the Hessian, which is the sum of the inputs' outer products, errors Δ in a row cost Δ·H·Δᵀ. Factoring H = R·Rᵀ, with R upper triangular,
//! turns that into one square for each column, which depends only on the errors of the columns before it. So columns
//! are rounded in order, each aiming to cancel what the earlier ones have left.

use super::cholesky::Factor;
use crate::ops::{Pool, Rows};
use ggmill_kernels::STRIP;

pub(super) struct ErrorFeedback {
    /// The columns in the order of rounding. A group's columns stay together, so that its grid can be chosen when its
    /// turn comes, for the values that it has then.
    pub order: Vec<usize>,
    /// In that order: what missing each target costs.
    pub costs: Vec<f32>,
    /// In that order: how far an error in column j moves the target of column k, at `[j][k]`. Padded to whole strips.
    pub shares: Rows,
}

/// The costliest go first, while there are still many columns to make up for them.
fn rounding_order(diagonal: &[f32], group_len: usize) -> Vec<usize> {
    let mut groups = Vec::from_iter(
        (0..diagonal.len())
            .step_by(group_len)
            .map(|first| Vec::from_iter(first..first + group_len)),
    );
    groups
        .iter_mut()
        .for_each(|group| group.sort_by(|&a, &b| diagonal[b].total_cmp(&diagonal[a])));
    let total = |group: &[usize]| group.iter().map(|&column| diagonal[column]).sum::<f32>();
    groups.sort_by(|a, b| total(b).total_cmp(&total(a)));
    groups.concat()
}

impl ErrorFeedback {
    /// `diagonal` replaces that of `hessian`. `None` if the result does not factor.
    pub fn full(pool: &Pool, hessian: &Rows, diagonal: &[f32], group_len: usize) -> Option<Self> {
        let order = rounding_order(diagonal, group_len);
        let size = diagonal.len();
        // R is the Cholesky factor of the columns in reverse.
        let last = size - 1;
        let factor = Factor::new(pool, size, |a, b| {
            let [row, column] = [a, b].map(|index| order[last - index]);
            if a == b {
                diagonal[row]
            } else {
                hessian.row(row)[column]
            }
        })?;
        let pivots = Vec::from_iter((0..size).map(|k| factor.get(last - k, last - k)));
        let mut shares = Rows::zeros(size, size.next_multiple_of(STRIP));
        // In bands, since the factor is read across its rows.
        for band in (0..size).step_by(16) {
            for (j, row) in shares.rows_mut().enumerate().take(band + 16) {
                for k in band.max(j + 1)..size.min(band + 16) {
                    row[k] = factor.get(last - k, last - j) / pivots[k];
                }
            }
        }
        Some(Self {
            order,
            costs: pivots.iter().map(|pivot| pivot * pivot).collect(),
            shares,
        })
    }

    /// Weighted rounding, with no error passed on.
    pub fn diagonal(diagonal: &[f32]) -> Self {
        let size = diagonal.len();
        Self {
            order: (0..size).collect(),
            costs: diagonal.into(),
            shares: Rows::zeros(size, size.next_multiple_of(STRIP)),
        }
    }

    /// The costs in the columns' own order.
    pub fn costs_by_column(&self) -> Vec<f32> {
        let mut costs = vec![0.0; self.costs.len()];
        self.order
            .iter()
            .zip(&self.costs)
            .for_each(|(&column, &cost)| costs[column] = cost);
        costs
    }

    /// For weights whose columns are multiplied by `scales`, while their inputs are divided by them.
    pub fn rescale(&mut self, scales: &[f32]) {
        let scales = Vec::from_iter(self.order.iter().map(|&column| scales[column]));
        for ((row, cost), own) in self.shares.rows_mut().zip(&mut self.costs).zip(&scales) {
            *cost /= own * own;
            row.iter_mut()
                .zip(&scales)
                .for_each(|(share, other)| *share *= other / own);
        }
    }
}
