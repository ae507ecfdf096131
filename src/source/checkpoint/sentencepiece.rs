//! The fields of SentencePiece's tokenizer.model that conversion needs.

use std::path::Path;

use prost::Message;

use super::probe::{Differences, quoted};
use crate::common::error::{Error, IoContext, Result};
use crate::common::text;

/// Gemma's, with 262,144 pieces, has under 5 MB. A decoded piece takes up to twenty times the bytes that it has in the file.
const MAX_FILE: usize = 16 << 20;
/// SentencePiece's number for this type of model.
const BPE: u32 = 2;

#[derive(Message)]
pub(super) struct Piece {
    #[prost(string, tag = "1")]
    pub text: String,
    #[prost(float, tag = "2")]
    pub score: f32,
    /// Numbered as GGUF's token types are. Absent means normal.
    #[prost(uint32, optional, tag = "3")]
    pub kind: Option<u32>,
}

#[derive(Message)]
struct Trainer {
    /// Absent means a unigram model.
    #[prost(uint32, optional, tag = "3")]
    model_type: Option<u32>,
}

#[derive(Message)]
struct Normalizer {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(bytes = "vec", tag = "2")]
    precompiled_charsmap: Vec<u8>,
    #[prost(bool, optional, tag = "3")]
    add_dummy_prefix: Option<bool>,
    /// Absent means true.
    #[prost(bool, optional, tag = "4")]
    remove_extra_whitespaces: Option<bool>,
}

#[derive(Message)]
pub(super) struct SentencePiece {
    #[prost(message, repeated, tag = "1")]
    pub pieces: Vec<Piece>,
    #[prost(message, optional, tag = "2")]
    trainer: Option<Trainer>,
    #[prost(message, optional, tag = "3")]
    normalizer: Option<Normalizer>,
}

impl SentencePiece {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).io_context("read", path)?;
        if bytes.len() > MAX_FILE {
            let limit = text::size(MAX_FILE as u64);
            return Err(Error::file(path, format!("larger than the limit of {limit}")));
        }
        match Self::decode(&bytes[..]) {
            Ok(model) if model.pieces.len() > text::MAX_JSON_VALUES => {
                Err(Error::file(path, text::too_many_values(text::MAX_JSON_VALUES)))
            }
            Ok(model) if !model.pieces.is_empty() => Ok(model),
            _ => Err(Error::file(
                path,
                format!("not a SentencePiece model: {}", text::describe_start(&bytes)),
            )),
        }
    }

    /// What GGUF loses of this model. Nothing here can run it, so its settings have to tell.
    pub fn differences(&self) -> Differences {
        let mut differences = Differences::default();
        if self
            .trainer
            .as_ref()
            .is_some_and(|trainer| trainer.model_type != Some(BPE))
        {
            differences.set_mismatch("the original is not a BPE model".into());
        }
        let Some(normalizer) = &self.normalizer else {
            return differences;
        };
        if normalizer.name.ends_with("_cf") {
            differences.set_mismatch("the original folds upper case into lower".into());
        }
        if !normalizer.precompiled_charsmap.is_empty() {
            let kind = format!(
                "text that the original's normalizer changes ({})",
                quoted(&normalizer.name)
            );
            differences.kinds.push(kind);
        }
        if normalizer.remove_extra_whitespaces != Some(false) {
            differences
                .kinds
                .push("runs of spaces, which the original shortens".into());
        }
        differences
    }

    pub fn prefixes_space(&self) -> bool {
        self.normalizer
            .as_ref()
            .and_then(|normalizer| normalizer.add_dummy_prefix)
            .unwrap_or(true)
    }
}
