//! Chooses the tokens that calibration runs on, and how much each of them counts.
//!
//! The tokens have three sources: a corpus that is built into the program, samples that the plainly rounded model
//! generates, and any text of the user's. The pipeline first builds a [`Dataset`] to learn how many samples it has to
//! generate, and then adds them.

use super::Settings;
use crate::arch::Hyperparameters;
use crate::common::error::{InFile, Result};
use crate::dataset::CalibrationText;
use crate::engine::StreamedModel;
use crate::quantize::corpus;
use crate::quantize::samples::{self, SAMPLE_LEN};
use crate::tokenizer::{Token, Tokenizer};

/// The number of tokens in a calibration sequence, unless the model's context is shorter.
const SEQUENCE_LEN: usize = 512;
/// The largest fraction of the tokens that may come from the built-in corpus.
const MAX_CORPUS_FRACTION: f32 = 0.75;
/// The weight of a sequence's first token, where the others have 1. That token is an attention sink: most heads attend
/// to it, so an error there reaches every later token.
const FIRST_TOKEN_WEIGHT: f32 = 6.0;
/// The factor on the weights of the user's conversations. They tend to be narrow, and so crowd into a few directions of
/// each Hessian. At full weight they take precision from all other text, for little gain of their own.
const RECORD_WEIGHT: f32 = 0.5;

/// The calibration data, apart from the samples that the model has yet to generate.
pub(super) struct Dataset {
    /// The sequences from the built-in corpus, followed by those from the user's text. The backward pass reads only
    /// these, since a target size needs its results before there is a quantized model to write samples.
    pub sequences: Vec<Vec<Token>>,
    /// How many of the last sequences are the user's records, such as conversations.
    record_count: usize,
    sequence_len: usize,
    /// The number of samples, each of [`SAMPLE_LEN`] tokens, that the model must generate to complete the data.
    pub sample_count: usize,
}

impl Dataset {
    /// Tokenizes the corpus and the user's text, and takes as much of each as the model and the settings call for.
    pub fn new(original: &StreamedModel, settings: &Settings) -> Result<Self> {
        let source = original.source;
        let hyperparameters = &original.model.hyperparameters;
        let tokenizer = Tokenizer::new(&source.metadata).in_file(&source.path)?;
        let sequence_len = SEQUENCE_LEN.min(hyperparameters.context).max(2);
        let wanted_tokens = wanted_token_count(hyperparameters, settings);

        // The corpus gives a multiple of `SAMPLE_LEN` tokens, so that whole samples make up the rest.
        let mut sequences = corpus::with_conversations(&source.metadata, &tokenizer, sequence_len);
        let available: usize = sequences.iter().map(Vec::len).sum();
        let allowed = SAMPLE_LEN.max((MAX_CORPUS_FRACTION * wanted_tokens as f32) as usize);
        let corpus_tokens = available.min(allowed) / SAMPLE_LEN * SAMPLE_LEN;
        truncate_to_total(&mut sequences, corpus_tokens);

        // The user's data adds about as many tokens again, which are taken evenly from all of it.
        let mut record_count = 0;
        match &settings.text {
            Some(CalibrationText::Continuous(tokens)) => {
                let own: Vec<Vec<Token>> = corpus::sequences(&tokenizer, tokens, sequence_len).collect();
                let taken = own.len().min(wanted_tokens.div_ceil(sequence_len));
                for index in 0..taken {
                    sequences.push(own[index * own.len() / taken].clone());
                }
            }
            Some(CalibrationText::Records(records)) => {
                let mut own = records.clone();
                truncate_to_total(&mut own, wanted_tokens);
                record_count = own.len();
                sequences.extend(own);
            }
            None => {}
        }

        Ok(Self {
            sequences,
            record_count,
            sequence_len,
            sample_count: (wanted_tokens - corpus_tokens) / SAMPLE_LEN,
        })
    }

    /// The total number of calibration tokens, including the samples.
    pub fn token_count(&self) -> usize {
        self.sample_count * SAMPLE_LEN + self.sequences.iter().map(Vec::len).sum::<usize>()
    }

    /// Returns all the calibration sequences: first the generated `samples`, joined to full length, and then the others.
    /// With them comes a weight for each token, by which its activations are multiplied before they enter a Hessian.
    pub fn into_sequences(self, samples: &[Vec<Token>]) -> (Vec<Vec<Token>>, Vec<f32>) {
        let sequences = [samples::join(samples, self.sequence_len), self.sequences].concat();
        let first_record = sequences.len() - self.record_count;
        let mut weights = Vec::new();
        for (index, sequence) in sequences.iter().enumerate() {
            let factor = if index < first_record { 1.0 } else { RECORD_WEIGHT };
            for position in 0..sequence.len() {
                weights.push(factor * if position == 0 { FIRST_TOKEN_WEIGHT } else { 1.0 });
            }
        }
        (sequences, weights)
    }
}

/// The number of tokens to take from the corpus and the samples together. It is a multiple of [`SAMPLE_LEN`].
fn wanted_token_count(hyperparameters: &Hyperparameters, settings: &Settings) -> usize {
    let [min_tokens, max_tokens] = settings.tokens;
    let has_experts = hyperparameters.layers.iter().any(|layer| layer.experts.is_some());
    let enough = if has_experts {
        // Each expert sees only some of the tokens, so a model with experts takes the maximum.
        max_tokens
    } else {
        let mut most_columns = 0;
        for layer in &hyperparameters.layers {
            let [_, mixer_output_columns] = layer.mixer_widths(hyperparameters.width);
            most_columns = most_columns.max(layer.dense_width).max(mixer_output_columns);
        }
        (settings.tokens_per_column * most_columns as f32) as usize
    };
    enough.clamp(min_tokens, max_tokens).next_multiple_of(SAMPLE_LEN)
}

/// Keeps only the first `total` tokens of `sequences`, and removes the sequences that this leaves empty.
fn truncate_to_total(sequences: &mut Vec<Vec<Token>>, total: usize) {
    let mut remaining = total;
    for sequence in sequences.iter_mut() {
        sequence.truncate(remaining);
        remaining -= sequence.len();
    }
    sequences.retain(|sequence| !sequence.is_empty());
}
