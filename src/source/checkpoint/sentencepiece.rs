//! Reads SentencePiece's tokenizer.model, which is a `ModelProto` message in protobuf's encoding.
//!
//! Only the fields that conversion needs are declared, with their tags from `sentencepiece_model.proto`. SentencePiece
//! calls a token a piece, and a piece's index is its token id.

use std::path::Path;

use prost::Message;

use super::tokenizer_check::{Differences, quoted};
use crate::common::error::{Error, IoContext, Result};
use crate::common::text;

/// The limit on the file's size. Gemma's, with 262,144 pieces, is under 5 MB. A decoded piece takes up to twenty times
/// the bytes that it has in the file, so this bounds the memory too.
const MAX_FILE_BYTES: usize = 16 << 20;
/// The value of `model_type` for a BPE model.
const MODEL_TYPE_BPE: u32 = 2;

/// One token of the vocabulary.
#[derive(Message)]
pub(super) struct Piece {
    #[prost(string, tag = "1")]
    pub text: String,
    /// In a BPE model, the pair that merges into the piece with the highest score is merged first.
    #[prost(float, tag = "2")]
    pub score: f32,
    /// The piece's type, which is numbered as GGUF's token types are. A piece without one is a normal token.
    #[prost(uint32, optional, tag = "3")]
    pub kind: Option<u32>,
}

/// The settings that the model was trained with.
#[derive(Message)]
struct TrainerSpec {
    /// The tokenization algorithm. A model without this field is a unigram model.
    #[prost(uint32, optional, tag = "3")]
    model_type: Option<u32>,
}

/// How a text is normalized before it is tokenized.
#[derive(Message)]
struct NormalizerSpec {
    /// The name of the rule, such as "identity" or "nmt_nfkc". One that ends in `_cf` also folds case.
    #[prost(string, tag = "1")]
    name: String,
    /// The rule's replacements in compiled form. It is empty if the rule replaces nothing.
    #[prost(bytes = "vec", tag = "2")]
    precompiled_charsmap: Vec<u8>,
    /// Whether a space is put before the text. The default is true.
    #[prost(bool, optional, tag = "3")]
    add_dummy_prefix: Option<bool>,
    /// Whether a run of spaces is shortened to one. The default is true.
    #[prost(bool, optional, tag = "4")]
    remove_extra_whitespaces: Option<bool>,
}

/// A SentencePiece model.
#[derive(Message)]
pub(super) struct SentencePiece {
    #[prost(message, repeated, tag = "1")]
    pub pieces: Vec<Piece>,
    #[prost(message, optional, tag = "2")]
    trainer_spec: Option<TrainerSpec>,
    #[prost(message, optional, tag = "3")]
    normalizer_spec: Option<NormalizerSpec>,
}

impl SentencePiece {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).io_context("read", path)?;
        if bytes.len() > MAX_FILE_BYTES {
            let limit = text::size(MAX_FILE_BYTES as u64);
            return Err(Error::file(path, format!("larger than the limit of {limit}")));
        }
        let model = match Self::decode(&bytes[..]) {
            Ok(model) if !model.pieces.is_empty() => model,
            _ => {
                let problem = format!("not a SentencePiece model: {}", text::describe_start(&bytes));
                return Err(Error::file(path, problem));
            }
        };
        if model.pieces.len() > text::MAX_JSON_VALUES {
            return Err(Error::file(path, text::too_many_values(text::MAX_JSON_VALUES)));
        }
        Ok(model)
    }

    /// Returns the ways in which a GGUF vocabulary will tokenize differently from this model. ggmill cannot run a
    /// SentencePiece model to compare the two, so this goes by its settings.
    pub fn differences_from_gguf(&self) -> Differences {
        let mut differences = Differences::default();
        if let Some(trainer) = &self.trainer_spec
            && trainer.model_type != Some(MODEL_TYPE_BPE)
        {
            differences.set_english_mismatch("the original is not a BPE model".into());
        }
        let Some(normalizer) = &self.normalizer_spec else {
            return differences;
        };
        if normalizer.name.ends_with("_cf") {
            differences.set_english_mismatch("the original folds upper case into lower".into());
        }
        if !normalizer.precompiled_charsmap.is_empty() {
            differences.add_kind(format!(
                "text that the original's normalizer changes ({})",
                quoted(&normalizer.name)
            ));
        }
        if normalizer.remove_extra_whitespaces.unwrap_or(true) {
            differences.add_kind("runs of spaces, which the original shortens".into());
        }
        differences
    }

    /// Whether the model puts a space before a text.
    pub fn adds_prefix_space(&self) -> bool {
        self.normalizer_spec
            .as_ref()
            .and_then(|normalizer| normalizer.add_dummy_prefix)
            .unwrap_or(true)
    }
}
