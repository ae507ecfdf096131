//! Runs the original model forward over some tokens, and then takes a gradient back through it, one layer at a time.
//!
//! Near the original, the KL divergence at a position is `½·Var(Δ logit)`, over tokens drawn from the original's
//! prediction. So the loss here is a sum of the logits of tokens that are drawn in that way, with alternating signs.
//! The outer product of its gradient is, on average, the Fisher matrix, which is the Hessian of that divergence. The
//! usual loss, the cross-entropy of one drawn label, has the same average, but more noise, and needs a second product
//! with the whole output matrix.
//!
//! The residual stream before each step waits in a temporary file, so memory does not grow with the number of layers.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;

use ggmill_kernels::{Float, Isa};

use crate::common::error::{IoContext, Result};
use crate::common::progress::{Progress, Unit};
use crate::common::ranges::split_range;
use crate::engine::{BackwardPass, DifferentiableLayer, GradientObserver, Layer, NoObserver, StreamedModel};
use crate::ops::{Pool, Rows, Softmax};
use crate::sys::atomic;
use crate::tokenizer::Token;

/// Sequences go through a layer in batches that end once they have this many tokens, which bounds the memory of a step.
const TOKENS_PER_BATCH: usize = 2048;
/// The number of tokens whose logits are in memory at a time.
const TOKENS_PER_LOGIT_BATCH: usize = 256;
/// The number of labels that are drawn at each position. It must be even, so that the signs cancel.
const LABELS: usize = 16;
/// The most predictions at the start of a sequence that are left out of the loss. They are far more sensitive than later
/// ones, and count for nothing in real use.
const MAX_IGNORED_POSITIONS: usize = 16;

/// Collects statistics of the gradients in each layer.
pub(super) trait LayerObserver: GradientObserver {
    /// Is called before the first gradient of `layer`. The layers come from the last to the first.
    fn begin_layer(&mut self, layer: &Layer);
    /// Is called after the last gradient of layer `index`.
    fn end_layer(&mut self, index: usize) -> Result<()>;
    /// Is called with some tokens' final `hidden` states and their `gradients`, before any layer. Each has in `logit_energies` the sum over
    /// its logits of the squared gradient, times the squared length of that row of the output matrix.
    fn observe_outputs(&mut self, hidden: &Rows, gradients: &Rows, logit_energies: &[f32]);
    /// Is called with some tokens' `embeddings` and their `gradients`, before the end of layer 0.
    fn observe_embeddings(&mut self, embeddings: &Rows, gradients: &Rows);
}

/// The inputs of a backward pass through a whole model.
pub(super) struct Backprop<'a> {
    pub pool: &'a Pool,
    pub original: &'a StreamedModel<'a>,
    pub sequences: &'a [Vec<Token>],
    /// The seed for drawing labels.
    pub seed: u64,
    /// The folder for the temporary file.
    pub scratch_folder: &'a Path,
}

