//! Accumulates, for each weight matrix, the Hessian of the model's KL divergence with respect to that matrix's output.
//!
//! With gₜ for the gradient of the loss in `fisher_loss.rs` at the output for token t, it is
//!
//! ```text
//! G = Σₜ gₜ·gₜᵀ        [rows, rows]
//! ```
//!
//! Together with the input's Hessian H, the damage from an error E in the weights is proportional to tr(Eᵀ·G·E·H). That
//! is the Kronecker approximation of K-FAC, on which YAQA (Tseng et al., arXiv 2505.22988) builds. Only blocks on the
//! diagonal of G are kept, so that time and disk space stay in proportion to the weights. Experts get none, since each
//! sees too few tokens.

use std::ops::Range;

use ggmill_kernels::Isa;

use super::hessian::Hessian;
use super::journal::Journal;
use super::matrix::PlannedMatrix;
use super::row_feedback::RowFeedback;
use crate::common::error::Result;
use crate::common::ranges::split_range;
use crate::engine::Layer;
use crate::ops::{Linear, Pool, Rows};

/// The number of rows in a block of a matrix that has more rows than the model is wide. Those are mostly the gate and up
/// matrices, whose outputs pass separate activations and are barely correlated. Any other matrix is one block.
pub(super) const TALL_MATRIX_BLOCK_LEN: usize = 256;
/// Each token's gradient is shortened to the length that this fraction of the tokens stay within. A few tokens would
/// otherwise make up most of G.
const CLIPPING_QUANTILE: f32 = 0.98;
/// The strength of the damping of G when tokens are plentiful; see [`Hessian::damping`].
const BASE_DAMPING: f32 = 0.15;
/// This times the number of rows per token is added to the base damping.
const SCARCITY_DAMPING: f32 = 2.0;

/// One block on the diagonal of a matrix's G.
pub(super) struct OutputHessian {
    /// The name of the tensor that holds the matrix.
    pub name: String,
    /// The rows of that tensor that the block is for.
    pub rows: Range<usize>,
    pub hessian: Hessian,
    /// The number of tokens that it has been accumulated over.
    tokens: u64,
}

impl OutputHessian {
    /// Damps and factors the block. Returns `None` if it is not finite.
    pub fn row_feedback(&self, pool: &Pool) -> Option<RowFeedback> {
        let strength = BASE_DAMPING + SCARCITY_DAMPING * self.rows.len() as f32 / self.tokens.max(1) as f32;
        RowFeedback::new(pool, &self.hessian, &self.hessian.damped_diagonal(strength))
    }
}

/// The blocks of all the matrices of one layer.
#[derive(Default)]
pub(super) struct OutputHessians {
    pub blocks: Vec<OutputHessian>,
}

impl OutputHessians {
    /// Returns the blocks for `layer`, all zero.
    pub fn zeros(layer: &Layer) -> Self {
        let matrices = layer.dense_matrices();
        // The first matrix reads the residual stream.
        let model_width = matrices[0].columns;
        let mut blocks = Vec::new();
        for matrix in matrices {
            let block_len = if matrix.rows() > model_width {
                TALL_MATRIX_BLOCK_LEN
            } else {
                matrix.rows()
            };
            for rows in split_range(matrix.first_row..matrix.first_row + matrix.rows(), block_len) {
                blocks.push(OutputHessian {
                    name: matrix.name.clone(),
                    hessian: Hessian::zeros(rows.len()),
                    rows,
                    tokens: 0,
                });
            }
        }
        Self { blocks }
    }

    /// Saves the blocks of layer number `index`, until that layer is rounded.
    pub fn save(&mut self, journal: &mut Journal, index: usize) -> Result<()> {
        journal.save_output_hessians(index, &self.buffers_mut())
    }

    /// Reads the blocks that were saved for `layer`, which has the number `index`.
    pub fn load(journal: &Journal, index: usize, layer: &Layer) -> Result<Self> {
        let mut hessians = Self::zeros(layer);
        journal.output_hessians(index)?.fill(hessians.buffers_mut())?;
        Ok(hessians)
    }

    /// The contents of all blocks as raw bytes, in the order in which the journal stores them.
    fn buffers_mut(&mut self) -> Vec<&mut [u8]> {
        let mut buffers = Vec::new();
        for block in &mut self.blocks {
            buffers.push(bytemuck::bytes_of_mut(&mut block.tokens));
            buffers.extend(block.hessian.buffers_mut());
        }
        buffers
    }

    /// Whether `matrix` has any blocks. Experts and routers have none.
    pub fn covers(&self, matrix: &Linear) -> bool {
        self.blocks.iter().any(|block| block.name == matrix.name)
    }

    /// Adds some tokens' gradients of the output of `matrix`, [tokens, rows], each times its entry of `token_weights`.
    pub fn add(&mut self, pool: &Pool, matrix: &Linear, gradients: &Rows, token_weights: &[f32]) {
        let all_rows = matrix.first_row..matrix.first_row + matrix.rows();
        for block in &mut self.blocks {
            if block.name == matrix.name && all_rows.contains(&block.rows.start) {
                let columns = block.rows.start - all_rows.start..block.rows.end - all_rows.start;
                block.hessian.add(
                    pool,
                    gradients.view().part(0..gradients.count(), columns),
                    token_weights,
                );
                block.tokens += gradients.count() as u64;
            }
        }
    }

    /// The blocks of `matrix`. They cover all its rows, unless there are none.
    pub fn of_matrix(&self, matrix: &PlannedMatrix) -> Vec<&OutputHessian> {
        let is_inside =
            |block: &&OutputHessian| block.name == matrix.tensor.name && matrix.rows.contains(&block.rows.start);
        self.blocks.iter().filter(is_inside).collect()
    }
}

/// The length of each token's gradient, with the factor that clips it.
pub(super) struct Clipping {
    pub lengths: Vec<f32>,
    pub factors: Vec<f32>,
}

impl Clipping {
    /// Measures `gradients`, which are [tokens, rows] for at least one token.
    pub fn of(pool: &Pool, gradients: &Rows) -> Self {
        let lengths = pool.map(gradients.rows(), |row| Isa::best().dot(row, row).sqrt());
        let rank = (CLIPPING_QUANTILE * (lengths.len() - 1) as f32) as usize;
        let limit = *lengths.clone().select_nth_unstable_by(rank, f32::total_cmp).1;
        let factors = lengths
            .iter()
            .map(|&length| if length > limit { limit / length } else { 1.0 });
        Self {
            factors: factors.collect(),
            lengths,
        }
    }
}
