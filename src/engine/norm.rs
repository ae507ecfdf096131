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
}
