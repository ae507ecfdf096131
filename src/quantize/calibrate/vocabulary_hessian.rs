//! Accumulates the Hessian of the model's KL divergence with respect to a row of the token embedding, or of the output
//! matrix.
//!
//! These have a row w for each token of the vocabulary, whose error e is proportional to the row's length. Each use of
//! the row does its own damage:
//!
//! - In the output matrix, e moves one logit by `e·h`, where h is the final hidden state. That adds `½·g²·(e·h)²`, where
//!   g is the logit's gradient. So each h enters the Hessian with the weight `Σ g²·|w|²`, summed over its logits.
//! - In the embedding, e is added to the residual stream. That adds `½·(e·d)²`, where d is the gradient there. So each d
//!   enters with the weight `|w|²`.
//!
//! An embedding that is tied to the output matrix has both uses, and its Hessian is the sum.

use ggmill_kernels::Isa;

use super::hessian::Hessian;
use super::journal::Journal;
use super::output_hessian::Clipping;
use crate::common::error::Result;
use crate::ops::{Pool, Rows};

pub(super) struct VocabularyHessian {
    pub hessian: Hessian,
    /// The number of tokens that it has been accumulated over, counted once for each use.
    uses: u64,
}

impl VocabularyHessian {
    pub fn zeros(width: usize) -> Self {
        Self {
            hessian: Hessian::zeros(width),
            uses: 0,
        }
    }

    pub fn uses(&self) -> usize {
        self.uses as usize
    }

    /// Adds some tokens' final `hidden` states, each with the `Σ g²·|w|²` of its logits.
    pub fn add_outputs(&mut self, pool: &Pool, hidden: &Rows, logit_energies: &[f32]) {
        let token_weights: Vec<f32> = logit_energies.iter().copied().map(f32::sqrt).collect();
        self.hessian.add(pool, hidden.view(), &token_weights);
        self.uses += hidden.count() as u64;
    }

    /// Adds the `gradients` of some tokens' `embeddings`.
    pub fn add_lookups(&mut self, pool: &Pool, embeddings: &Rows, gradients: &Rows) {
        let mut token_weights = Clipping::of(pool, gradients).factors;
        for (weight, x) in token_weights.iter_mut().zip(embeddings.rows()) {
            *weight *= Isa::best().dot(x, x).sqrt();
        }
        self.hessian.add(pool, gradients.view(), &token_weights);
        self.uses += gradients.count() as u64;
    }

    /// Saves this as the embedding's Hessian.
    pub fn save(&mut self, journal: &mut Journal) -> Result<()> {
        journal.save_embedding_hessian(&self.buffers_mut())
    }

    /// Reads the Hessian that was saved for an embedding of this `width`.
    pub fn load(journal: &Journal, width: usize) -> Result<Self> {
        let mut loaded = Self::zeros(width);
        journal.embedding_hessian()?.fill(loaded.buffers_mut())?;
        Ok(loaded)
    }

    fn buffers_mut(&mut self) -> Vec<&mut [u8]> {
        let uses = bytemuck::bytes_of_mut(&mut self.uses);
        std::iter::once(uses).chain(self.hessian.buffers_mut()).collect()
    }
}
