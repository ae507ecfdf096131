//! Defines the options of a perplexity measurement or a validation.

use std::path::PathBuf;

use crate::arch::CacheType;

/// The text to measure on, and the thresholds that a model must meet to pass. If neither `text` nor `files` is given, a
/// built-in text of a few thousand tokens is used.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// A text to measure on.
    pub text: Option<String>,
    /// UTF-8 files with one text each, where `-` means standard input. The report also has figures for each text.
    pub files: Vec<PathBuf>,
    /// The number of tokens in a chunk, of which the second half is scored. The default is 512.
    pub context: usize,
    /// The most chunks to score of each text. The default is all of them.
    pub chunks: Option<usize>,
    /// The types of the K cache and of the V cache.
    pub cache_types: [CacheType; 2],
    /// A model fails if its mean KL divergence on any text is above this threshold.
    pub max_kld: Option<f64>,
    /// A model fails if its perplexity divided by the base's is above this threshold on any text.
    pub max_ppl_ratio: Option<f64>,
    /// Lets a model pass even if it turns text or conversations into other token ids than the base does.
    pub allow_tokenizer_mismatch: bool,
    /// The path of an SVG file in which to plot file size against KL divergence.
    pub plot: Option<PathBuf>,
    /// Replaces an existing file at `plot` even if ggmill did not write it, or if it has been edited.
    pub overwrite: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            text: None,
            files: Vec::new(),
            context: 512,
            chunks: None,
            cache_types: Default::default(),
            max_kld: None,
            max_ppl_ratio: None,
            allow_tokenizer_mismatch: false,
            plot: None,
            overwrite: false,
        }
    }
}
