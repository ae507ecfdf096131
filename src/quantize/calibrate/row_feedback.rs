//! Error feedback between the rows of a matrix, as in YAQA (Tseng et al., arXiv 2505.22988).
//!
//! `feedback.rs` turns the cost of one row into `Σₖ cₖ·yₖ²`, where `yₖ = tₖ − qₖ` is the row's *miss* in column k. With
//! the Hessian G of the outputs (`output_hessian.rs`), the cost of the whole matrix is
//!
//! ```text
//! Σₖ cₖ·Yₖᵀ·G·Yₖ        where Yₖ has the misses of all rows in column k
//! ```
//!
//! So each column is a problem of GPTQ's kind again, down the rows: later rows can miss on purpose, in the way that
//! cancels the earlier rows' misses.
//!
//! Rows are rounded in *stages*, so that there is work for many threads. The rows of one stage cannot make up for each
//! other. That loses little while many rows are still to come, so each stage takes a fixed fraction of those.

use std::ops::Range;

use super::feedback::{FactoredHessian, Grouping};
use super::hessian::Hessian;
use crate::ops::{Pool, Rows};

/// A stage has about one in this many of the rows that remain.
const STAGE_DIVISOR: usize = 8;
/// The number of rows in a stage is a multiple of this, except in the last.
const MIN_STAGE_LEN: usize = 8;

/// The order and the stages in which some rows are rounded. A row's *position* is its place in that order.
pub(super) struct RowFeedback {
    /// The row at each position. Those whose errors cost most come first.
    pub order: Vec<usize>,
    pub stages: Vec<Stage>,
    /// The fraction of the cost of independent errors that remains with feedback.
    pub remaining_cost: f32,
}

/// Rows that are rounded at the same time.
pub(super) struct Stage {
    pub positions: Range<usize>,
    /// How far each of the stage's targets moves for each unit of an earlier row's miss in the same column, as
    /// [stage's rows, earlier rows]. The first stage has `None`.
    pub coefficients: Option<Rows>,
}

/// Divides the positions of `rows` rows into stages.
fn stage_positions(rows: usize) -> Vec<Range<usize>> {
    let mut stages = Vec::new();
    let mut start = 0;
    while start < rows {
        let len = ((rows - start) / STAGE_DIVISOR / MIN_STAGE_LEN).max(1) * MIN_STAGE_LEN;
        stages.push(start..rows.min(start + len));
        start += len;
    }
    stages
}

impl RowFeedback {
    /// Factors `hessian`, with its diagonal replaced by `damped_diagonal`. Returns `None` if that matrix is not positive
    /// definite.
    pub fn new(pool: &Pool, hessian: &Hessian, damped_diagonal: &[f32]) -> Option<Self> {
        let factored = FactoredHessian::new(pool, hessian, damped_diagonal, Grouping::sorted(1))?;
        let stages = pool.map(stage_positions(hessian.size), |positions| {
            Stage::new(&factored, positions)
        });
        Some(Self {
            remaining_cost: factored.costs.iter().sum::<f32>() / damped_diagonal.iter().sum::<f32>(),
            order: factored.order,
            stages,
        })
    }

    /// No feedback: all `rows` are rounded in one stage.
    pub fn none(rows: usize) -> Self {
        Self {
            order: (0..rows).collect(),
            stages: vec![Stage {
                positions: 0..rows,
                coefficients: None,
            }],
            remaining_cost: 1.0,
        }
    }
}

impl Stage {
    fn new(factored: &FactoredHessian, positions: Range<usize>) -> Self {
        let earlier = positions.start;
        if earlier == 0 {
            return Self {
                positions,
                coefficients: None,
            };
        }
        let mut coefficients = Rows::scratch(positions.len(), earlier);
        for (index, to) in positions.clone().enumerate() {
            let (rows_above, rest) = coefficients.split_at_mut(index * earlier);
            let row = &mut rest[..earlier];
            for (from, coefficient) in row.iter_mut().enumerate() {
                *coefficient = factored.coefficient(from, to);
            }
            // A row of the same stage is expected to follow its shift, and so to miss by the negative of it.
            for (above, from) in rows_above.chunks_exact(earlier).zip(positions.clone()) {
                let factor = factored.coefficient(from, to);
                for (coefficient, above) in row.iter_mut().zip(above) {
                    *coefficient -= factor * above;
                }
            }
        }
        Self {
            positions,
            coefficients: Some(coefficients),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::reference::{DampedHessian, assert_close, best_remaining_weights, dot, to_f64};
    use super::*;

    #[test]
    fn each_stage_is_shifted_as_a_direct_solve_for_all_remaining_rows_would_shift_it() {
        const ROWS: usize = 203;
        let mut random = fastrand::Rng::with_seed(0);
        let damped = DampedHessian::random(&mut random, ROWS);
        let feedback = RowFeedback::new(&Pool::new(1), &damped.hessian, &damped.diagonal).unwrap();
        let hessian = damped.permuted(&feedback.order);
        let misses: Vec<f64> = (0..ROWS).map(|_| random.f64() - 0.5).collect();
        for Stage {
            positions,
            coefficients,
        } in &feedback.stages[1..]
        {
            // With targets of zero, the earlier rows were rounded to the negatives of their misses.
            let rounded: Vec<f64> = misses[..positions.start].iter().map(|miss| -miss).collect();
            let expected = best_remaining_weights(&hessian, &[0.0; ROWS], &rounded);
            let rows = to_f64(coefficients.as_ref().unwrap());
            let shifts: Vec<f64> = rows.iter().map(|row| dot(row, &misses)).collect();
            assert_close(&shifts, &expected[..positions.len()], 1e-3, &format!("{positions:?}"));
        }
    }

    /// The stages are the critical path: each ends when its busiest thread has rounded its rows.
    #[test]
    fn the_stages_keep_sixteen_threads_busy() {
        const THREADS: usize = 16;
        for (rows, least_share) in [(1024, 0.8), (2048, 0.85), (4096, 0.9)] {
            let stages = stage_positions(rows);
            assert!(stages.iter().flat_map(Range::clone).eq(0..rows));
            let critical_path: usize = stages.iter().map(|stage| stage.len().div_ceil(THREADS)).sum();
            let busy_share = rows as f32 / (THREADS * critical_path) as f32;
            assert!(busy_share >= least_share, "{rows} rows: {busy_share}");
        }
    }
}
