//! Root-mean-square normalisation.

use ggmill_kernels::Isa;

use crate::ops::{Pool, Rows};

#[derive(Clone)]
pub(crate) struct Norm {
    /// Of the tensor that holds the weight.
    pub name: String,
    pub weight: Vec<f32>,
    pub epsilon: f32,
}

impl Norm {
    /// Normalises each run of as many values as there are weights.
    pub fn apply(&self, pool: &Pool, x: &Rows) -> Rows {
        let mut normed = Rows::scratch(x.count(), x.width());
        normed.update(pool, |token, row| {
            row.copy_from_slice(x.row(token));
            self.apply_in_place(row);
        });
        normed
    }

    pub fn apply_to_rows(&self, pool: &Pool, x: &mut Rows) {
        x.update(pool, |_, row| self.apply_in_place(row));
    }

    pub fn apply_in_place(&self, row: &mut [f32]) {
        for run in row.chunks_exact_mut(self.weight.len()) {
            Isa::best().rms_norm(run, &self.weight, self.epsilon);
        }
    }
}
