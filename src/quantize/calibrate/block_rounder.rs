//! Rounds a block of rows with error feedback along both the columns (`feedback.rs`) and the rows (`row_feedback.rs`).
//!
//! The block is rounded one span of columns at a time, and each span one stage of rows at a time. The threads share the
//! rows of a stage, which `beam` rounds. When a span is done, one large GEMM passes its errors on to the later columns.
//! A row's result does not depend on which other rows its thread has, so the bytes do not depend on the number of
//! threads.

use std::ops::Range;

use ggmill_kernels::{Isa, STRIP, View, ViewMut};

use super::beam::{BeamSearch, RoundedRow};
use super::feedback::Span;
use super::row_feedback::{RowFeedback, Stage};
use crate::common::ranges::split_range;
use crate::ops::{Pool, Rows};

/// The most rows of a stage that a thread takes at a time.
const MAX_ROWS_PER_TASK: usize = STRIP;
/// The number of earlier rows whose misses go through one GEMM call. That many fit in the L1 cache.
const GEMM_DEPTH: usize = 96;
/// The floats by which the rows of misses are padded, so that a column of them does not fall into one set of the cache.
const CACHE_LINE_FLOATS: usize = 16;

/// Rounds `weights`, [rows, columns], and returns each row's result, in the rows' own order.
pub(super) fn round_block(
    pool: &Pool,
    search: &BeamSearch,
    row_feedback: &RowFeedback,
    weights: Rows,
) -> Vec<RoundedRow> {
    let columns = weights.width();
    let started = pool.map(row_feedback.order.chunks(STRIP), |rows| {
        search.begin(&weights.select(rows.iter().copied()))
    });
    // From here on, both the rows and the columns are in the order of rounding.
    let mut rounded: Vec<RoundedRow> = started.into_iter().flatten().collect();
    let mut ordered = Rows::scratch(weights.count(), columns);
    ordered.update(pool, |position, row| {
        let original = weights.row(row_feedback.order[position]);
        for (weight, &column) in row.iter_mut().zip(&search.feedback.order) {
            *weight = original[column];
        }
    });
    let mut targets = weights;
    targets.copy_from_slice(&ordered);

    for span in &search.feedback.spans {
        let rounder = SpanRounder {
            search,
            span,
            weights: ordered.view().part(0..ordered.count(), span.positions.clone()),
            targets: targets.view().part(0..ordered.count(), span.positions.clone()),
        };
        let errors = rounder.round_stages(pool, &row_feedback.stages, &mut rounded);
        let later_positions = span.positions.end..columns;
        pool.for_each(targets.view_mut().tiles(STRIP, columns), |(first_row, _, mut tile)| {
            let tile_errors = errors
                .view()
                .part(first_row..first_row + tile.rows(), 0..errors.width());
            span.beyond
                .multiply_add(tile_errors, tile.part(0..tile_errors.rows(), later_positions.clone()));
        });
    }

    let mut numbered: Vec<(&usize, RoundedRow)> = row_feedback.order.iter().zip(rounded).collect();
    numbered.sort_by_key(|(row, _)| **row);
    numbered.into_iter().map(|(_, row)| row).collect()
}

/// One span of all the rows of a block. The views are [rows, span length].
struct SpanRounder<'a> {
    search: &'a BeamSearch<'a>,
    span: &'a Span,
    weights: View<'a>,
    /// The weights, shifted by the errors of the earlier spans.
    targets: View<'a>,
}

