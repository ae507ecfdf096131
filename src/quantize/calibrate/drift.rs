//! Drift correction: changes a matrix's weights, before they are rounded, so that they undo some of the error that the
//! quantized matrices before it have made.
//!
//! Plain GPTQ feeds the same input to the original and the quantized matrix. Here the target is the original *model's*
//! output, which GPTAQ (arXiv 2504.02692) calls asymmetric calibration. GPTAQ and Qronos (arXiv 2505.11695) work that
//! target into the rounding loop. Like QEP (Arai and Ichikawa, arXiv 2504.09629), this file solves for it once,
//! beforehand.
//!
//! Let W be the weights, [rows, columns], and x̂ the input in the quantized model. Let H be the Hessian of x̂, and D
//! its diagonal damping. Sums are over the calibration tokens, with their weights. Both cases are ridge regressions for
//! the change ΔW, with the penalty tr(ΔW·D·ΔWᵀ).
//!
//! **A matrix that reads the residual stream** has the input x in the original model. This case is QEP's:
//!
//! ```text
//! minimise Σ |W·x − (W + ΔW)·x̂|²           ΔW = W·C·(H + D)⁻¹          C = Σ (x − x̂)·x̂ᵀ
//! ```
//!
//! **A matrix that adds to the residual stream** departs from QEP. Its target is the original's residual stream r after
//! the addition, so it also corrects the error that the skip connection carries. With r̂ for the quantized model's
//! residual stream before the addition, and b for the matrix's bias:
//!
//! ```text
//! minimise Σ |r − (r̂ + b + (W + ΔW)·x̂)|²   ΔW = (C − W·H)·(H + D)⁻¹    C = Σ (r − r̂ − b)·x̂ᵀ
//! ```
//!
//! QEP guards against overfitting by applying only a fraction of ΔW. Here, heavy damping does most of that, and only
//! the second case also takes a fraction.

use ggmill_kernels::Isa;

use super::cholesky::CholeskyFactor;
use super::hessian::{ActivationError, Hessian};
use super::matrix::PlannedMatrix;
use crate::ops::{Packed, Pool, Rows};

/// The strength of the damping D; see [`Hessian::damping`]. It is high because drift is estimated from the same few
/// tokens as everything else, and a full correction would fit their noise.
const RIDGE_DAMPING: f32 = 1.25;
/// The fraction of ΔW that is applied to a matrix that adds to the residual stream.
const RESIDUAL_FRACTION: f32 = 0.8;

/// How far the quantized model has drifted from the original, at the matrices that are being calibrated.
#[derive(Clone, Copy)]
pub(super) enum Drift<'a> {
    /// The matrices read the residual stream, and the error is `x − x̂`.
    Input(ActivationError<'a>),
    /// A single matrix adds to the residual stream, and the error is `r − r̂ − b`: what that matrix would have to
    /// output.
    Residual(ActivationError<'a>),
}

/// The change ΔW that is added to the original weights.
pub(super) enum WeightCorrection {
    /// Holds `M = C·(H + D)⁻¹`, [columns, columns], and ΔW is W·M. The same M serves all matrices that share the input.
    Multiplicative(Packed),
    /// Holds ΔW itself, [rows, columns].
    Additive(Rows),
}

impl<'a> Drift<'a> {
    /// The error whose cross products with the input are C.
    pub fn error(self) -> ActivationError<'a> {
        match self {
            Self::Input(error) | Self::Residual(error) => error,
        }
    }

    /// Solves the ridge regression, given H and C. `matrix` supplies W, which only [`Drift::Residual`] needs. Returns
    /// `None` if there is no finite solution.
    pub fn correction(
        self,
        pool: &Pool,
        hessian: &Hessian,
        cross_products: Rows,
        matrix: &PlannedMatrix,
    ) -> Option<WeightCorrection> {
        let damping = hessian.damping(RIDGE_DAMPING);
        let factor = CholeskyFactor::new(pool, hessian.size, |a, b| {
            hessian.get(a, b) + if a == b { damping[a] } else { 0.0 }
        })?;

        // C is turned into the solution in place.
        let mut solution = cross_products;
        match self {
            Self::Input(_) => factor.solve_rows(pool, &mut solution),
            Self::Residual(_) => {
                // The product W·H is avoided by the identity (C − W·H)·(H + D)⁻¹ = (C + W·D)·(H + D)⁻¹ − W.
                solution.update(pool, |index, row| {
                    let weights = original_row(matrix, index);
                    for ((entry, weight), damping) in row.iter_mut().zip(weights.iter()).zip(&damping) {
                        *entry += weight * damping;
                    }
                });
                factor.solve_rows(pool, &mut solution);
                solution.update(pool, |index, row| {
                    let weights = original_row(matrix, index);
                    for (entry, weight) in row.iter_mut().zip(weights.iter()) {
                        *entry = RESIDUAL_FRACTION * (*entry - weight);
                    }
                });
            }
        }
        if !Isa::best().largest_magnitude(&solution).is_finite() {
            return None;
        }
        Some(match self {
            Self::Input(_) => WeightCorrection::Multiplicative(Packed::of_columns(solution.view())),
            Self::Residual(_) => WeightCorrection::Additive(solution),
        })
    }
}

