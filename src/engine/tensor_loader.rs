//! Finds weights in a source. Matrices stay where they are mapped; only vectors are copied.

use std::ops::Range;

use super::lora;
use super::norm::Norm;
use crate::arch::Hyperparameters;
use crate::ops::{Linear, Rows};
use crate::source::{Source, Tensor};

/// Looks up tensors by stem. The source has been checked, so all that the hyperparameters require are there.
pub(super) struct TensorLoader<'a> {
    source: &'a Source,
    prefix: String,
    epsilon: f32,
    /// Whether matrices are copied into the form that is fastest for very many tokens.
    pub packs: bool,
}

impl<'a> TensorLoader<'a> {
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

    fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.source.tensor(&format!("{}{name}", self.prefix))
    }

    pub fn has(&self, stem: &str) -> bool {
        self.tensor(&format!("{stem}.weight")).is_some()
    }

    pub fn required(&self, stem: &str) -> &Tensor {
        self.tensor(&format!("{stem}.weight"))
            .expect("the tensors were checked")
    }

    /// By its name with the ending, since vectors have several.
    pub fn optional_vector(&self, name: &str) -> Option<Vec<f32>> {
        self.tensor(name).map(|tensor| tensor.values(0..1))
    }

    pub fn vector(&self, name: &str) -> Vec<f32> {
        self.optional_vector(name).expect("the tensors were checked")
    }

    /// A convolution's weights, with a row for each tap.
    pub fn taps(&self, stem: &str) -> Rows {
        let tensor = self.required(stem);
        Rows::from_values(tensor.values(0..tensor.row_count()), tensor.row_len()).transposed()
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
        // A stack of matrices has a row of biases for each.
        let (matrix, first) = (rows.start / tensor.matrix_rows(), rows.start % tensor.matrix_rows());
        let bias = self.tensor(&format!("{stem}.bias"));
        Linear {
            name: tensor.name.clone(),
            first_row: rows.start,
            bias: bias.map(|bias| bias.values(matrix..matrix + 1)[first..][..rows.len()].to_vec()),
            ..if self.packs {
                lora::packed_rows_of(tensor, rows)
            } else {
                lora::rows_of(tensor, rows)
            }
        }
    }

    /// Matrix number `index` of a tensor.
    pub fn matrix(&self, stem: &str, index: usize) -> Linear {
        let [whole] = self.equal_parts(stem, index);
        whole
    }

    /// The same, cut by rows into the matrices that were fused in it.
    pub fn equal_parts<const N: usize>(&self, stem: &str, index: usize) -> [Linear; N] {
        let rows = self.required(stem).matrix_rows() / N;
        std::array::from_fn(|part| (N * index + part) * rows).map(|start| self.rows(stem, start..start + rows))
    }

    pub fn optional_matrix(&self, stem: &str) -> Option<Linear> {
        self.has(stem).then(|| self.matrix(stem, 0))
    }
}