impl SpanRounder<'_> {
    /// Rounds the span in every row, and returns the errors, `weight − rounded value`.
    fn round_stages(&self, pool: &Pool, stages: &[Stage], rounded: &mut [RoundedRow]) -> Rows {
        let span_len = self.span.positions.len();
        let stride = self.span.within.width() + CACHE_LINE_FLOATS;
        let mut errors = Rows::scratch(rounded.len(), span_len);
        let mut misses = Rows::zeros(rounded.len(), stride);
        for stage in stages {
            let Range { start, end } = stage.positions;
            let is_last = end == rounded.len();
            let task_count = (end - start)
                .div_ceil(MAX_ROWS_PER_TASK)
                .next_multiple_of(pool.threads());
            let task_len = (end - start).div_ceil(task_count);
            let (earlier_misses, later_misses) = misses.split_at_mut(start * stride);
            let earlier_misses = View::new(earlier_misses, stride);
            let tasks = split_range(start..end, task_len)
                .zip(rounded[start..end].chunks_mut(task_len))
                .zip(errors[start * span_len..end * span_len].chunks_mut(task_len * span_len))
                .zip(later_misses.chunks_mut(task_len * stride));
            pool.for_each(tasks, |(((rows, rounded), errors), misses)| {
                let targets = self.shifted_targets(stage, rows.clone(), earlier_misses);
                let weights = self.weights.part(rows.clone(), 0..span_len);
                self.search.round_span(self.span, weights, &targets, rounded, errors);
                if !is_last {
                    let misses = ViewMut::new(&mut misses[..rows.len() * stride], stride);
                    self.find_misses(rows, View::new(errors, span_len), misses);
                }
            });
        }
        errors
    }

    /// Returns the targets of some `rows` of `stage`, moved so as to cancel the misses of the earlier stages. They are
    /// padded like the span's coefficients.
    fn shifted_targets(&self, stage: &Stage, rows: Range<usize>, earlier_misses: View) -> Rows {
        let padded_len = self.span.within.width();
        let mut targets = Rows::zeros(rows.len(), padded_len);
        for (shifted, row) in targets.rows_mut().zip(rows.clone()) {
            shifted[..self.targets.columns()].copy_from_slice(self.targets.row(row));
        }
        if let Some(coefficients) = &stage.coefficients {
            let rows_in_stage = rows.start - stage.positions.start..rows.end - stage.positions.start;
            for earlier in split_range(0..earlier_misses.rows(), GEMM_DEPTH) {
                Isa::best().multiply_add(
                    coefficients.view().part(rows_in_stage.clone(), earlier.clone()),
                    earlier_misses.part(earlier, 0..padded_len),
                    targets.view_mut(),
                );
            }
        }
        targets
    }

    /// Writes how far the rounded values of `rows` are from the targets that feedback along the columns alone gives them.
    fn find_misses(&self, rows: Range<usize>, errors: View, mut misses: ViewMut) {
        for (index, row) in rows.clone().enumerate() {
            let before_span = self.targets.row(row).iter().zip(self.weights.row(row));
            for ((miss, (target, weight)), error) in
                misses.row(index).iter_mut().zip(before_span).zip(errors.row(index))
            {
                *miss = target - weight + error;
            }
        }
        // The coefficients are triangular, so each strip of errors reaches only the columns from its own start on.
        for from in split_range(0..errors.columns(), STRIP) {
            let to = from.start..self.span.within.width();
            Isa::best().multiply_add(
                errors.part(0..rows.len(), from.clone()),
                self.span.within.view().part(from, to.clone()),
                misses.part(0..rows.len(), to),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::feedback::{FactoredHessian, Grouping, SPAN_LEN};
    use super::super::grids::Grids;
    use super::super::reference::{DampedHessian, Matrix, dot, noise, to_f64};
    use super::*;
    use crate::gguf::TensorType as T;

    const ROWS: usize = 72;
    const COLUMNS: usize = SPAN_LEN + 256;

    /// Random weights, with random Hessians of the inputs and of the outputs.
    struct Problem {
        weights: Rows,
        inputs: DampedHessian,
        outputs: DampedHessian,
    }

    impl Problem {
        fn random() -> Self {
            let mut random = fastrand::Rng::with_seed(0);
            let mut weights = noise(&mut random, ROWS, COLUMNS);
            // A sum of uniform numbers is bell-shaped, as the codebooks expect.
            for _ in 0..3 {
                weights.add(&Pool::new(1), &noise(&mut random, ROWS, COLUMNS));
            }
            Self {
                weights,
                inputs: DampedHessian::random(&mut random, COLUMNS),
                outputs: DampedHessian::random(&mut random, ROWS),
            }
        }

        /// Runs the code under test. Returns the blocks, and the sum of the rows' losses.
        fn round(&self, pool: &Pool, ty: T, row_feedback: &RowFeedback) -> (Vec<u8>, f64) {
            let grids = Grids::of(ty).unwrap();
            let factored = FactoredHessian::new(pool, &self.inputs.hessian, &self.inputs.diagonal, Grouping::of(ty));
            let feedback = factored.unwrap().into_feedback(pool, None);
            let search = BeamSearch {
                grids: &grids,
                feedback: &feedback,
                beams: 2,
            };
            let rows = round_block(pool, &search, row_feedback, self.weights.clone());
            let loss: f64 = rows.iter().map(|row| f64::from(row.loss * feedback.cost_unit)).sum();
            (search.pack(&rows), loss)
        }

        /// Returns `E·H·Eᵀ`, where E is the error of `bytes`.
        fn error_products(&self, ty: T, bytes: &[u8]) -> Matrix {
            let mut errors = self.weights.clone();
            ty.decode(bytes, &mut errors);
            for (error, weight) in errors.iter_mut().zip(self.weights.iter()) {
                *error -= weight;
            }
            let (errors, hessian) = (to_f64(&errors), self.inputs.permuted(&Vec::from_iter(0..COLUMNS)));
            let mut products = Vec::new();
            for error in &errors {
                let times_hessian: Vec<f64> = hessian.iter().map(|row| dot(row, error)).collect();
                products.push(errors.iter().map(|other| dot(other, &times_hessian)).collect());
            }
            products
        }
    }

    fn trace(matrix: &Matrix) -> f64 {
        matrix.iter().enumerate().map(|(index, row)| row[index]).sum()
    }

    #[test]
    fn the_reported_loss_is_the_quadratic_cost_of_the_bytes_and_far_below_that_of_weighted_rounding() {
        let problem = Problem::random();
        for ty in [T::Q4_0, T::Q3_K, T::IQ2_XXS, T::IQ2_XS, T::IQ2_S, T::IQ3_XXS, T::IQ3_S] {
            let (bytes, loss) = problem.round(&Pool::new(1), ty, &RowFeedback::none(ROWS));
            let cost = trace(&problem.error_products(ty, &bytes));
            assert!((loss / cost - 1.0).abs() < 0.01, "{ty}: {loss}, not {cost}");

            let mut weighted = bytes;
            ty.encode(&problem.weights, Some(&problem.inputs.diagonal), &mut weighted);
            let ratio = cost / trace(&problem.error_products(ty, &weighted));
            // A dozen shared signals make up 80% of each input, and feedback cancels nearly all the error along them.
            assert!(ratio < 0.45, "{ty}: {ratio}");
        }
    }

    #[test]
    fn feedback_between_rows_lowers_the_cost_about_as_predicted_with_the_same_bytes_on_any_number_of_threads() {
        let problem = Problem::random();
        let pool = Pool::new(2);
        let row_feedback = RowFeedback::new(&pool, &problem.outputs.hessian, &problem.outputs.diagonal).unwrap();
        let output_hessian = problem.outputs.permuted(&Vec::from_iter(0..ROWS));
        for ty in [T::Q5_0, T::Q4_K, T::IQ3_S] {
            let cost = |bytes: &[u8]| dot(&problem.error_products(ty, bytes).concat(), &output_hessian.concat());
            let (with_feedback, _) = problem.round(&pool, ty, &row_feedback);
            let (without, _) = problem.round(&pool, ty, &RowFeedback::none(ROWS));
            let ratio = cost(&with_feedback) / cost(&without);
            // The prediction is for stages of one row, and for errors that do not grow with the shifted targets.
            let predicted = f64::from(row_feedback.remaining_cost);
            assert!(
                predicted < 0.5 && ratio < 1.35 * predicted,
                "{ty}: {ratio}, for {predicted}"
            );
            assert!(
                problem.round(&Pool::new(1), ty, &row_feedback).0 == with_feedback,
                "{ty}"
            );
        }
    }
}
