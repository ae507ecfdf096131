//! Checks the beam search, on Q4_0, against exhaustive search and direct solves in f64.

use ggmill_kernels::Grid;

use super::super::block_rounder::round_block;
use super::super::feedback::{FactoredHessian, Grouping};
use super::super::reference::{
    DampedHessian, Matrix, best_remaining_weights, dot, noise, permuted, quadratic_cost, solve, trailing_block,
};
use super::super::row_feedback::RowFeedback;
use super::*;
use crate::gguf::TensorType;
use crate::ops::Pool;

const TYPE: TensorType = TensorType::Q4_0;
const GROUP_LEN: usize = 32;

fn q4_0_grid() -> Grid {
    TYPE.encoder().unwrap().grid.unwrap()
}

/// The value of Q4_0 with this scale that is nearest to `target`.
fn nearest_value(target: f64, scale: f64) -> f64 {
    scale * (target / scale).round().clamp(-8.0, 7.0)
}

/// Random weights, [rows, columns], with a random Hessian.
struct Problem {
    weights: Rows,
    feedback: ErrorFeedback,
    /// The damped Hessian, in the order of rounding.
    hessian: Matrix,
}

impl Problem {
    fn random(rows: usize, columns: usize) -> Self {
        let pool = Pool::new(1);
        let mut random = fastrand::Rng::with_seed(0);
        let damped = DampedHessian::random(&mut random, columns);
        let factored = FactoredHessian::new(&pool, &damped.hessian, &damped.diagonal, Grouping::of(TYPE)).unwrap();
        let feedback = factored.into_feedback(&pool, None);
        Self {
            weights: noise(&mut random, rows, columns),
            hessian: damped.permuted(&feedback.order),
            feedback,
        }
    }

    /// Runs the code under test. Returns the blocks, and the values that they decode to.
    fn quantize(&self, beams: usize) -> (Vec<u8>, Rows) {
        let search = BeamSearch {
            grids: &Grids::of(TYPE).unwrap(),
            feedback: &self.feedback,
            beams,
        };
        let bytes = search.pack(&round_block(
            &Pool::new(1),
            &search,
            &RowFeedback::none(self.weights.count()),
            self.weights.clone(),
        ));
        let mut rounded = self.weights.clone();
        TYPE.decode(&bytes, &mut rounded);
        (bytes, rounded)
    }

    /// Row `row` of `matrix`, in the order of rounding.
    fn ordered(&self, matrix: &Rows, row: usize) -> Vec<f64> {
        permuted(matrix.row(row), &self.feedback.order)
    }
}

/// One way to round the start of a row.
#[derive(Clone, Default)]
struct PartialRow {
    rounded: Vec<f64>,
    /// `weight − rounded` at each position.
    errors: Vec<f64>,
    /// The least quadratic cost that the whole row could still have, if the other weights could take any values.
    loss: f64,
}

/// A search over the same choices as the beam search, whose targets and costs come from the inverse of the Hessian.
struct ReferenceSearch {
    /// For each position, how far its target moves for each unit of error at each earlier position.
    coefficients: Matrix,
    /// For each position, the cost of missing its target.
    costs: Vec<f64>,
}

impl ReferenceSearch {
    fn new(hessian: &Matrix) -> Self {
        let mut coefficients = Vec::new();
        let mut costs = Vec::new();
        for position in 0..hessian.len() {
            // As in Optimal Brain Surgeon, both come from the first row of the inverse of the remaining Hessian.
            let mut unit = vec![0.0; hessian.len() - position];
            unit[0] = 1.0;
            let inverse_row = solve(trailing_block(hessian, position), unit);
            let earlier_rows = hessian[..position].iter();
            coefficients.push(earlier_rows.map(|row| dot(&inverse_row, &row[position..])).collect());
            costs.push(1.0 / inverse_row[0]);
        }
        Self { coefficients, costs }
    }

    /// The target at `position`, as far as the errors of `row` have moved it.
    fn target(&self, weights: &[f64], row: &PartialRow, position: usize) -> f64 {
        weights[position] + dot(&self.coefficients[position], &row.errors)
    }

