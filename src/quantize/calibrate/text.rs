//! The tokens that calibration runs on: a built-in corpus, samples that the model writes, and the user's own text.

use super::Settings;
use crate::common::error::{InFile, Result};
use crate::engine::StreamedModel;
use crate::quantize::corpus;
use crate::quantize::samples::{self, SAMPLE_LEN};
use crate::tokenizer::{Controls, Token, Tokenizer};

const SEQUENCE_LEN: usize = 512;
/// Of the widest matrix.
const TOKENS_FOR_A_COLUMN: usize = 2;
/// The most of the tokens that come from the corpus.
const CORPUS_SHARE: f32 = 0.75;
/// Most heads rest their attention on a sequence's first token, so an error there reaches every later one.
const FIRST_TOKEN_WEIGHT: f32 = 6.0;

pub(super) struct Text {
    sequences: Vec<Vec<Token>>,
    sequence_len: usize,

    /// How many the model still has to write.
    pub sample_count: usize,
}

impl Text {
    pub fn new(original: &StreamedModel, settings: &Settings) -> Result<Self> {
        let source = original.source;
        let tokenizer = Tokenizer::new(&source.metadata).in_file(&source.path)?;
        let sequence_len = SEQUENCE_LEN.min(original.model.hyperparameters.context).max(2);
        let hyperparameters = &original.model.hyperparameters;
        let widths = hyperparameters
            .layers
            .iter()
            .map(|layer| layer.dense_width.max(layer.mixer_widths(hyperparameters.width)[1]));
        // Each expert sees only some of the tokens, so a model with experts takes the most.
        let has_experts = hyperparameters.layers.iter().any(|layer| layer.experts.is_some());
        let [least, most] = settings.tokens;
        let enough = if has_experts {
            most
        } else {
            TOKENS_FOR_A_COLUMN * widths.max().unwrap_or(0)
        };
        let wanted = enough.clamp(least, most).next_multiple_of(SAMPLE_LEN);
        let mut sequences = corpus::openings(&tokenizer, sequence_len);
        let available: usize = sequences.iter().map(Vec::len).sum();
        let from_corpus = available.min((CORPUS_SHARE * wanted as f32) as usize) / SAMPLE_LEN * SAMPLE_LEN;
        let mut left = from_corpus;
        for sequence in &mut sequences {
            sequence.truncate(left);
            left -= sequence.len();
        }
        sequences.retain(|sequence| !sequence.is_empty());

        // At most as many tokens again, taken evenly from all of it.
        let own = settings
            .text
            .as_ref()
            .map_or(Vec::new(), |text| tokenizer.encode(text, Controls::AsTokens));
        let own = Vec::from_iter(corpus::sequences(&tokenizer, &own, sequence_len));
        let count = own.len().min(wanted.div_ceil(sequence_len));
        sequences.extend((0..count).map(|index| own[index * own.len() / count].clone()));
        Ok(Self {
            sequences,
            sequence_len,
            sample_count: (wanted - from_corpus) / SAMPLE_LEN,
        })
    }

    /// With the samples.
    pub fn token_count(&self) -> usize {
        self.sample_count * SAMPLE_LEN + self.sequences.iter().map(Vec::len).sum::<usize>()
    }

    pub fn with_samples(self, samples: &[Vec<Token>]) -> Vec<Vec<Token>> {
        [samples::join(samples, self.sequence_len), self.sequences].concat()
    }
}

/// How much each token's errors matter.
pub(super) fn token_weights(sequences: &[Vec<Token>]) -> Vec<f32> {
    let positions = sequences.iter().flat_map(|sequence| 0..sequence.len());

    positions
        .map(|position| if position == 0 { FIRST_TOKEN_WEIGHT } else { 1.0 })
        .collect()
}
