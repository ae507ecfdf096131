//! The public options for opening a [`Source`](super::Source): what to download, which LoRA adapters to apply, and how
//! to treat a tokenizer that does not convert cleanly.

use std::path::PathBuf;
use std::str::FromStr;

use super::PartChoice;
use crate::common::error::{Error, Result};
use crate::tokenizer::pre_tokenizer::Rule;

/// How much of a model on the Hub is downloaded when it is opened. A job fetches whatever else it needs, after it has
/// checked its options and outputs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Needs {
    /// Download all of the weights.
    #[default]
    Weights,
    /// Download the weights of the adapters, but only the headers of their base model.
    Adapter,
    /// Download only the config, the tokenizer and the headers of the weight files.
    Headers,
}

/// One of the rules by which llama.cpp splits a text before BPE. It is parsed from a name such as `llama-bpe`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PreTokenizer(pub(in crate::source) &'static str);

impl std::fmt::Display for PreTokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.0)
    }
}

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
    /// How much of a model on the Hub to download while opening it.
    pub needs: Needs,
    /// The LoRA adapters to apply, in order. Each is a PEFT folder, a GGUF adapter or a Hub name, with the factor that
    /// its changes are multiplied by.
    pub adapters: Vec<(PathBuf, f32)>,
    /// The model to apply the source to, if the source is an adapter. The default is the model that the adapter names.
    pub base_model: Option<PathBuf>,
    /// The pre-tokenizer to use in place of the one detected in a checkpoint's tokenizer.json.
    pub pre_tokenizer: Option<PreTokenizer>,
    /// Leaves out a checkpoint's added tokens that have no row in its embedding.
    pub drop_extra_tokens: bool,
    /// If a folder holds both weights and an adapter, takes the weights as they are and leaves the adapter out.
    pub already_merged: bool,
    /// Opens a checkpoint even if its GGUF vocabulary gives plain English other ids than its own tokenizer does.
    pub allow_tokenizer_mismatch: bool,
    /// What becomes of a checkpoint's projector for pictures and sound. By default, converting and quantizing write it
    /// beside the model.
    pub mmproj: PartChoice,
    /// What becomes of a block for multi-token prediction. By default it stays in the model.
    pub mtp: PartChoice,
}
