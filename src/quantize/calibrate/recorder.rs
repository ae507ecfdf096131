//! Follows the backward pass, and saves in the journal the Hessians that rounding will need: those of each layer's
//! outputs (`output_hessian.rs`), and that of the token embedding (`vocabulary_hessian.rs`).

use super::fisher_loss::FisherLoss;
use super::journal::Journal;
use super::output_hessian::{Clipping, OutputHessians};
use super::vocabulary_hessian::VocabularyHessian;
use crate::common::error::Result;
use crate::engine::{GradientObserver, Layer, LayerObserver, Product, StreamedModel};
use crate::ops::{Pool, Rows};
use crate::tokenizer::Token;

pub(super) struct Recorder<'a> {
    pool: &'a Pool,
    /// A dry run has no journal, and saves nothing.
    pub journal: Option<&'a mut Journal>,
    loss: FisherLoss<'a>,
    /// The Hessians of the layer that the backward pass is in.
    pub layer: OutputHessians,
    pub embedding: VocabularyHessian,
}

impl<'a> Recorder<'a> {
    /// `seed` is for drawing the labels of the loss.
    pub fn new(pool: &'a Pool, original: &'a StreamedModel, seed: u64, journal: Option<&'a mut Journal>) -> Self {
        Self {
            pool,
            journal,
            loss: FisherLoss {
                pool,
                original,
                random: fastrand::Rng::with_seed(seed),
            },
            layer: OutputHessians::default(),
            embedding: VocabularyHessian::zeros(original.model.hyperparameters.width),
        }
    }

    /// Adds the final `hidden` states of `sequences`, and returns what [`FisherLoss::gradient`] gives for them.
    pub fn record_outputs(&mut self, sequences: &[Vec<Token>], hidden: &Rows) -> (Rows, Vec<f32>) {
        let (gradient, logit_energies) = self.loss.gradient(sequences, hidden);
        if self.loss.original.model.is_tied() {
            self.embedding.add_outputs(self.pool, hidden, &logit_energies);
        }
        (gradient, logit_energies)
    }

    /// Adds the gradients of `product`, and returns how they were clipped, or `None` if its matrix gets no Hessian.
    pub fn record(&mut self, product: &Product) -> Option<Clipping> {
        if !self.layer.covers(product.matrix) {
            return None;
        }
        let clipping = Clipping::of(self.pool, product.d_output);
        self.layer
            .add(self.pool, product.matrix, product.d_output, &clipping.factors);
        Some(clipping)
    }
}

impl GradientObserver for Recorder<'_> {
    fn observe(&mut self, _input: &Rows, products: &[Product]) {
        for product in products {
            self.record(product);
        }
    }
}

impl LayerObserver for Recorder<'_> {
    fn loss_gradient(&mut self, sequences: &[Vec<Token>], hidden: &Rows) -> Rows {
        let (gradient, _) = self.record_outputs(sequences, hidden);
        gradient
    }

    fn begin_layer(&mut self, layer: &Layer) {
        self.layer = OutputHessians::zeros(layer);
    }

    fn observe_embeddings(&mut self, embeddings: &Rows, gradients: &Rows) {
        self.embedding.add_lookups(self.pool, embeddings, gradients);
    }

    fn end_layer(&mut self, index: usize) -> Result<()> {
        let mut finished = std::mem::take(&mut self.layer);
        let Some(journal) = &mut self.journal else {
            return Ok(());
        };
        finished.save(journal, index)?;
        if index == 0 {
            self.embedding.save(journal)?;
        }
        Ok(())
    }
}