/// Decodes row `index` of W. Rows are decoded one at a time, so that no copy of the whole matrix is held.
fn original_row(matrix: &PlannedMatrix, index: usize) -> Rows {
    let row = matrix.rows.start + index;
    matrix.original_weights(row..row + 1)
}

impl WeightCorrection {
    /// Adds ΔW to `weights`, which are some rows of W, starting at `first_row`.
    pub fn apply(&self, first_row: usize, weights: &mut Rows) {
        match self {
            Self::Multiplicative(multiplier) => {
                let uncorrected = weights.clone();
                multiplier.multiply_add(uncorrected.view(), weights.view_mut());
            }
            Self::Additive(changes) => {
                for (weight, change) in weights.iter_mut().zip(&changes[first_row * changes.width()..]) {
                    *weight += change;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::super::hessian;
    use super::super::reference::{Matrix, assert_close, correlated_inputs, dot, noise, sum_of_outer_products, to_f64};
    use super::*;
    use crate::gguf::TensorType;
    use crate::source::Tensor;
    use crate::write::OutputTensor;

    const TOKENS: usize = 200;
    const COLUMNS: usize = 96;
    const ROWS: usize = 70;

    /// A matrix W, with its input x̂ in the quantized model.
    struct Regression {
        weights: Rows,
        inputs: Rows,
        token_weights: Vec<f32>,
    }

    impl Regression {
        fn random(random: &mut fastrand::Rng) -> Self {
            Self {
                weights: noise(random, ROWS, COLUMNS),
                inputs: correlated_inputs(random, TOKENS, COLUMNS),
                token_weights: (0..TOKENS).map(|_| 0.5 + random.f32()).collect(),
            }
        }

        /// Multiplies each token of `inputs` by W. The result is [tokens, rows].
        fn outputs(&self, inputs: &Rows) -> Matrix {
            let weights = to_f64(&self.weights);
            let mut outputs = Vec::new();
            for x in to_f64(inputs) {
                outputs.push(weights.iter().map(|row| dot(row, &x)).collect());
            }
            outputs
        }

        /// Runs the code under test, and returns the change that it makes to W.
        fn change_for(&self, drift: Drift) -> Matrix {
            let bytes: Vec<u8> = bytemuck::cast_slice(&self.weights).to_vec();
            let file = Path::new("test").into();
            let tensor = Tensor::new("matrix", &[COLUMNS, ROWS], TensorType::F32, bytes.into(), file);
            let matrix = PlannedMatrix {
                tensor_index: 0,
                tensor: &OutputTensor::new(&tensor, TensorType::Q4_0),
                rows: 0..ROWS,
            };
            let pool = Pool::new(1);
            let (hessian, cross) = hessian::accumulate(&pool, &self.inputs, &self.token_weights, Some(drift.error()));
            let correction = drift.correction(&pool, &hessian, cross.unwrap(), &matrix).unwrap();

            let mut changes = Vec::new();
            for rows in matrix.row_chunks(32) {
                let mut corrected = matrix.original_weights(rows.clone());
                correction.apply(rows.start, &mut corrected);
                for (new, row) in corrected.rows().zip(rows) {
                    let pairs = new.iter().zip(self.weights.row(row));
                    changes.push(pairs.map(|(&new, &old)| f64::from(new) - f64::from(old)).collect());
                }
            }
            changes
        }

        /// Asserts the normal equations `ΔW·(H + D) = fraction·Σ (y − W·x̂)·x̂ᵀ`, where `wanted_outputs` has each
        /// token's y.
        fn assert_normal_equations(&self, changes: &Matrix, wanted_outputs: Matrix, fraction: f64) {
            let x = to_f64(&self.inputs);
            let mut damped = sum_of_outer_products(&x, &x, &self.token_weights);
            let mut diagonal: Vec<f64> = (0..COLUMNS).map(|index| damped[index][index]).collect();
            diagonal.sort_by(f64::total_cmp);
            for (index, row) in damped.iter_mut().enumerate() {
                row[index] += f64::from(RIDGE_DAMPING) * (row[index] + diagonal[COLUMNS / 2]) / 2.0;
            }

            let mut shortfalls = wanted_outputs;
            for (shortfall, output) in shortfalls.iter_mut().zip(self.outputs(&self.inputs)) {
                for (y, output) in shortfall.iter_mut().zip(output) {
                    *y = fraction * (*y - output);
                }
            }
            let right_sides = sum_of_outer_products(&shortfalls, &x, &self.token_weights);

            for (row, right_side) in right_sides.iter().enumerate() {
                let left_side: Vec<f64> = damped.iter().map(|column| dot(&changes[row], column)).collect();
                assert_close(&left_side, right_side, 5e-3, &format!("row {row}"));
            }
        }
    }

    #[test]
    fn the_correction_for_drifted_inputs_solves_the_normal_equations() {
        let mut random = fastrand::Rng::with_seed(0);
        let regression = Regression::random(&mut random);
        // The original's inputs differ from the quantized model's both systematically and by noise.
        let mut original_inputs = noise(&mut random, TOKENS, COLUMNS);
        for (original, quantized) in original_inputs.iter_mut().zip(regression.inputs.iter()) {
            *original = 1.1 * quantized + 0.2 * *original;
        }
        let changes = regression.change_for(Drift::Input(ActivationError {
            original: &original_inputs,
            quantized: &regression.inputs,
            bias: None,
        }));
        regression.assert_normal_equations(&changes, regression.outputs(&original_inputs), 1.0);
    }

    #[test]
    fn the_correction_for_a_drifted_residual_is_a_fraction_of_the_solution_of_the_normal_equations() {
        let mut random = fastrand::Rng::with_seed(1);
        let regression = Regression::random(&mut random);
        let residual_before = noise(&mut random, TOKENS, ROWS);
        let bias = noise(&mut random, 1, ROWS);
        // To reach the original's residual, the matrix would have to output half as much again, plus noise.
        let mut wanted_outputs = regression.outputs(&regression.inputs);
        let mut original_residual = Rows::zeros(TOKENS, ROWS);
        for (token, outputs) in wanted_outputs.iter_mut().enumerate() {
            for (row, y) in outputs.iter_mut().enumerate() {
                *y = 1.5 * *y + random.f64() - 0.5;
                original_residual.row_mut(token)[row] = residual_before.row(token)[row] + bias[row] + *y as f32;
            }
        }
        let changes = regression.change_for(Drift::Residual(ActivationError {
            original: &original_residual,
            quantized: &residual_before,
            bias: Some(&bias),
        }));
        regression.assert_normal_equations(&changes, wanted_outputs, RESIDUAL_FRACTION.into());
    }
}
