//! Seeded test data, and textbook linear algebra in f64, from which the tests of calibration compute their expected
//! values. The algebra shares no code with what it checks.
//!
//! A channel is one element of a token's activation vector, and so one column of the matrix that reads it.

use super::hessian::{self, Hessian};
use crate::ops::{Pool, Rows};

/// A dense matrix, as a list of its rows.
pub(super) type Matrix = Vec<Vec<f64>>;

/// A [count, width] matrix of values that are uniform between −0.5 and 0.5.
pub(super) fn noise(random: &mut fastrand::Rng, count: usize, width: usize) -> Rows {
    Rows::from_values((0..count * width).map(|_| random.f32() - 0.5).collect(), width)
}

/// Activations, [tokens, columns], whose channels differ in size and are correlated, as a real model's are. Each
/// channel is its own noise plus a mixture of a few signals that all channels share.
pub(super) fn correlated_inputs(random: &mut fastrand::Rng, tokens: usize, columns: usize) -> Rows {
    const SIGNALS: usize = 12;
    let signals = to_f64(&noise(random, tokens, SIGNALS));
    let mixtures = to_f64(&noise(random, columns, SIGNALS));
    let sizes: Vec<f32> = (0..columns).map(|_| 0.5 + 2.0 * random.f32()).collect();
    let mut inputs = noise(random, tokens, columns);
    for (token, row) in inputs.rows_mut().enumerate() {
        for (column, x) in row.iter_mut().enumerate() {
            *x = sizes[column] * (0.5 * *x + dot(&signals[token], &mixtures[column]) as f32);
        }
    }
    inputs
}

pub(super) fn to_f64(rows: &Rows) -> Matrix {
    rows.rows().map(|row| row.iter().map(|&x| x.into()).collect()).collect()
}

pub(super) fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Returns `Σₜ weightₜ²·leftₜ·rightₜᵀ`, where `left` and `right` have a row for each token t.
pub(super) fn sum_of_outer_products(left: &Matrix, right: &Matrix, token_weights: &[f32]) -> Matrix {
    let mut sum = vec![vec![0.0; right[0].len()]; left[0].len()];
    for (token, &weight) in token_weights.iter().enumerate() {
        for (row, l) in sum.iter_mut().zip(&left[token]) {
            for (entry, r) in row.iter_mut().zip(&right[token]) {
                *entry += f64::from(weight).powi(2) * l * r;
            }
        }
    }
    sum
}

/// Solves `a·x = b` by Gaussian elimination. `a` must be positive definite, so that no pivoting is needed.
pub(super) fn solve(mut a: Matrix, mut b: Vec<f64>) -> Vec<f64> {
    let size = b.len();
    for pivot in 0..size {
        let pivot_row = a[pivot].clone();
        for row in pivot + 1..size {
            let factor = a[row][pivot] / pivot_row[pivot];
            for (entry, above) in a[row][pivot..].iter_mut().zip(&pivot_row[pivot..]) {
                *entry -= factor * above;
            }
            b[row] -= factor * b[pivot];
        }
    }
    let mut x = vec![0.0; size];
    for row in (0..size).rev() {
        x[row] = (b[row] - dot(&a[row][row + 1..], &x[row + 1..])) / a[row][row];
    }
    x
}

/// The cost `Δ·H·Δᵀ` of replacing `weights` by `rounded`, where Δ is their difference.
pub(super) fn quadratic_cost(hessian: &Matrix, weights: &[f64], rounded: &[f64]) -> f64 {
    let errors: Vec<f64> = weights.iter().zip(rounded).map(|(w, q)| w - q).collect();
    hessian.iter().zip(&errors).map(|(row, e)| e * dot(row, &errors)).sum()
}

/// The part of `hessian` for the columns from `first` on.
pub(super) fn trailing_block(hessian: &Matrix, first: usize) -> Matrix {
    hessian[first..].iter().map(|row| row[first..].to_vec()).collect()
}

/// Given that the first weights of a row are fixed at `rounded`, returns the values of all the remaining weights that
/// minimise [`quadratic_cost`]. They are found by setting its gradient to zero.
pub(super) fn best_remaining_weights(hessian: &Matrix, weights: &[f64], rounded: &[f64]) -> Vec<f64> {
    let fixed = rounded.len();
    let errors: Vec<f64> = weights.iter().zip(rounded).map(|(w, q)| w - q).collect();
    let gradient = hessian[fixed..].iter().map(|row| dot(&row[..fixed], &errors)).collect();
    let changes = solve(trailing_block(hessian, fixed), gradient);
    weights[fixed..]
        .iter()
        .zip(changes)
        .map(|(w, change)| w + change)
        .collect()
}

/// The values of `row` in the given order of columns.
pub(super) fn permuted(row: &[f32], order: &[usize]) -> Vec<f64> {
    order.iter().map(|&column| row[column].into()).collect()
}

/// The damped Hessian of [`correlated_inputs`], in the form that error feedback is built from.
pub(super) struct DampedHessian {
    pub hessian: Hessian,
    /// The damped diagonal, which replaces that of `hessian`.
    pub diagonal: Vec<f32>,
}

impl DampedHessian {
    pub fn random(random: &mut fastrand::Rng, columns: usize) -> Self {
        const TOKENS: usize = 256;
        let inputs = correlated_inputs(random, TOKENS, columns);
        let (hessian, _) = hessian::accumulate(&Pool::new(1), &inputs, &[1.0; TOKENS], None);
        let diagonal = hessian.diagonal().iter().map(|x| 1.1 * x).collect();
        Self { hessian, diagonal }
    }

    /// The dense matrix, with its rows and columns in the given order.
    pub fn permuted(&self, order: &[usize]) -> Matrix {
        let mut dense = Vec::new();
        for &a in order {
            let mut row: Vec<f32> = (0..order.len()).map(|b| self.hessian.get(a, b)).collect();
            row[a] = self.diagonal[a];
            dense.push(permuted(&row, order));
        }
        dense
    }
}

/// Asserts that the Euclidean distance of `found` from `expected` is at most `tolerance` times the length of
/// `expected`.
#[track_caller]
pub(super) fn assert_close(found: &[f64], expected: &[f64], tolerance: f64, context: &str) {
    assert_eq!(found.len(), expected.len(), "{context}");
    let differences: Vec<f64> = found.iter().zip(expected).map(|(a, b)| a - b).collect();
    let relative_error = (dot(&differences, &differences) / dot(expected, expected)).sqrt();
    assert!(relative_error <= tolerance, "{context}: off by {relative_error:.1e}");
}
