//! The change that an adapter makes to one matrix of a model.
//!
//! `adapter` attaches a [`Patch`] to a [`Tensor`], which applies it to each range of rows as that is decoded. So no
//! merged copy of the model is ever held in memory.
//!
//! The methods are LoRA (Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models", arXiv 2106.09685) and DoRA
//! (Liu et al., "DoRA: Weight-Decomposed Low-Rank Adaptation", arXiv 2402.09353). In this file, W is the matrix, with
//! the shape `rows × columns`. For a linear layer, a row is an output feature and a column is an input feature.
//!
//! A strip is the `STRIP` rows or columns of a matrix that the GEMM kernel takes at a time.

use std::borrow::Cow;
use std::ops::Range;

use ggmill_kernels::{Isa, STRIP, View, ViewMut};

use super::Tensor;

/// The floor on a norm that DoRA divides by. It keeps a row or column of zeros from becoming NaN.
pub(super) const MIN_NORM: f32 = 1e-30;

/// One adapter's change to one matrix.
#[derive(Clone)]
pub(crate) struct Patch {
    /// The rows of the tensor that the matrix occupies. These are all of them, or one expert's in a stack of experts.
    pub rows: Range<usize>,
    pub change: Change,
    /// The user's scale for the adapter. The result is `W + strength · (changed W − W)`.
    pub strength: f32,
}

/// The ways in which an adapter can change a matrix.
#[derive(Clone)]
pub(crate) enum Change {
    /// LoRA adds a low-rank update.
    Add(LowRank),
    /// DoRA on a linear layer adds the update, and then rescales each row so that its L2 norm is the row's entry in the
    /// vector of magnitudes.
    DoraRows(LowRank, Vec<f32>),
    /// DoRA on an embedding adds the update, and then multiplies each column by its entry in the vector. A column's
    /// norm depends on all rows, so these factors are computed once, when the adapter is applied.
    DoraColumns(LowRank, Vec<f32>),
    /// The adapter has a whole new matrix of the same shape, as with PEFT's `modules_to_save`.
    Replace(Tensor),
    /// The adapter changed the size of the vocabulary, so its tensor has already taken the place of the model's. This
    /// patch changes no values, and only marks the tensor as coming from an adapter.
    Resize,
    /// The rows of W with these indices are replaced by the rows of the tensor, as with PEFT's trainable tokens.
    ReplaceRows(Vec<usize>, Tensor),
}

/// The low-rank update `scale · left · right`.
///
/// For a linear layer, `left` is LoRA's B and `right` is its A. For an embedding, they are the transposes of PEFT's
/// `lora_embedding_A` and `lora_embedding_B`.
#[derive(Clone)]
pub(crate) struct LowRank {
    /// The left factor, with the shape `rows × rank`. For stacked experts, it is `rows × (rank · expert_count)`, and
    /// column `k` of this update is column `k · expert_count + expert`.
    left: Tensor,
    /// Which of the experts that share `left` this update is for.
    expert: usize,
    /// How many experts share `left`. It is 1 if the update has `left` to itself.
    expert_count: usize,
    /// The right factor, with the shape `rank × columns`.
    pub right: Tensor,
    /// LoRA's scaling factor, which is usually `alpha / rank`.
    pub scale: f32,
}

impl LowRank {
    pub(super) fn new(left: Tensor, right: Tensor, scale: f32) -> Self {
        Self {
            left,
            expert: 0,
            expert_count: 1,
            right,
            scale,
        }
    }

    /// Takes one expert's update out of the two matrices in which PEFT stores those of all experts of a layer. The
    /// experts' columns are interleaved in `left`, and their rows are in consecutive blocks in `right`.
    pub(super) fn for_expert(left: Tensor, right: &Tensor, scale: f32, expert: usize, expert_count: usize) -> Self {
        let rank = right.row_count() / expert_count;
        Self {
            left,
            expert,
            expert_count,
            right: right.submatrix(expert * rank..(expert + 1) * rank),
            scale,
        }
    }

    pub fn rank(&self) -> usize {
        self.left.row_len() / self.expert_count
    }

    /// Returns `rows` of the left factor, multiplied by `factor`, with the shape `rows.len() × rank`.
    pub fn left(&self, rows: Range<usize>, factor: f32) -> Vec<f32> {
        self.left
            .values(rows)
            .into_iter()
            .skip(self.expert)
            .step_by(self.expert_count)
            .map(|x| factor * x)
            .collect()
    }

    /// Adds `factor` times these `rows` of the update to `values`, which has the shape `rows.len() × columns`.
    pub(super) fn add_to(&self, rows: Range<usize>, factor: f32, values: &mut [f32]) {
        let rank = self.rank();
        let columns = self.right.row_len();
        let left = self.left(rows.clone(), self.scale * factor);
        let right = match self.right.as_floats() {
            Some(floats) => Cow::Borrowed(floats),
            None => Cow::Owned(self.right.values(0..rank)),
        };
        let left = View::new(&left, rank);
        let right = View::new(&right, columns);
        let mut sums = ViewMut::new(values, columns);

        // The GEMM kernel takes a multiple of `STRIP` columns. A scalar loop does any that are left over.
        let gemm_columns = columns / STRIP * STRIP;
        Isa::best().multiply_add(
            left,
            right.part(0..rank, 0..gemm_columns),
            sums.part(0..rows.len(), 0..gemm_columns),
        );
        if gemm_columns == columns {
            return;
        }
        for row in 0..rows.len() {
            for (k, coefficient) in left.row(row).iter().enumerate() {
                let remaining_sums = &mut sums.row(row)[gemm_columns..];
                for (sum, x) in remaining_sums.iter_mut().zip(&right.row(k)[gemm_columns..]) {
                    *sum += coefficient * x;
                }
            }
        }
    }

