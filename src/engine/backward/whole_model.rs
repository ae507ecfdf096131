//! Runs a model forward over some tokens, and then takes a gradient back through it, one layer at a time.
//!
//! The residual stream before each step waits in a temporary file, so memory does not grow with the number of layers.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;

use ggmill_kernels::{Float, Isa};

use super::{BackwardPass, DifferentiableLayer, GradientObserver};
use crate::common::error::{IoContext, Result};
use crate::common::progress::{Progress, Unit};
use crate::engine::{Layer, NoObserver, StreamedModel};
use crate::ops::{Pool, Rows};
use crate::sys::atomic;
use crate::tokenizer::Token;

/// Sequences go through a layer in batches that end once they have this many tokens, which bounds the memory of a step.
const TOKENS_PER_BATCH: usize = 2048;

/// Defines the loss, and collects statistics of its gradients in each layer.
pub(crate) trait LayerObserver: GradientObserver {
    /// Returns the gradient of the loss with respect to the final `hidden` states of `sequences`. It is called for each
    /// batch of the sequences in turn, before any layer.
    fn loss_gradient(&mut self, sequences: &[Vec<Token>], hidden: &Rows) -> Rows;
    /// Is called before the first gradient of `layer`. The layers come from the last to the first.
    fn begin_layer(&mut self, layer: &Layer);
    /// Is called with some tokens' `embeddings` and their `gradients`, before the end of layer 0.
    fn observe_embeddings(&mut self, _embeddings: &Rows, _gradients: &Rows) {}
    /// Is called after the last gradient of layer `index`.
    fn end_layer(&mut self, index: usize) -> Result<()>;
}

/// The inputs of a backward pass through a whole model.
pub(crate) struct ModelBackprop<'a> {
    pub pool: &'a Pool,
    pub streamed: &'a StreamedModel<'a>,
    pub sequences: &'a [Vec<Token>],
    /// The folder for the temporary file.
    pub scratch_folder: &'a Path,
}

impl ModelBackprop<'_> {
    /// Shows `observer` the gradients of every layer. `stage` names the work in the progress display.
    pub fn run(&self, observer: &mut dyn LayerObserver, stage: &str, progress: &dyn Progress) -> Result<()> {
        let (streamed, layer_count) = (self.streamed, self.streamed.layer_count());
        // Most layers have two steps, each of which saves the residual stream in two bytes for each number.
        let floats = self.sequences.iter().map(Vec::len).sum::<usize>() * streamed.model.hyperparameters.width;
        atomic::check_free_space(
            &self.scratch_folder.join("activations"),
            (4 * layer_count * floats) as u64,
        )?;

        let batches = into_batches(self.sequences);
        let mut sessions = Vec::new();
        for batch in &batches {
            sessions.push(streamed.sessions(batch)?);
        }
        let mut passes = Vec::new();
        for (batch, sessions) in batches.iter().zip(&mut sessions) {
            passes.push(streamed.begin(self.pool, sessions, batch));
        }
        // `None` selects the tensors outside the layers.
        streamed.source.release(None);

        // Going back through a layer takes about three times as long as going forward.
        const BACKWARD_STEPS: u64 = 3;
        progress.begin(stage, (1 + BACKWARD_STEPS) * layer_count as u64, Unit::Steps);
        let mut checkpoints = CheckpointStack::new(self.scratch_folder)?;
        for index in 0..layer_count {
            let layer = streamed.packed_layer(index);
            for pass in &mut passes {
                for &step in layer.steps() {
                    checkpoints.push(pass.residual())?;
                    pass.step(&layer, step, &mut NoObserver);
                }
                pass.release_unshared_state(index);
            }
            streamed.source.release(Some(index));
            progress.step(1)?;
        }

        let mut backward_passes = Vec::new();
        for (pass, batch) in passes.into_iter().zip(&batches) {
            backward_passes.push(BackwardPass::begin(pass, |hidden| {
                observer.loss_gradient(batch, hidden)
            }));
            progress.step(0)?;
        }
        streamed.source.release(None);

        for index in (0..layer_count).rev() {
            let layer = DifferentiableLayer::new(streamed.source, streamed.packed_layer(index));
            observer.begin_layer(&layer.layer);
            for pass in backward_passes.iter_mut().rev() {
                for (position, &step) in layer.layer.steps().iter().enumerate().rev() {
                    let residual = checkpoints.pop(pass.gradient().count(), pass.gradient().width())?;
                    pass.step(&layer, step, &residual, observer)?;
                    if index == 0 && position == 0 {
                        observer.observe_embeddings(&residual, pass.gradient());
                    }
                }
            }
            drop(layer);
            observer.end_layer(index)?;
            streamed.source.release(Some(index));
            progress.step(BACKWARD_STEPS)?;
            progress.milestone(&format!("went back through layer {} of {layer_count}", index + 1));
        }
        progress.end();
        Ok(())
    }
}

/// Divides `sequences` into runs that each have about [`TOKENS_PER_BATCH`] tokens.
fn into_batches(mut sequences: &[Vec<Token>]) -> Vec<&[Vec<Token>]> {
    let mut batches = Vec::new();
    while !sequences.is_empty() {
        let (mut count, mut tokens) = (0, 0);
        while count < sequences.len() && tokens < TOKENS_PER_BATCH {
            tokens += sequences[count].len();
            count += 1;
        }
        let (batch, rest) = sequences.split_at(count);
        batches.push(batch);
        sequences = rest;
    }
    batches
}

/// A stack of activations in a file that has no name, and so disappears however the process ends. They are stored in
/// BF16, which is exact enough for the statistics that are taken of the gradients.
struct CheckpointStack<'a> {
    file: File,
    /// The folder that error messages name.
    folder: &'a Path,
    /// The number of bytes on the stack.
    len: u64,
}

impl<'a> CheckpointStack<'a> {
    fn new(folder: &'a Path) -> Result<Self> {
        let file = tempfile::tempfile_in(folder).io_context("create a temporary file in", folder)?;
        Ok(Self { file, folder, len: 0 })
    }

    /// Adds `activations` to the stack. All pushes must come before the first pop.
    fn push(&mut self, activations: &Rows) -> Result<()> {
        let mut bytes = vec![0; 2 * activations.len()];
        Float::BF16.encode(Isa::best(), activations, &mut bytes);
        self.len += bytes.len() as u64;
        self.file
            .write_all(&bytes)
            .io_context("write a temporary file in", self.folder)
    }

    /// Removes the newest activations, which have the shape [count, width].
    fn pop(&mut self, count: usize, width: usize) -> Result<Rows> {
        let mut bytes = vec![0; 2 * count * width];
        self.len -= bytes.len() as u64;
        let mut read_and_remove = || {
            self.file.seek(SeekFrom::Start(self.len))?;
            self.file.read_exact(&mut bytes)?;
            self.file.set_len(self.len)
        };
        read_and_remove().io_context("read a temporary file in", self.folder)?;
        let mut activations = Rows::scratch(count, width);
        Float::BF16.decode(Isa::best(), &bytes, &mut activations);
        Ok(activations)
    }
}
