//! Measures the perplexity and the KL divergence of models on texts and conversations. On a text it follows
//! llama-perplexity's protocol, so that the figures can be compared with published ones.
//!
//! [`perplexity`] measures one model. [`validate`] compares quantized models with their original, which is called the
//! base. It compares their predictions, and also their tokenizers, BOS and EOS tokens and chat templates.

mod advice;
mod built_in;
mod dominance;
mod options;
mod plot;
mod replies;
mod report;
mod score;
mod scorer;
mod speed;
mod statistics;
mod table;
mod tokenizers;
mod validation;
mod verdict;

use serde::Serialize;

use crate::common::error::Result;
use crate::common::progress::Progress;
use crate::source::Source;
use crate::write::{OutputKind, OverwriteGuard};
pub use advice::Advice;
pub(crate) use built_in::TEXT as BUILT_IN_TEXT;
pub use options::Options;
pub(crate) use options::Rendering;
pub use replies::{DifferingReply, Replies, StillValid};
pub use report::{Comparison, Failure, ModelInfo, Report, TextComparison, TextInfo};
pub(crate) use score::{Prediction, Score};
pub(crate) use scorer::score_states;
pub use speed::Speed;
pub use statistics::{Estimate, Figures};
pub use table::Table;
pub(crate) use tokenizers::check_same_vocabulary;
pub use tokenizers::{Difference, Part};
pub(crate) use validation::Validation;

/// Runs `base` and each of `models` over the text, chunk by chunk, and compares their predictions.
///
/// It is not an error if a model exceeds one of the options' thresholds, or turns text into other token ids than the
/// base does. The report says so, and [`Report::passed`] is then false.
pub fn validate(base: &Source, models: &[&Source], options: &Options, progress: &dyn Progress) -> Result<Report> {
    let mut inputs = options.files.clone();
    for model in models {
        inputs.extend_from_slice(&model.files);
    }
    inputs.extend_from_slice(&base.files);
    let mut guard = OverwriteGuard::new(&inputs, options.overwrite, progress);
    for (path, _) in options.side_files()? {
        guard.check(OutputKind::SideFile, &[path])?;
    }
    let validation = Validation::new(base, options, None, progress)?;

    // Models on the Hub are downloaded only here, after everything else has been checked.
    let mut downloaded = Vec::new();
    for model in models {
        downloaded.push(model.with_weights(progress)?);
    }
    let models: Vec<&Source> = downloaded.iter().map(|model| &**model).collect();
    let report = validation.run(&*base.with_weights(progress)?, &models, progress)?;
    for (path, kind) in options.side_files()? {
        guard.write_side_file(&path, &report.render(kind)?)?;
    }
    Ok(report)
}

/// The result of [`perplexity`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PerplexityReport {
    /// The model's perplexity on the text.
    pub perplexity: f64,
    /// The standard error of the perplexity.
    pub standard_error: f64,
    /// The number of tokens that were scored.
    pub tokens: usize,
    /// The number of chunks of text that were run.
    pub chunks: usize,
    /// The number of tokens in a chunk, of which the second half is scored; or the most tokens in a conversation.
    pub context: usize,
    /// The number of records that were run, which are conversations or texts of their own.
    pub conversations: usize,
    /// The number of those that were longer than the context, and were cut.
    pub cut: usize,
}

/// Measures the perplexity of `model`, as llama-perplexity does.
pub fn perplexity(model: &Source, options: &Options, progress: &dyn Progress) -> Result<PerplexityReport> {
    // This is a validation in which the model is the base, and nothing is compared with it.
    let mut validation = Validation::new(model, options, None, progress)?;
    validation.keep_only_overall_texts();
    let report = validation.run(&*model.with_weights(progress)?, &[], progress)?;
    // llama-perplexity's error bar takes the tokens of a text to be independent.
    let error = if report.conversations == 0 {
        report.perplexity_by_token
    } else {
        report.perplexity
    };
    Ok(PerplexityReport {
        perplexity: report.perplexity.value,
        standard_error: error.standard_error,
        tokens: report.tokens,
        chunks: report.chunks,
        context: report.context,
        conversations: report.conversations,
        cut: report.cut,
    })
}