    /// The scales that Q4_0 tries for the next group of `row`. They define the search space, so they come from the
    /// kernel.
    fn scales(&self, weights: &[f64], row: &PartialRow) -> [f32; TRIALS] {
        let targets: [f32; GROUP_LEN] = from_fn(|k| self.target(weights, row, row.rounded.len() + k) as f32);
        let rounding = Rounding {
            weights: &targets,
            targets: &targets,
            feedback: &[0.0; GROUP_LEN * GROUP_LEN],
            costs: &[1.0; GROUP_LEN],
        };
        let mut trials = Trials::default();
        q4_0_grid().try_all(Isa::best(), &Codes::default(), &rounding, &mut trials);
        trials.scales
    }

    /// Rounds the next group of `row` with every scale, and keeps the results whose loss is a local minimum.
    fn continuations(&self, weights: &[f64], row: &PartialRow) -> Vec<PartialRow> {
        let mut trials = Vec::new();
        for scale in self.scales(weights, row) {
            let mut next = row.clone();
            for position in row.rounded.len()..row.rounded.len() + GROUP_LEN {
                let target = self.target(weights, &next, position);
                let value = nearest_value(target, scale.into());
                next.rounded.push(value);
                next.errors.push(weights[position] - value);
                next.loss += self.costs[position] * (target - value).powi(2);
            }
            trials.push(next);
        }
        let mut local_minima = Vec::new();
        for (index, trial) in trials.iter().enumerate() {
            let neighbours = &trials[index.saturating_sub(1)..TRIALS.min(index + 2)];
            if neighbours.iter().all(|other| trial.loss <= other.loss) {
                local_minima.push(trial.clone());
            }
        }
        local_minima
    }

    /// The least cost of a whole row that can be reached if at most `kept` partial rows survive each group.
    fn least_cost(&self, weights: &[f64], kept: usize) -> f64 {
        let mut rows = vec![PartialRow::default()];
        for _ in 0..weights.len() / GROUP_LEN {
            rows = rows.iter().flat_map(|row| self.continuations(weights, row)).collect();
            rows.sort_by(|a, b| a.loss.total_cmp(&b.loss));
            rows.truncate(kept);
        }
        rows[0].loss
    }
}

#[test]
fn enough_beams_find_the_optimum_of_an_exhaustive_search_and_fewer_prune_by_loss() {
    const ROWS: usize = 8;
    // At most every other trial is a local minimum, so this many beams hold every way to round the first two groups.
    const ENOUGH_BEAMS: usize = (TRIALS / 2) * (TRIALS / 2);
    let problem = Problem::random(ROWS, 3 * GROUP_LEN);
    let reference = ReferenceSearch::new(&problem.hessian);

    let mut totals = Vec::new();
    for (beams, kept) in [(1, 1), (3, 3), (ENOUGH_BEAMS, usize::MAX)] {
        let (_, rounded) = problem.quantize(beams);
        let mut total = 0.0;
        for row in 0..ROWS {
            let weights = problem.ordered(&problem.weights, row);
            let found = quadratic_cost(&problem.hessian, &weights, &problem.ordered(&rounded, row));
            let expected = reference.least_cost(&weights, kept);
            assert!(
                (found / expected - 1.0).abs() < 1e-4,
                "{beams} beams, row {row}: {found}, not {expected}"
            );
            total += found;
        }
        totals.push(total);
    }
    // If greedy rounding were already optimal, this test would say nothing about beams.
    assert!(totals[2] < 0.999 * totals[0], "{totals:?}");
}

#[test]
fn each_weight_is_rounded_to_the_value_nearest_its_optimum_on_both_sides_of_the_end_of_a_span() {
    const COLUMNS: usize = SPAN_LEN + 2 * GROUP_LEN;
    let problem = Problem::random(2, COLUMNS);
    let (bytes, rounded) = problem.quantize(4);
    for row in 0..2 {
        let weights = problem.ordered(&problem.weights, row);
        let values = problem.ordered(&rounded, row);
        for position in SPAN_LEN - GROUP_LEN..COLUMNS {
            let block_index = (row * COLUMNS + problem.feedback.order[position]) / GROUP_LEN;
            let block = &bytes[block_index * TYPE.block_bytes()..][..TYPE.block_bytes()];
            let scale = TYPE.codec().unpack(block).d.to_f64();

            let optimum = best_remaining_weights(&problem.hessian, &weights, &values[..position])[0];
            let least_distance = (nearest_value(optimum, scale) - optimum).abs();
            // The slack allows for an optimum that is nearly halfway between two values.
            assert!(
                (values[position] - optimum).abs() <= least_distance + 0.01 * scale.abs(),
                "row {row}, position {position}"
            );
        }
    }
}
