//! What a caller chooses about a measurement.

use std::path::PathBuf;

use crate::arch::CacheType;

/// What to measure on, and what a model must reach. With neither `text` nor `files`, a built-in text of a few thousand
/// tokens is used.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The text itself.
    pub text: Option<String>,
    /// UTF-8 files with a text each; `-` is standard input. Each text is also reported by itself.
    pub files: Vec<PathBuf>,
    /// The tokens in a chunk, of which the second half is scored. The default is 512.
    pub context: usize,
    /// The most chunks to score of each text. The default is all of them.
    pub chunks: Option<usize>,
    /// How the KV cache holds keys, and how it holds values.
    pub cache_types: [CacheType; 2],
    /// A gate: a model fails if its mean KL divergence on any text is above this.
    pub max_kld: Option<f64>,
    /// A gate: a model fails if its perplexity on any text, over the base's, is above this.
    pub max_ppl_ratio: Option<f64>,
    /// Lets a model pass that turns text or conversations into other token ids than the base does.
    pub allow_tokenizer_mismatch: bool,
    /// Also draws file size against KL divergence into this SVG file.
    pub plot: Option<PathBuf>,
    /// Replaces that file even if ggmill did not write it, or if it has been edited.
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
