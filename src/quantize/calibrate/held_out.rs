//! Measures the KL divergence of quantized models from the original, on samples that calibration does not use.
//!
//! The pipeline measures each output before and after calibration, and keeps the calibrated one only if it is better.
//!
//! A session holds one sequence's tokens and its states, which are each layer's KV cache or recurrent state.

use crate::common::error::Result;
use crate::engine::{SequenceInput, StreamedModel};
use crate::evaluate::{self, Estimate};
use crate::ops::{Pool, Rows};
use crate::quantize::samples::SAMPLE_LEN;
use crate::tokenizer::Token;

/// Compares models with the original on fixed samples. The original's layers are run only once, when this is created.
pub(super) struct HeldOutEvaluator<'a> {
    pool: &'a Pool,
    original: &'a StreamedModel<'a>,
    /// The held-out samples, each of [`SAMPLE_LEN`] tokens.
    samples: &'a [Vec<Token>],
    /// The original's final hidden states, [scored tokens, model width]. They are far smaller than its logits.
    original_states: Rows,
}

impl<'a> HeldOutEvaluator<'a> {
    pub fn new(pool: &'a Pool, original: &'a StreamedModel, samples: &'a [Vec<Token>]) -> Result<Self> {
        Ok(Self {
            pool,
            original,
            samples,
            original_states: final_hidden_states(pool, original, samples)?,
        })
    }

    /// The number of next-token predictions that each divergence is averaged over.
    pub fn scored_tokens(&self) -> usize {
        self.original_states.count()
    }

    /// Returns the mean KL divergence of each of `models` from the original.
    pub fn divergences(&self, models: &[StreamedModel]) -> Result<Vec<Estimate>> {
        // `score_states` compares every model with the first one.
        let mut states = vec![(&self.original.model, self.original_states.clone())];
        for streamed in models {
            states.push((&streamed.model, final_hidden_states(self.pool, streamed, self.samples)?));
        }
        let mut next_tokens = Vec::new();
        for sample in self.samples {
            next_tokens.extend_from_slice(&sample[1..SAMPLE_LEN]);
        }
        let mut scores = vec![Vec::new(); states.len()];
        evaluate::score_states(self.pool, &states, &next_tokens, &mut scores)?;

        // Scoring paged in each model's output matrix, which is not needed again soon.
        for streamed in models {
            // `None` selects the tensors outside the layers.
            streamed.source.release(None);
        }
        // `None` selects the tensors outside the layers.
        self.original.source.release(None);

        let mut divergences = Vec::new();
        for token_scores in &scores[1..] {
            divergences.push(Estimate::mean_of(token_scores.iter().map(|score| score.divergence)));
        }
        Ok(divergences)
    }
}

/// Runs `model` on all but the last token of each sample, with one layer in memory at a time. Returns the hidden states
/// that the output matrix reads, [scored tokens, model width].
fn final_hidden_states(pool: &Pool, model: &StreamedModel, samples: &[Vec<Token>]) -> Result<Rows> {
    let mut sessions = model.sessions(samples)?;
    let sequences = sessions.iter_mut().zip(samples).map(|(session, tokens)| SequenceInput {
        session,
        tokens: &tokens[..SAMPLE_LEN - 1],
        output_count: SAMPLE_LEN - 1,
    });
    let resident_bytes = 0;
    Ok(model
        .cache_layers(resident_bytes)
        .forward_batch(pool, sequences.collect()))
}
