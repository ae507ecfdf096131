//! Defines the options of a perplexity measurement or a validation.

use std::path::PathBuf;

use crate::arch::CacheType;
use crate::common::error::{Error, Result};
use crate::dataset::Input;

/// The text to measure on, and the thresholds that a model must meet to pass. If neither `text` nor `files` is given, a
/// built-in text of a few thousand tokens is used, and a chat model is also judged on built-in conversations.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// A text to measure on.
    pub text: Option<String>,
    /// UTF-8 files, where `-` means standard input. Each is a plain text, or JSON with conversations or `text` records. The
    /// report also has figures for each file.
    pub files: Vec<PathBuf>,
    /// The number of tokens in a chunk of a plain text, of which the second half is scored. The default is 512.
    pub context: usize,
    /// The most chunks or records to score of each file. The default is all chunks, or 512 records that are sampled evenly.
    pub chunks: Option<usize>,
    /// The context that the models will be run with. Records are cut to it, and `speed` gives the memory for it. The default
    /// is the base's own, up to 8,192 tokens.
    pub run_context: Option<usize>,
    /// Whether plain text that spells a control token means that token. By default it does not, and text that has the chat
    /// template's turn markers is refused as ambiguous.
    pub parse_special: Option<bool>,
    /// The number of prompts on which to compare greedy replies. They come from the conversations, or else are built in.
    pub replies: usize,
    /// The most tokens in such a reply. The default is 512.
    pub max_reply_tokens: usize,
    /// Also measures each model's speed on this machine, and estimates the memory to run it.
    pub speed: bool,
    /// The types of the K cache and of the V cache.
    pub cache_types: [CacheType; 2],
    /// A model fails if its mean KL divergence on any text is above this threshold.
    pub max_kld: Option<f64>,
    /// A model fails if its perplexity divided by the base's is above this threshold on any text.
    pub max_ppl_ratio: Option<f64>,
    /// An embedding model fails if the mean cosine between its embeddings and the base's is below this threshold.
    pub min_cosine: Option<f64>,
    /// An embedding model or a reranker fails if the share of the base's best matches that it finds is below this threshold.
    pub min_agreement: Option<f64>,
    /// Lets a model pass even if it turns text or conversations into other token ids than the base does.
    pub allow_tokenizer_mismatch: bool,
    /// The path of an SVG file in which to plot file size against KL divergence.
    pub plot: Option<PathBuf>,
    /// The path of a file in which to write the table as Markdown.
    pub markdown_file: Option<PathBuf>,
    /// Replaces an existing file at `plot` or `markdown_file` even if ggmill did not write it, or if it has been edited.
    pub overwrite: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            text: None,
            files: Vec::new(),
            context: 512,
            chunks: None,
            run_context: None,
            parse_special: None,
            replies: 0,
            max_reply_tokens: 512,
            speed: false,
            cache_types: Default::default(),
            max_kld: None,
            max_ppl_ratio: None,
            min_cosine: None,
            min_agreement: None,
            allow_tokenizer_mismatch: false,
            plot: None,
            markdown_file: None,
            overwrite: false,
        }
    }
}

/// The forms in which a report is written to a file.
#[derive(Clone, Copy)]
pub(crate) enum Rendering {
    MarkdownTable,
    SvgPlot,
}

impl Options {
    /// Returns the texts and files that the caller gave.
    pub(crate) fn inputs(&self) -> Vec<Input<'_>> {
        Input::all(self.text.as_deref(), &self.files)
    }

    /// Returns the paths of the table and the plot that the caller asked for.
    pub(crate) fn side_files(&self) -> Result<Vec<(PathBuf, Rendering)>> {
        let mut files = Vec::new();
        if let Some(path) = &self.markdown_file {
            if self.plot.as_ref() == Some(path) {
                return Err(Error::file(path, "it is named for both the table and the plot"));
            }
            files.push((path.clone(), Rendering::MarkdownTable));
        }
        if let Some(path) = &self.plot {
            files.push((path.clone(), Rendering::SvgPlot));
        }
        Ok(files)
    }
}
