//! The types that a tensor could have, and how far each would move its weights.

use crate::arch::Hyperparameters;
use crate::gguf::TensorType as T;
use crate::quantize::calibrate;
use crate::write::refine::refine;
use crate::write::{Planned, compatibility};

/// Smallest first, and of equal sizes the fastest.
const TYPES: [T; 20] = [
    T::IQ2_XXS,
    T::IQ2_XS,
    T::IQ2_S,
    T::Q2_K,
    T::IQ3_XXS,
    T::Q3_K,
    T::IQ3_S,
    T::IQ4_XS,
    T::Q4_0,
    T::Q4_K,
    T::IQ4_NL,
    T::Q4_1,
    T::Q5_K,
    T::Q5_0,
    T::Q5_1,
    T::Q6_K,
    T::Q8_0,
    T::F16,
    T::BF16,
    T::F32,
];
/// Enough to know one type's error over another's to about 1%.
const SAMPLED_WEIGHTS: usize = 1 << 16;
const MIN_SAMPLED_ROWS: usize = 16;

/// Never empty.
pub(super) fn types(tensor: &Planned, for_arclight: bool) -> impl Iterator<Item = T> {
    let row_len = tensor.origin.row_len();
    TYPES.into_iter().filter(move |&ty| {
        let suits_runtime = !for_arclight || compatibility::arclight_type(&tensor.name, ty, row_len) == ty;
        ty.fits(row_len) && suits_runtime
    })
}

/// The type of a tensor that is not measured: experts that were released in MXFP4, and layers that no logit depends on.
pub(super) fn fixed_type(tensor: &Planned, hyperparameters: &Hyperparameters) -> Option<T> {
    if tensor.origin.ty == T::MXFP4 && !tensor.origin.is_patched() {
        return Some(T::MXFP4);
    }
    let usual = [T::Q4_K, T::Q4_0, T::F16]
        .into_iter()
        .find(|ty| ty.fits(tensor.origin.row_len()));
    usual.filter(|_| hyperparameters.is_draft(&tensor.name))
}

/// Coarse, so that its effect stands out from the noise of the arithmetic; and rounded like the types that it stands for.
pub(super) fn probe_type(tensor: &Planned) -> T {
    let is_usable = |ty: &T| ty.fits(tensor.origin.row_len()) && *ty != tensor.origin.ty;
    [T::Q3_K, T::Q4_0, T::Q4_1]
        .into_iter()
        .find(is_usable)
        .unwrap_or(T::BF16)
}

/// Evenly spread rows of a tensor, each with the importance of its columns.
pub(super) struct Sample(Vec<(Vec<f32>, Option<Vec<f32>>)>);

impl Sample {
    pub fn of(tensor: &Planned) -> Self {
        let origin = &tensor.origin;
        let count = (SAMPLED_WEIGHTS / origin.row_len().max(1)).max(MIN_SAMPLED_ROWS);
        // An odd step does not keep meeting the same place in each head.
        let rows = (0..origin.row_count()).step_by((origin.row_count() / count) | 1);
        let sample = rows.map(|row| {
            let values = origin.values(row..row + 1);
            origin.release(row..row + 1);
            (values, tensor.importance_of(row / origin.matrix_rows()))
        });
        let sample = Self(sample.collect());
        origin.release(0..origin.row_count()); // A transposed tensor does not go row by row.
        sample
    }

    /// Rescales the columns as calibration will. A few very important ones then no longer set the types apart.
    pub fn rescale(&mut self) {
        let columns = self.0.first().map_or(0, |(values, _)| values.len());
        let powers = calibrate::powers(self.0.iter().map(|(values, _)| &values[..]), columns);
        for (values, importance) in &mut self.0 {
            let Some(importance) = importance else { continue };
            let scales = calibrate::balance(importance, &powers);
            for ((value, importance), scale) in values.iter_mut().zip(importance).zip(scales) {
                *value *= scale;
                *importance /= scale * scale;
            }
        }
    }

    /// The sum of the squared errors that `ty` makes, each times its importance.
    pub fn error(&self, ty: T, is_refined: bool) -> f64 {
        let of_row = |(values, importance): &(Vec<f32>, Option<Vec<f32>>)| {
            let mut bytes = vec![0; ty.bytes_for(values.len())];
            let mut rounded = vec![0.0; values.len()];
            ty.encode(values, importance.as_deref(), &mut bytes);
            if let Some(importance) = importance.as_ref().filter(|_| is_refined) {
                refine(ty, values, importance, &mut bytes);
            }
            ty.decode(&bytes, &mut rounded);
            let weight = |column: usize| importance.as_ref().map_or(1.0, |importance| importance[column]);
            let term = |column: usize| f64::from(weight(column)) * f64::from(values[column] - rounded[column]).powi(2);
            (0..values.len()).map(term).sum::<f64>()
        };
        self.0.iter().map(of_row).sum()
    }
}