    /// Whether the factors have a rank above zero, and multiply to a matrix of this shape.
    fn fits(&self, rows: usize, columns: usize) -> bool {
        self.left.row_count() == rows
            && self.right.row_len() == columns
            && self.right.row_count() == self.rank()
            && self.rank() > 0
    }
}

impl Patch {
    /// Returns the intersection of the tensor's `rows` with those that this patch changes, which may be empty.
    pub fn shared_with(&self, rows: &Range<usize>) -> Range<usize> {
        rows.start.max(self.rows.start)..rows.end.min(self.rows.end)
    }

    /// Applies the patch to `values`, which hold `rows` of the tensor. Rows outside the patch are left as they are.
    pub(super) fn apply(&self, rows: Range<usize>, values: &mut [f32]) {
        let overlap = self.shared_with(&rows);
        if overlap.is_empty() {
            return;
        }
        let columns = values.len() / rows.len();
        let values = &mut values[(overlap.start - rows.start) * columns..][..overlap.len() * columns];
        let matrix_rows = overlap.start - self.rows.start..overlap.end - self.rows.start;
        if let Change::Add(update) = &self.change {
            // LoRA is linear, so the strength can go into its scale.
            update.add_to(matrix_rows, self.strength, values);
        } else if self.strength == 1.0 {
            self.change.apply(matrix_rows, columns, values);
        } else {
            let mut changed_values = values.to_vec();
            self.change.apply(matrix_rows, columns, &mut changed_values);
            for (value, changed) in values.iter_mut().zip(changed_values) {
                *value += self.strength * (changed - *value);
            }
        }
    }

    /// Drops the mapped pages of the adapter's weights. They are paged in again if they are read.
    pub(super) fn release(&self) {
        let release = |tensor: &Tensor| tensor.release(0..tensor.row_count());
        match &self.change {
            Change::Add(update) | Change::DoraRows(update, _) | Change::DoraColumns(update, _) => {
                release(&update.left);
                release(&update.right);
            }
            Change::Replace(tensor) | Change::ReplaceRows(_, tensor) => release(tensor),
            Change::Resize => {}
        }
    }
}

impl Change {
    /// Returns the adapter's tensor whose columns correspond to those of W. If conversion permutes the columns of W, it
    /// must permute this tensor's too.
    pub(super) fn column_tensor_mut(&mut self) -> Option<&mut Tensor> {
        match self {
            Self::Add(update) | Self::DoraRows(update, _) | Self::DoraColumns(update, _) => Some(&mut update.right),
            Self::Replace(tensor) | Self::ReplaceRows(_, tensor) => Some(tensor),
            Self::Resize => None,
        }
    }

    /// Whether the change can be applied to a matrix of this shape.
    pub(super) fn fits(&self, rows: usize, columns: usize) -> bool {
        match self {
            Self::Add(update) => update.fits(rows, columns),
            Self::DoraRows(update, magnitudes) => update.fits(rows, columns) && magnitudes.len() == rows,
            Self::DoraColumns(update, scales) => update.fits(rows, columns) && scales.len() == columns,
            Self::Replace(tensor) => tensor.row_len() == columns && tensor.row_count() == rows,
            Self::Resize => true,
            Self::ReplaceRows(indices, tensor) => {
                tensor.row_len() == columns
                    && tensor.row_count() == indices.len()
                    && indices.iter().all(|&row| row < rows)
            }
        }
    }

    /// Applies the change at full strength to `values`, which hold `rows` of W.
    fn apply(&self, rows: Range<usize>, columns: usize, values: &mut [f32]) {
        match self {
            Self::Add(update) => update.add_to(rows, 1.0, values),
            Self::DoraRows(update, magnitudes) => {
                update.add_to(rows.clone(), 1.0, values);
                for (row, magnitude) in values.chunks_exact_mut(columns).zip(&magnitudes[rows]) {
                    let norm = Isa::best().dot(row, row).sqrt().max(MIN_NORM);
                    let scale = magnitude / norm;
                    for value in row {
                        *value *= scale;
                    }
                }
            }
            Self::DoraColumns(update, scales) => {
                update.add_to(rows, 1.0, values);
                for row in values.chunks_exact_mut(columns) {
                    for (value, scale) in row.iter_mut().zip(scales) {
                        *value *= scale;
                    }
                }
            }
            Self::Replace(tensor) => tensor.decode_rows(rows, values),
            Self::Resize => {}
            Self::ReplaceRows(indices, new_rows) => {
                for (new_row, row) in indices.iter().enumerate() {
                    if rows.contains(row) {
                        let destination = &mut values[(row - rows.start) * columns..][..columns];
                        new_rows.decode_rows(new_row..new_row + 1, destination);
                    }
                }
            }
        }
    }
}
