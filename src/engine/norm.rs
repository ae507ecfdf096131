//! RMSNorm (Zhang and Sennrich, arXiv 1910.07467): `weight ⊙ x / √(mean(x²) + ε)`.
//!
//! The forward pass uses it on the residual stream, and on single heads of queries, keys and values.

use ggmill_kernels::Isa;

use crate::ops::{Pool, Rows};

/// The parameters of one RMSNorm. If a row is several times as long as the weight, as a row of attention heads is, each
/// part of that length is normalized on its own.
#[derive(Clone)]
pub(crate) struct Norm {
    /// The name of the tensor that holds the weight. It is empty if the weight is not a tensor as it stands.
    pub name: String,
    pub weight: Vec<f32>,
    pub epsilon: f32,
}

impl Norm {
    /// Returns a normalized copy of `x`.
    pub fn apply(&self, pool: &Pool, x: &Rows) -> Rows {
        let mut normalized = Rows::scratch(x.count(), x.width());
        normalized.update(pool, |token, row| {
            row.copy_from_slice(x.row(token));
            self.apply_to_row(row);
        });
        normalized
    }

    /// Normalizes every row of `x` in place.
    pub fn apply_in_place(&self, pool: &Pool, x: &mut Rows) {
        x.update(pool, |_, row| self.apply_to_row(row));
    }

    /// Normalizes one row in place, on the calling thread.
    pub fn apply_to_row(&self, row: &mut [f32]) {
        for part in row.chunks_exact_mut(self.weight.len()) {
            Isa::best().rms_norm(part, &self.weight, self.epsilon);
        }
    }

    /// Replaces `gradient`, which is that of the normalized `x`, by the gradient of `x` itself.
    pub fn backward(&self, pool: &Pool, x: &Rows, gradient: &mut Rows) {
        gradient.update(pool, |token, row| self.backward_row(x.row(token), row));
    }

    /// Does the work of [`Self::backward`] for one row, on the calling thread.
    pub fn backward_row(&self, x: &[f32], gradient: &mut [f32]) {
        let (isa, len) = (Isa::best(), self.weight.len());
        for (x, gradient) in x.chunks_exact(len).zip(gradient.chunks_exact_mut(len)) {
            for (d, weight) in gradient.iter_mut().zip(&self.weight) {
                *d *= weight;
            }
            // The norm hides any change in the length of x, so the gradient loses its part along x.
            let mean_square = isa.dot(x, x) / len as f32 + self.epsilon;
            let along_x = isa.dot(x, gradient) / len as f32 / mean_square;
            let inverse_rms = 1.0 / mean_square.sqrt();
            for (d, x) in gradient.iter_mut().zip(x) {
                *d = inverse_rms * (*d - along_x * x);
            }
        }
    }
}
