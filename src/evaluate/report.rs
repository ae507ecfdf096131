//! Defines the report of a validation, which compares quantized models with their original, the base model.
//!
//! The report serializes to what `ggmill validate --json` prints. `table.rs` and `plot.rs` render it for people.

use std::ops::Deref;
use std::path::PathBuf;

use serde::Serialize;

use super::statistics::{self, Estimate, Figures};
use super::tokenizers::{Difference, Part};
use crate::common::diagnostic::{Diagnostic, diagnostic};
use crate::common::json;
use crate::common::setting::Setting;
use crate::source::Source;

/// Describes one model by itself, without comparing it with another.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ModelInfo {
    /// The model's path or Hub name, as it was given.
    #[serde(serialize_with = "json::path")]
    pub path: PathBuf,
    /// The total size of the model's files in bytes.
    pub bytes: u64,
    /// The average number of bits of tensor data for each weight.
    pub bits_per_weight: f64,
    /// The file type in the model's metadata, such as Q4_K_M.
    #[serde(rename = "type")]
    pub file_type: Option<String>,
    /// Whether ggmill quantized the model with calibration.
    pub calibrated: bool,
    /// The model's perplexity on all texts together.
    #[serde(flatten, serialize_with = "statistics::as_perplexity")]
    pub perplexity: Estimate,
    /// The model's file name without its folders, or its whole Hub name.
    #[serde(skip)]
    pub(super) short_name: String,
}

impl ModelInfo {
    /// Describes `source`, whose perplexity has been measured.
    pub(super) fn new(source: &Source, perplexity: Estimate) -> Self {
        // A staged output does not exist at its final path yet. Unlike a Hub name, that path is among the source's
        // files.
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

    /// Returns how the model was quantized, in words such as "Q4_0, calibrated".
    pub(super) fn type_label(&self) -> String {
        let mut words = Vec::new();
        if let Some(file_type) = &self.file_type {
            words.push(file_type.as_str());
        }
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
    /// The mean KL divergence is above the threshold `max_kld`.
    Kld {
        /// The measured divergence.
        value: f64,
        /// The threshold that was exceeded.
        limit: f64,
        /// The name of the text on which it was exceeded, if there were several texts.
        text: Option<String>,
    },
    /// The perplexity ratio is above the threshold `max_ppl_ratio`.
    PerplexityRatio {
        /// The measured ratio.
        value: f64,
        /// The threshold that was exceeded.
        limit: f64,
        /// The name of the text on which it was exceeded, if there were several texts.
        text: Option<String>,
    },
    /// The model turns its input into other token ids than the base does, so the figures do not show how it will
    /// behave.
    TokenIds {
        /// The part of the model that causes the difference.
        part: Part,
    },
}

impl Failure {
    /// Returns a description of the failure for the user.
    pub fn message(&self) -> Diagnostic {
        match self {
            Self::Kld { value, limit, text } => {
                threshold_message("mean KL divergence", *value, Setting::MaxKld, *limit, text.as_deref())
            }
            Self::PerplexityRatio { value, limit, text } => threshold_message(
                "perplexity ratio",
                *value,
                Setting::MaxPplRatio,
                *limit,
                text.as_deref(),
            ),
            Self::TokenIds { part } => diagnostic![
                format!("its {part} gives other token ids than the base's; if that is meant, give "),
                Setting::AllowTokenizerMismatch
            ],
        }
    }
}

/// Says that the `value` of a `metric` is above the `limit` that the user set with `option`.
fn threshold_message(metric: &str, value: f64, option: Setting, limit: f64, text_name: Option<&str>) -> Diagnostic {
    let on_text = match text_name {
        Some(name) => format!(" on {name}"),
        None => String::new(),
    };
    diagnostic![
        format!("its {metric} of {value:.5} is above "),
        option,
        format!(" {limit}{on_text}")
    ]
}

/// How a model compares with the base on one of the texts.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TextComparison {
    /// The text's name.
    pub name: String,
    /// The number of the text's tokens that were scored.
    pub tokens: usize,
    /// The model's perplexity on this text.
    #[serde(flatten, serialize_with = "statistics::as_perplexity")]
    pub perplexity: Estimate,
    /// How far the model's predictions are from the base's on this text.
    #[serde(flatten)]
    pub figures: Figures,
    /// The verdict that this text alone would give.
    pub verdict: String,
}

/// How one model compares with the base. The members of its [`Figures`] can be read from it directly.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The model that is compared with the base.
    #[serde(flatten)]
    pub model: ModelInfo,
    /// The model's perplexity, which is the same as `model.perplexity`.
    #[serde(skip)]
    pub perplexity: Estimate,
    /// How far the model's predictions are from the base's, on all texts together.
    #[serde(flatten)]
    pub figures: Figures,
    /// A summary of the mean KL divergence in a few words, such as "very close". It also mentions any `differences`.
    pub verdict: String,
    /// Whether there are no `failures`.
    pub passed: bool,
    /// Another of the models that is no larger than this one, better on some text, and worse on none.
    #[serde(serialize_with = "json::optional_path")]
    pub beaten_by: Option<PathBuf>,
    /// Another of the models that is no larger than this one, and whose error bars overlap with this one's on every
    /// text.
    #[serde(serialize_with = "json::optional_path")]
    pub tied_with: Option<PathBuf>,
    /// The figures on each text.
    pub texts: Vec<TextComparison>,
    /// The ways in which the model's tokenizer, BOS and EOS tokens and chat template differ from the base's.
    pub differences: Vec<Difference>,
    /// The reasons why the model did not pass, if there are any.
    pub failures: Vec<Failure>,
    /// The verdict as a whole sentence, which starts with the model's path.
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
    /// The original model, which the others are compared with.
    pub base: ModelInfo,
    /// The perplexity of the base, which is the same as `base.perplexity`.
    #[serde(skip)]
    pub perplexity: Estimate,
    /// A comparison for each model, in the order in which they were given.
    pub models: Vec<Comparison>,
    /// The number of tokens that were scored, in all texts together.
    pub tokens: usize,
    /// The number of chunks of text that were run.
    pub chunks: usize,
    /// The number of tokens in a chunk, of which the second half is scored.
    pub context: usize,
    /// The name of each text, in the order of each comparison's `texts`.
    #[serde(skip)]
    pub(super) text_names: Vec<String>,
}

impl Report {
    /// Returns whether every model passed.
    pub fn passed(&self) -> bool {
        self.models.iter().all(|model| model.passed)
    }
}
