//! Says how large an error rounding explains in a tensor.
//!
//! All errors here are relative: the length of the difference, over the length of the original.

use ggmill_kernels::Isa;

use super::pair::{Pair, TensorPair};
use crate::gguf::TensorType;
use crate::ops::Rows;
use crate::quantize::is_quantizable;
use crate::source::{Source, Tensor};

/// The number of rows, or of columns, on which a guess is tried.
pub(super) const SAMPLED_ROWS: usize = 16;
/// An error that any tensor may have, since the base may be in another 16-bit type than the file was made from.
const FLOAT_ERROR: f32 = 0.005;
/// An error that a calibrated matrix may have beyond its rounding, since it makes up for the errors of earlier ones.
const CALIBRATION_ERROR: f32 = 0.25;
/// The number of matrices from which something is judged of the whole model.
const CHECKED_MATRICES: usize = 9;

pub(super) fn energy(values: &[f32]) -> f32 {
    Isa::best().dot(values, values)
}

pub(super) fn squared_distance(a: &[f32], b: &[f32]) -> f32 {
    let differences: Vec<f32> = a.iter().zip(b).map(|(a, b)| a - b).collect();
    energy(&differences)
}

fn relative_error(values: &[f32], original: &[f32]) -> f32 {
    (squared_distance(values, original) / energy(original).max(f32::MIN_POSITIVE)).sqrt()
}

/// Returns rows that are spread evenly over `tensor`.
pub(super) fn sample(tensor: &Tensor) -> Rows {
    let values = tensor
        .spread_rows(SAMPLED_ROWS)
        .flat_map(|row| tensor.values(row..row + 1));
    Rows::from_values(values.collect(), tensor.row_len())
}

/// The errors that rounding explains in one tensor.
pub(super) struct Tolerance {
    /// The error of plain rounding to the tensor's type.
    usual: f32,
    /// The largest error that is not a fault.
    pub limit: f32,
    /// The tensor's own error, in the rows on which the usual one was found.
    pub sampled_error: f32,
}

impl Tolerance {
    /// Finds the errors for a tensor of `model` that has its original's shape.
    pub fn of(pair: TensorPair, model: &Source) -> Self {
        let ty = pair.current.ty.plain();
        let original = sample(pair.original);
        let usual = if ty.encoder().is_some() && ty.fits(pair.original.row_len()) {
            let (mut bytes, mut rounded) = (vec![0; ty.bytes_for(original.len())], original.clone());
            ty.encode(&original, None, &mut bytes);
            ty.decode(&bytes, &mut rounded);
            relative_error(&rounded, &original)
        } else {
            // Block types have about twice the least error that their bits allow.
            2.0 * 0.5f32.powf(8.0 * ty.block_bytes() as f32 / ty.block_len() as f32)
        };
        // Rounding with an importance matrix lets the errors of unimportant columns grow.
        let mut limit = FLOAT_ERROR + usual * if may_be_weighted(model) { 3.0 } else { 2.0 };
        if model.is_calibrated() && ty.is_quantized() {
            limit += CALIBRATION_ERROR;
        }
        // Zeros have an error of 1, which must be a fault in even the coarsest type.
        Self {
            usual,
            limit: limit.min(0.65 + usual / 2.0),
            sampled_error: relative_error(&sample(pair.current), &original),
        }
    }

    pub fn allows(&self, values: &[f32], original: &[f32]) -> bool {
        relative_error(values, original) <= self.limit
    }

    /// Whether the tensor is measurably further from its original than plain rounding leaves it.
    pub fn exceeds_plain_rounding(&self) -> bool {
        self.sampled_error > (1.08 * self.usual).hypot(FLOAT_ERROR)
    }

    /// Words the `error` of a tensor of the type `ty`, beside the usual one.
    pub fn describe(&self, error: f32, ty: TensorType) -> String {
        format!(
            "its error is {:.1}%, where {ty} gives {:.1}%",
            100.0 * error,
            100.0 * self.usual
        )
    }
}

/// Whether `model` has a key that importance matrices, calibration, target sizes or mending leave.
fn may_be_weighted(model: &Source) -> bool {
    model.metadata.iter().any(|(key, _)| key.starts_with("quantize."))
}

/// Whether at least half of a few of the model's matrices pass `test`.
fn holds_for_most(pair: &Pair, test: impl Fn(&Tolerance) -> bool) -> bool {
    let matrices: Vec<&TensorPair> = pair
        .tensors
        .iter()
        .filter(|tensor| is_quantizable(tensor.original))
        .collect();
    let checked = || {
        matrices
            .iter()
            .step_by(matrices.len().div_ceil(CHECKED_MATRICES).max(1))
    };
    let passes = |tensor: TensorPair| {
        tensor.current.trimmed_shape() == tensor.original.trimmed_shape() && test(&Tolerance::of(tensor, pair.model))
    };
    2 * checked().filter(|tensor| passes(***tensor)).count() >= checked().count()
}

/// Whether the model seems to have been made from the base. Only a few rows are read.
pub(super) fn is_made_from_base(pair: &Pair) -> bool {
    holds_for_most(pair, |tolerance| tolerance.sampled_error <= tolerance.limit)
}

/// Whether the model has the errors that plain rounding of the base gives, so that even a small excess is a mistake.
pub(super) fn is_plainly_rounded(pair: &Pair) -> bool {
    let is_as_usual =
        |tolerance: &Tolerance| (tolerance.sampled_error - tolerance.usual).abs() <= 0.002 * tolerance.usual;
    !may_be_weighted(pair.model) && holds_for_most(pair, is_as_usual)
}
