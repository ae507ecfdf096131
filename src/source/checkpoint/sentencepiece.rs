//! The fields of SentencePiece's tokenizer.model that conversion needs.

use std::path::Path;

use prost::Message;

use crate::common::error::{Doing, Error, Result};
use crate::common::text;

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
struct Normalizer {
    #[prost(bool, optional, tag = "3")]
    add_dummy_prefix: Option<bool>,
}

#[derive(Message)]
pub(super) struct SentencePiece {
    #[prost(message, repeated, tag = "1")]
    pub pieces: Vec<Piece>,
    #[prost(message, optional, tag = "3")]
    normalizer: Option<Normalizer>,
}

impl SentencePiece {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).doing("read", path)?;
        let model = Self::decode(&bytes[..]).ok().filter(|model| !model.pieces.is_empty());
        model.ok_or_else(|| {
            Error::file(
                path,
                format!("not a SentencePiece model: {}", text::describe_start(&bytes)),
            )
        })
    }

    pub fn prefixes_space(&self) -> bool {
        self.normalizer
            .as_ref()
            .and_then(|normalizer| normalizer.add_dummy_prefix)
            .unwrap_or(true)
    }
}
