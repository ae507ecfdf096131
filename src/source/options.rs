//! How a [`Source`](super::Source) is opened.

use std::path::PathBuf;
use std::str::FromStr;

use crate::common::error::{Error, Result};
use crate::tokenizer::pre_tokenizer::Rule;

/// How much of a model on the Hub is downloaded when it is opened. A job fetches whatever else it needs, after it has
/// checked its options and outputs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Needs {
    /// All of its weights.
    #[default]
    Weights,
    /// The weights of its adapters, but only the headers of their base.
    Adapter,
    /// Only its settings, its tokenizer and the headers of its weights.
    Headers,
}

/// One of the rules by which llama.cpp splits a text before BPE. It is parsed from a name such as `llama-bpe`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PreTokenizer(pub(in crate::source) &'static str);

impl FromStr for PreTokenizer {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let rule = Rule::named(name).map_err(Error::Request)?;
        Ok(Self(rule.names[0]))
    }
}

/// The options of [`Source::open_with`](super::Source::open_with).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SourceOptions {
    /// How much to download now.
    pub needs: Needs,
    /// LoRA adapters to apply, each with the scale of its changes: PEFT folders, GGUF adapters or Hub names.
    pub adapters: Vec<(PathBuf, f32)>,
    /// If the source is an adapter, the model to apply it to. By default, the one that the adapter names.
    pub base_model: Option<PathBuf>,
    /// The pre-tokenizer of a checkpoint whose own is not recognised.
    pub pre_tokenizer: Option<PreTokenizer>,
    /// Leaves out a checkpoint's added tokens that have no row in its embedding.
    pub drop_extra_tokens: bool,
    /// If a folder holds both weights and an adapter, takes the weights as they are and leaves the adapter out.
    pub already_merged: bool,
    /// Opens a checkpoint even if its GGUF vocabulary gives plain English other ids than its own tokenizer does.
    pub allow_tokenizer_mismatch: bool,
}
