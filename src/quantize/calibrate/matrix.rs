//! A matrix of the output file as calibration sees it: whether its type can be calibrated, where its original weights
//! are read from, and where its quantized blocks are written to.
//!
//! An output tensor's `origin` is the tensor of the source model from which it is made.

use std::ops::Range;

use ggmill_kernels::Grid;

use crate::common::error::Result;
use crate::common::ranges;
use crate::ops::Rows;
use crate::write::{OutputTensor, StagedWriter};

/// The grids (choices of scale and minimum) that the tensor's type can store, if calibration rounds the tensor weight
/// by weight. Returns `None` for a float or codebook type, and for a tensor that is copied or already lies on a grid.
pub(super) fn grid_for(tensor: &OutputTensor) -> Option<Grid> {
    if !tensor.is_reencoded() || tensor.preserves_exact_blocks {
        return None;
    }
    tensor.ty.encoder()?.grid
}

/// Whether calibration decides how the tensor is rounded. That is so if it has a grid, or if its type has a codebook
/// (IQ2 and IQ3).
pub(super) fn is_calibratable(tensor: &OutputTensor) -> bool {
    grid_for(tensor).is_some() || (tensor.ty.has_codebook() && tensor.is_reencoded())
}

/// One weight matrix of the output: a whole tensor, or a range of its rows, such as one expert's. It has a row for each
/// output channel and a column for each input channel.
#[derive(Clone)]
pub(super) struct PlannedMatrix<'a> {
    /// The index of `tensor` in the output's plan.
    pub tensor_index: usize,
    pub tensor: &'a OutputTensor,
    /// The rows of `tensor` that make up the matrix. All the methods number rows from the start of the tensor too.
    pub rows: Range<usize>,
}

impl PlannedMatrix<'_> {
    /// Whether calibration decides how the matrix is rounded; see [`is_calibratable`].
    pub fn is_calibratable(&self) -> bool {
        is_calibratable(self.tensor)
    }

    pub fn columns(&self) -> usize {
        self.tensor.origin.row_len()
    }

    /// Cuts the matrix's rows into ranges of at most `len`, to be shared among threads.
    pub fn row_chunks(&self, len: usize) -> impl Iterator<Item = Range<usize>> {
        ranges::split_range(self.rows.clone(), len)
    }

    /// Decodes `rows` of the source model's tensor. The result is [rows, columns].
    pub fn original_weights(&self, rows: Range<usize>) -> Rows {
        let mut weights = Rows::scratch(rows.len(), self.columns());
        self.tensor.origin.decode_rows(rows, &mut weights);
        weights
    }

    /// Writes quantized rows into the output file, starting at the tensor's row `first_row`.
    pub fn write_rows(&self, staged: &StagedWriter, first_row: usize, bytes: &[u8]) -> Result<()> {
        let offset = self.tensor.ty.bytes_for(first_row * self.columns());
        staged.write_at(self.tensor_index, offset as u64, bytes)
    }
}
