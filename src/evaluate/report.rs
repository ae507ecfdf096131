//! What validation found, as data. Its JSON is that of `ggmill validate --json`.

use std::ops::Deref;
use std::path::PathBuf;

use serde::Serialize;

use super::statistics::{self, Estimate, Figures};
use super::tokenizers::{Difference, Part};
use crate::common::diagnostic::{Diagnostic, diagnostic};
use crate::common::json;
use crate::common::setting::Setting;
use crate::source::Source;

/// The facts about a model that need no measurement.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ModelInfo {
    /// The model's path or Hub name, as it was given.
    #[serde(serialize_with = "json::path")]
    pub path: PathBuf,
    /// The size of all its files.
    pub bytes: u64,
    /// The size of its tensors in bits, over the number of weights.
    pub bits_per_weight: f64,
    /// The file type that it is labelled with, such as Q4_K_M.
    #[serde(rename = "type")]
    pub file_type: Option<String>,
    /// Whether ggmill calibrated it.
    pub calibrated: bool,
    /// The model's perplexity on all texts together.
    #[serde(flatten, serialize_with = "statistics::as_perplexity")]
    pub perplexity: Estimate,
    /// Its path without the folders, or its whole Hub name.
    #[serde(skip)]
    pub(super) short_name: String,
}

impl ModelInfo {
    pub(super) fn new(source: &Source, perplexity: Estimate) -> Self {
        // A file that is still under a temporary name is among its own files, but a Hub name is not.
        let is_local = source.path.exists() || source.files.contains(&source.path);
        let short_name = match source.path.file_name() {
            Some(name) if is_local => name.display().to_string(),
            _ => source.path.display().to_string(),
        };
        Self {
            path: source.path.clone(),
            bytes: source.file_bytes(),
            bits_per_weight: source.bits_per_weight(),
            file_type: source.file_type(),
            calibrated: source.is_calibrated(),
            perplexity,
            short_name,
        }
    }

    /// Such as "Q4_0, calibrated".
    pub(super) fn type_label(&self) -> String {
        let mut words: Vec<&str> = self.file_type.as_deref().into_iter().collect();
        if self.calibrated {
            words.push("calibrated");
        }
        words.join(", ")
    }
}

/// A reason why a model did not pass.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Failure {
    /// The mean KL divergence is above its gate.
    Kld {
        /// The measured divergence.
        value: f64,
        /// The gate.
        limit: f64,
        /// The text's name, if there were several.
        text: Option<String>,
    },
    /// The perplexity ratio is above its gate.
    PerplexityRatio {
        /// The measured ratio.
        value: f64,
        /// The gate.
        limit: f64,
        /// The text's name, if there were several.
        text: Option<String>,
    },
    /// The model gets other token ids than the base, so the figures do not show how it will behave.
    TokenIds {
        /// What causes that.
        part: Part,
    },
}

impl Failure {
    /// The failure in words.
    pub fn message(&self) -> Diagnostic {
        let above = |what: &str, value: &f64, gate: Setting, limit: &f64, text: &Option<String>| {
            let place = text.as_ref().map_or(String::new(), |name| format!(" on {name}"));
            diagnostic![
                format!("its {what} of {value:.5} is above "),
                gate,
                format!(" {limit}{place}")
            ]
        };
        match self {
            Self::Kld { value, limit, text } => above("mean KL divergence", value, Setting::MaxKld, limit, text),
            Self::PerplexityRatio { value, limit, text } => {
                above("perplexity ratio", value, Setting::MaxPplRatio, limit, text)
            }
            Self::TokenIds { part } => diagnostic![
                format!("its {part} gives other token ids than the base's; if that is meant, give "),
                Setting::AllowTokenizerMismatch
            ],
        }
    }
}

/// How a model compares with the base on one of the texts.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TextComparison {
    /// The text's name.
    pub name: String,
    /// How many of its tokens were scored.
    pub tokens: usize,
    /// The model's perplexity on this text.
    #[serde(flatten, serialize_with = "statistics::as_perplexity")]
    pub perplexity: Estimate,
    /// How far its predictions are from the base's.
    #[serde(flatten)]
    pub figures: Figures,
    /// The verdict that this text alone would give.
    pub verdict: String,
}

/// How one model compares with the base. The members of its [`Figures`] can be read from it directly.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The model.
    #[serde(flatten)]
    pub model: ModelInfo,
    /// The model's own perplexity, as in `model`.
    #[serde(skip)]
    pub perplexity: Estimate,
    /// How far its predictions are from the base's, on all texts together.
    #[serde(flatten)]
    pub figures: Figures,
    /// The mean divergence in a few words, such as "very close", with any of the `differences`.
    pub verdict: String,
    /// Whether there are no `failures`.
    pub passed: bool,
    /// A model that is no larger, better on some text, and worse on none.
    #[serde(serialize_with = "json::optional_path")]
    pub beaten_by: Option<PathBuf>,
    /// A model that is no larger, and whose error bars overlap with this one's on every text.
    #[serde(serialize_with = "json::optional_path")]
    pub tied_with: Option<PathBuf>,
    /// The figures on each text.
    pub texts: Vec<TextComparison>,
    /// How its tokenizer, start and end tokens and chat template differ from the base's.
    pub differences: Vec<Difference>,
    /// Why it did not pass.
    pub failures: Vec<Failure>,
    /// The verdict as a sentence.
    #[serde(skip)]
    pub conclusion: String,
}

impl Deref for Comparison {
    type Target = Figures;

    fn deref(&self) -> &Figures {
        &self.figures
    }
}

/// The result of [`validate`](super::validate).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The original.
    pub base: ModelInfo,
    /// The perplexity of the base, as in `base`.
    #[serde(skip)]
    pub perplexity: Estimate,
    /// A comparison for each model, in the order in which they were given.
    pub models: Vec<Comparison>,
    /// How many tokens were scored.
    pub tokens: usize,
    /// How many chunks those tokens were in.
    pub chunks: usize,
    /// The tokens in a chunk.
    pub context: usize,
    #[serde(skip)]
    pub(super) text_names: Vec<String>,
}

impl Report {
    /// Whether every model passed.
    pub fn passed(&self) -> bool {
        self.models.iter().all(|model| model.passed)
    }
}
