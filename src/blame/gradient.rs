//! Estimates the KL divergence that restoring each of the layers' matrices would remove, by one backward pass.
//!
//! Let ∇ be the gradient of the divergence with respect to a matrix of the quantized model, and E that matrix's error.
//! Near the base, the divergence is a quadratic form of all the errors together, so the shares
//!
//! ```text
//! ½·⟨∇, E⟩ = ½·Σₜ gₜᵀ·E·xₜ        with xₜ for the input of token t, and gₜ for the gradient at the output
//! ```
//!
//! add up to all of it. A share is what the matrix's error would cause alone, and half of what it causes together with the
//! others. Restoring the matrix removes the other half of that too, which is small unless errors cancel by design, as they
//! do after calibration.

use std::collections::HashMap;

use ggmill_kernels::Isa;

use super::pair::TensorPair;
use super::reference::{LOGITS_BATCH_LEN, Reference, predicting_positions};
use crate::common::error::Result;
use crate::common::progress::Progress;
use crate::common::ranges::split_range;
use crate::engine::{
    GradientObserver, Layer, LayerObserver, ModelBackprop, Product, StreamedModel, packed_difference, packed_transpose,
};
use crate::ops::{Linear, Rows, Softmax};
use crate::source::Source;
use crate::tokenizer::Token;

/// A backward pass takes sequences until it has this many tokens, which bounds its temporary file.
const TOKENS_PER_PASS: usize = 8192;
/// The output matrix is transposed in parts of this many rows, so that it is never held in floats.
const VOCABULARY_PART_LEN: usize = 4096;

/// Returns the share in the mean KL divergence of each of `tensors` that is a matrix of a layer of `model`, by its name.
pub(super) fn shares(
    model: &Source,
    tensors: &[TensorPair],
    reference: &Reference,
    progress: &dyn Progress,
) -> Result<HashMap<String, f64>> {
    let streamed = StreamedModel::new(model)?;
    let output = streamed.output_tensor();
    let parts = split_range(0..output.row_count(), VOCABULARY_PART_LEN);
    let mut attributor = Attributor {
        streamed: &streamed,
        reference,
        tensors: tensors.iter().map(|pair| (&*pair.current.name, *pair)).collect(),
        output_transposes: parts.map(|rows| packed_transpose(output, rows)).collect(),
        next_sequence: 0,
        errors: HashMap::new(),
        sums: HashMap::new(),
    };
    let mut sequences = Vec::new();
    for (index, sequence) in reference.sequences.iter().enumerate() {
        sequences.push(sequence.tokens.clone());
        let is_last = index + 1 == reference.sequences.len();
        if is_last || sequences.iter().map(Vec::len).sum::<usize>() >= TOKENS_PER_PASS {
            let backprop = ModelBackprop {
                pool: &reference.pool,
                streamed: &streamed,
                sequences: &std::mem::take(&mut sequences),
                scratch_folder: &std::env::temp_dir(),
            };
            backprop.run(&mut attributor, "Backward pass", progress)?;
        }
    }
    let unit = 0.5 / reference.scored_tokens() as f64;
    Ok(attributor
        .sums
        .into_iter()
        .map(|(name, sum)| (name, unit * sum))
        .collect())
}

/// Follows the backward pass, and sums `gᵀ·E·x` for each tensor.
struct Attributor<'a> {
    streamed: &'a StreamedModel<'a>,
    reference: &'a Reference<'a>,
    /// The tensors whose shares are wanted, by their names.
    tensors: HashMap<&'a str, TensorPair<'a>>,
    /// The transpose of each part of the model's output matrix.
    output_transposes: Vec<Linear>,
    /// The index among the reference's sequences of the next one whose loss is asked for.
    next_sequence: usize,
    /// The error E of each of the current layer's matrices, by the name of its tensor and its first row there.
    errors: HashMap<(String, usize), Linear>,
    sums: HashMap<String, f64>,
}

impl Attributor<'_> {
    /// Returns the gradient of the summed KL divergence with respect to the model's final `states`.
    fn state_gradient(&self, states: &Rows, base_states: &Rows) -> Rows {
        let (pool, model) = (&self.reference.pool, &self.streamed.model);
        let hyperparameters = &model.hyperparameters;
        let base_logits = self.reference.base.logits(pool, base_states);
        // The gradient of a logit is the model's probability minus the base's.
        let mut d_logits = model.logits(pool, states);
        d_logits.update(pool, |token, logits| {
            let (own, base) = (Softmax::of(logits), Softmax::of(base_logits.row(token)));
            let (own_unit, base_unit) = (own.sum.recip() as f32, base.sum.recip() as f32);
            for ((logit, q), p) in logits.iter_mut().zip(own.exponentials).zip(base.exponentials) {
                // The derivative of the soft cap, `cap·tanh(z/cap)`, can be read from its result.
                let cap_slope = hyperparameters
                    .logit_cap
                    .map_or(1.0, |cap| 1.0 - (*logit / cap).powi(2));
                *logit = (q * own_unit - p * base_unit) * cap_slope * hyperparameters.logit_scale;
            }
        });
        let mut gradient = Rows::zeros(states.count(), states.width());
        for (part, transpose) in split_range(0..d_logits.width(), VOCABULARY_PART_LEN).zip(&self.output_transposes) {
            let d_part = Rows::from_view(d_logits.view().part(0..states.count(), part));
            gradient.add(pool, &transpose.apply(pool, &d_part));
        }
        gradient
    }
}

impl GradientObserver for Attributor<'_> {
    fn observe(&mut self, input: &Rows, products: &[Product]) {
        let pool = &self.reference.pool;
        for Product { matrix, d_output, .. } in products {
            if let Some(error) = self.errors.get(&(matrix.name.clone(), matrix.first_row)) {
                let changes = error.apply(pool, input);
                let terms = pool.map(changes.rows().zip(d_output.rows()), |(change, g)| {
                    Isa::best().dot(change, g)
                });
                *self.sums.entry(matrix.name.clone()).or_default() += terms.into_iter().map(f64::from).sum::<f64>();
            }
        }
    }
}

impl LayerObserver for Attributor<'_> {
    fn loss_gradient(&mut self, sequences: &[Vec<Token>], hidden: &Rows) -> Rows {
        let mut gradient = Rows::zeros(hidden.count(), hidden.width());
        let mut start = 0;
        for (index, tokens) in (self.next_sequence..).zip(sequences) {
            let positions = predicting_positions(self.reference.sequences[index]);
            for batch in split_range(0..positions.len(), LOGITS_BATCH_LEN) {
                let rows = positions[batch.clone()].iter().map(|position| start + position);
                let base_states = self.reference.states[index].select(batch);
                let part = self.state_gradient(&hidden.select(rows.clone()), &base_states);
                for (row, values) in rows.zip(part.rows()) {
                    gradient.row_mut(row).copy_from_slice(values);
                }
            }
            start += tokens.len();
        }
        self.next_sequence += sequences.len();
        gradient
    }

    fn begin_layer(&mut self, layer: &Layer) {
        for matrix in layer.matrices() {
            if let Some(pair) = self.tensors.get(&*matrix.name) {
                let rows = matrix.first_row..matrix.first_row + matrix.rows();
                let error = packed_difference(pair.current, pair.original, rows);
                self.errors.insert((matrix.name.clone(), matrix.first_row), error);
            }
        }
    }

    fn end_layer(&mut self, _index: usize) -> Result<()> {
        self.errors.clear();
        Ok(())
    }
}
