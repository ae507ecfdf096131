//! Estimates how large a tensor's rounding error is in each type, by quantizing only a sample of its rows.
//!
//! The search for a target size uses only the ratios between types' errors, so they are not scaled up to the whole
//! tensor.
//!
//! A target size is a limit on the file, such as `--target-size` sets, for which a type is chosen for each tensor. An
//! output tensor's `origin` is the tensor of the source model from which it is made.

use crate::gguf::TensorType;
use crate::quantize::calibrate;
use crate::source::Tensor;
use crate::write::OutputTensor;
use crate::write::refine::refine;

/// About this many weights are sampled, which is enough to know the ratio of two types' errors to about 1%.
const SAMPLED_WEIGHTS: usize = 1 << 16;
/// At least this many rows are sampled, however long they are, if the tensor has that many.
const MIN_SAMPLED_ROWS: usize = 16;

/// How the sampled rows are rounded.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RoundingMethod {
    /// The type's usual encoder is used, with the importance matrix.
    Standard,
    /// After the usual encoder, each group gets the scale with the least weighted error. This needs an importance
    /// matrix.
    Refined,
}

/// Rows that are spread evenly over one tensor.
pub(super) struct RowSample {
    rows: Vec<SampledRow>,
}

/// One row of a [`RowSample`].
struct SampledRow {
    /// The row's number in the tensor.
    index: usize,
    weights: Vec<f32>,
    /// The importance of each column, if the importance matrix covers the tensor. It differs from expert to expert.
    importance: Option<Vec<f32>>,
}

impl RowSample {
    /// Reads the sample from the source of `tensor`.
    pub fn of(tensor: &OutputTensor) -> Self {
        let origin = &tensor.origin;
        let wanted_rows = (SAMPLED_WEIGHTS / origin.row_len().max(1)).max(MIN_SAMPLED_ROWS);
        let mut rows = Vec::new();
        for row in origin.spread_rows(wanted_rows) {
            let weights = origin.values(row..row + 1);
            origin.release(row..row + 1);
            let importance = tensor.importance_of(row / origin.matrix_rows());
            rows.push(SampledRow {
                index: row,
                weights,
                importance,
            });
        }
        // A tensor that is stored transposed cannot release its pages row by row.
        origin.release(0..origin.row_count());
        Self { rows }
    }

    /// Rescales the columns as calibration will. After that, a few very important columns do not dominate the
    /// differences between types.
    pub fn rescale_channels(&mut self) {
        let columns = self.rows.first().map_or(0, |row| row.weights.len());
        let energies = calibrate::column_energies(self.rows.iter().map(|row| &row.weights[..]), columns);
        for row in &mut self.rows {
            let Some(importance) = &mut row.importance else {
                continue;
            };
            let scales = calibrate::optimal_scales(importance, &energies);
            for ((weight, importance), scale) in row.weights.iter_mut().zip(importance).zip(scales) {
                *weight *= scale;
                *importance /= scale * scale;
            }
        }
    }

    /// Rounds the sample to `ty`, and returns `Σ importance·(weight − rounded)²`.
    pub fn weighted_squared_error(&self, ty: TensorType, method: RoundingMethod) -> f64 {
        let [weighted, _] = self.squared_errors(ty, method);
        weighted
    }

    /// Rounds the sample to `ty`, and returns its squared error with the importance, and without.
    pub fn squared_errors(&self, ty: TensorType, method: RoundingMethod) -> [f64; 2] {
        self.distances(|row| row.rounded(ty, method))
    }

    /// Returns the same two errors for the values of `rounded`, which is another form of the same tensor.
    pub fn squared_errors_of(&self, rounded: &Tensor) -> [f64; 2] {
        self.distances(|row| rounded.values(row.index..row.index + 1))
    }

    /// Sums the squared errors of the values that `rounded` gives for each row. Without an importance matrix, every column
    /// counts as 1 in both sums.
    fn distances(&self, rounded: impl Fn(&SampledRow) -> Vec<f32>) -> [f64; 2] {
        let (mut weighted, mut plain) = (0.0, 0.0);
        for row in &self.rows {
            for (column, (weight, value)) in row.weights.iter().zip(rounded(row)).enumerate() {
                let importance = row.importance.as_ref().map_or(1.0, |importance| importance[column]);
                let square = f64::from(weight - value).powi(2);
                weighted += f64::from(importance) * square;
                plain += square;
            }
        }
        [weighted, plain]
    }
}

impl SampledRow {
    /// Returns the values that the row has in the type `ty`.
    fn rounded(&self, ty: TensorType, method: RoundingMethod) -> Vec<f32> {
        let importance = self.importance.as_deref();
        let mut bytes = vec![0; ty.bytes_for(self.weights.len())];
        ty.encode(&self.weights, importance, &mut bytes);
        if let Some(importance) = importance
            && method == RoundingMethod::Refined
        {
            refine(ty, &self.weights, importance, &mut bytes);
        }
        let mut rounded = vec![0.0; self.weights.len()];
        ty.decode(&bytes, &mut rounded);
        rounded
    }
}
