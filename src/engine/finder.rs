//! Finds weights in a source. Matrices stay where they are mapped; only vectors are copied.

use std::ops::Range;

use super::adapted;
use super::norm::Norm;
use crate::arch::Hyperparameters;
use crate::ops::Linear;
use crate::source::{Source, Tensor};

/// Looks up tensors by stem. The source has been checked, so all that the hyperparameters require are there.
pub(super) struct Finder<'a> {
    source: &'a Source,
    prefix: String,
    epsilon: f32,
    /// Whether matrices are copied into the form that is fastest for very many tokens.
    pub packs: bool,
}

impl<'a> Finder<'a> {
    /// For the tensors of one layer, or for those of none.
    pub fn new(source: &'a Source, hyperparameters: &Hyperparameters, layer: Option<usize>) -> Self {
        let prefix = layer.map_or(String::new(), |layer| format!("blk.{layer}."));
        Self {
            source,
            prefix,
            epsilon: hyperparameters.epsilon,
            packs: false,
        }
    }

    fn tensor(&self, stem: &str, suffix: &str) -> Option<&Tensor> {
        self.source.tensor(&format!("{}{stem}.{suffix}", self.prefix))
    }

    pub fn has(&self, stem: &str) -> bool {
        self.tensor(stem, "weight").is_some()
    }

    pub fn required(&self, stem: &str) -> &Tensor {
        self.tensor(stem, "weight").expect("the tensors were checked")
    }

    pub fn optional_vector(&self, stem: &str, suffix: &str) -> Option<Vec<f32>> {
        self.tensor(stem, suffix).map(|tensor| tensor.values(0..1))
    }

    pub fn norm(&self, stem: &str) -> Norm {
        let tensor = self.required(stem);
        Norm {
            name: tensor.name.clone(),
            weight: tensor.values(0..1),
            epsilon: self.epsilon,
        }
    }

    pub fn optional_norm(&self, stem: &str) -> Option<Norm> {
        self.has(stem).then(|| self.norm(stem))
    }

    /// A norm of `len` values that has no weight.
    pub fn plain_norm(&self, len: usize) -> Norm {
        Norm {
            name: String::new(),
            weight: vec![1.0; len],
            epsilon: self.epsilon,
        }
    }

    pub fn rows(&self, stem: &str, rows: Range<usize>) -> Linear {
        let tensor = self.required(stem);
        Linear {
            name: tensor.name.clone(),
            first_row: rows.start,

            bias: self
                .optional_vector(stem, "bias")
                .map(|bias| bias[rows.clone()].to_vec()),
            ..if self.packs {
                adapted::packed_rows_of(tensor, rows)
            } else {
                adapted::rows_of(tensor, rows)
            }
        }
    }

    /// Matrix number `index` of a tensor.
    pub fn matrix(&self, stem: &str, index: usize) -> Linear {
        let rows = self.required(stem).matrix_rows();
        self.rows(stem, index * rows..(index + 1) * rows)
    }

    pub fn optional_matrix(&self, stem: &str) -> Option<Linear> {
        self.has(stem).then(|| self.matrix(stem, 0))
    }
}