impl Backprop<'_> {
    /// Shows `observer` the gradients of every layer. `stage` names the work in the progress display.
    pub fn run(&self, observer: &mut dyn LayerObserver, stage: &str, progress: &dyn Progress) -> Result<()> {
        let (original, layer_count) = (self.original, self.original.layer_count());
        // Most layers have two steps, each of which saves the residual stream in two bytes for each number.
        let floats = self.sequences.iter().map(Vec::len).sum::<usize>() * original.model.hyperparameters.width;
        atomic::check_free_space(
            &self.scratch_folder.join("activations"),
            (4 * layer_count * floats) as u64,
        )?;

        let batches = into_batches(self.sequences);
        let mut sessions = Vec::new();
        for batch in &batches {
            sessions.push(original.sessions(batch)?);
        }
        let mut passes = Vec::new();
        for (batch, sessions) in batches.iter().zip(&mut sessions) {
            passes.push(original.begin(self.pool, sessions, batch));
        }
        // `None` selects the tensors outside the layers.
        original.source.release(None);

        // Going back through a layer takes about three times as long as going forward.
        const BACKWARD_STEPS: u64 = 3;
        progress.begin(stage, (1 + BACKWARD_STEPS) * layer_count as u64, Unit::Steps);
        let mut checkpoints = CheckpointStack::new(self.scratch_folder)?;
        for index in 0..layer_count {
            let layer = original.packed_layer(index);
            for pass in &mut passes {
                for &step in layer.steps() {
                    checkpoints.push(pass.residual())?;
                    pass.step(&layer, step, &mut NoObserver);
                }
                pass.release_unshared_state(index);
            }
            original.source.release(Some(index));
            progress.step(1)?;
        }

        let mut random = fastrand::Rng::with_seed(self.seed);
        let mut backward_passes = Vec::new();
        for (pass, batch) in passes.into_iter().zip(&batches) {
            backward_passes.push(BackwardPass::begin(pass, |hidden| {
                let (gradient, logit_energies) = self.loss_gradient(batch, hidden, &mut random);
                observer.observe_outputs(hidden, &gradient, &logit_energies);
                gradient
            }));
            progress.step(0)?;
        }
        original.source.release(None);

        for index in (0..layer_count).rev() {
            let layer = DifferentiableLayer::new(original.source, original.packed_layer(index));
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
            original.source.release(Some(index));
            progress.step(BACKWARD_STEPS)?;
            progress.milestone(&format!("went back through layer {} of {layer_count}", index + 1));
        }
        progress.end();
        Ok(())
    }

    /// Draws labels for the final `hidden` states of `sequences`, and returns the gradient of the loss with respect to
    /// those states. With it come the energies that [`LayerObserver::observe_outputs`] describes.
    fn loss_gradient(&self, sequences: &[Vec<Token>], hidden: &Rows, random: &mut fastrand::Rng) -> (Rows, Vec<f32>) {
        let model = &self.original.model;
        let hyperparameters = &model.hyperparameters;
        let output_matrix = self.original.output_tensor();
        let mut is_scored = Vec::new();
        for sequence in sequences {
            let ignored = MAX_IGNORED_POSITIONS.min(sequence.len() / 4);
            is_scored.extend((0..sequence.len()).map(|position| position >= ignored));
        }

        let mut gradient = Rows::zeros(hidden.count(), hidden.width());
        let mut energies = vec![0.0; hidden.count()];
        for tokens in split_range(0..hidden.count(), TOKENS_PER_LOGIT_BATCH) {
            let logits = model.logits(self.pool, &hidden.select(tokens.clone()));
            let results = gradient.rows_mut().zip(&mut energies).skip(tokens.start);
            let mut tasks = Vec::new();
            for (result, (logits, token)) in results.zip(logits.rows().zip(tokens)) {
                if is_scored[token] {
                    tasks.push((result, logits, random.fork()));
                }
            }
            self.pool.for_each(tasks, |((row, energy), logits, mut random)| {
                for (label, signed_count) in signed_counts(draw_labels(logits, &mut random)) {
                    // The derivative of the soft cap, `cap·tanh(z/cap)`, can be read from its result.
                    let cap_slope = hyperparameters
                        .logit_cap
                        .map_or(1.0, |cap| 1.0 - (logits[label] / cap).powi(2));
                    let factor = signed_count * cap_slope * hyperparameters.logit_scale / (LABELS as f32).sqrt();
                    let weights = output_matrix.values(label..label + 1);
                    *energy += factor * factor * Isa::best().dot(&weights, &weights);
                    for (sum, weight) in row.iter_mut().zip(weights) {
                        *sum += factor * weight;
                    }
                }
            });
        }
        (gradient, energies)
    }
}

/// Gives `labels` alternating signs, and returns the sum of the signs of each different one.
fn signed_counts(labels: [usize; LABELS]) -> BTreeMap<usize, f32> {
    let mut counts = BTreeMap::new();
    for (label, sign) in labels.into_iter().zip([1.0, -1.0].into_iter().cycle()) {
        *counts.entry(label).or_default() += sign;
    }
    counts
}

/// Draws [`LABELS`] tokens independently from the softmax of `logits`.
fn draw_labels(logits: &[f32], random: &mut fastrand::Rng) -> [usize; LABELS] {
    let mut cumulative = Softmax::of(logits).exponentials;
    let mut total = 0.0;
    for odds in &mut cumulative {
        total += f64::from(*odds);
        *odds = total as f32;
    }
    std::array::from_fn(|_| {
        let threshold = (random.f64() * total) as f32;
        cumulative
            .partition_point(|&sum| sum <= threshold)
            .min(logits.len() - 1)
    })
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
/// BF16, whose error is far below the noise of the drawn labels.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_signed_sum_over_labels_has_the_variance_of_one_label() {
        let probabilities = [0.5f32, 0.0, 0.3, 0.15, 0.05];
        let changes = [1.0, 100.0, -2.0, 0.5, 4.0];
        let moment = |power: i32| -> f32 {
            probabilities
                .iter()
                .zip(changes)
                .map(|(p, x)| p * f32::powi(x, power))
                .sum()
        };
        let variance = moment(2) - moment(1).powi(2);

        const DRAWS: usize = 20_000;
        let mut random = fastrand::Rng::with_seed(0);
        let mut mean_square = 0.0;
        for _ in 0..DRAWS {
            let labels = draw_labels(&probabilities.map(f32::ln), &mut random);
            let counts = signed_counts(labels);
            let sum: f32 = counts.iter().map(|(&label, count)| count * changes[label]).sum();
            mean_square += sum * sum / (LABELS * DRAWS) as f32;
        }
        assert!(
            (mean_square / variance - 1.0).abs() < 0.04,
            "{mean_square}, not {variance}"
        );
    }
}
