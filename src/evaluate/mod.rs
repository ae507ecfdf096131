//! Measures the perplexity and the KL divergence of models on a text. It follows llama-perplexity's protocol, so that
//! the figures can be compared with published ones.
//!
//! [`perplexity`] measures one model. [`validate`] compares quantized models with their original, which is called the
//! base. It compares their predictions, and also their tokenizers, BOS and EOS tokens and chat templates.

mod dominance;
mod options;
mod plot;
mod report;
mod score;
mod scorer;
mod statistics;
mod table;
pub(crate) mod texts;
mod tokenizers;
mod validation;

use serde::Serialize;

use crate::common::error::Result;
use crate::common::progress::Progress;
use crate::source::Source;
use crate::write::{OutputKind, OverwriteGuard};
pub use options::Options;
pub use report::{Comparison, Failure, ModelInfo, Report, TextComparison};
pub(crate) use score::{Prediction, Score};
pub(crate) use scorer::score_states;
pub use statistics::{Estimate, Figures};
pub use table::Table;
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
    if let Some(path) = &options.plot {
        guard.check(OutputKind::SideFile, std::slice::from_ref(path))?;
    }
    let validation = Validation::new(base, options)?;

    // Models on the Hub are downloaded only here, after everything else has been checked.
    let mut downloaded = Vec::new();
    for model in models {
        downloaded.push(model.with_weights(progress)?);
    }
    let models: Vec<&Source> = downloaded.iter().map(|model| &**model).collect();
    let report = validation.run(&*base.with_weights(progress)?, &models, progress)?;
    if let Some(path) = &options.plot {
        guard.write_side_file(path, &report.plot()?)?;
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
    /// The number of tokens in a chunk, of which the second half is scored.
    pub context: usize,
}

/// Measures the perplexity of `model`, as llama-perplexity does.
pub fn perplexity(model: &Source, options: &Options, progress: &dyn Progress) -> Result<PerplexityReport> {
    // This is a validation in which the model is the base, and nothing is compared with it.
    let validation = Validation::new(model, options)?;
    let report = validation.run(&*model.with_weights(progress)?, &[], progress)?;
    Ok(PerplexityReport {
        perplexity: report.perplexity.value,
        standard_error: report.perplexity.standard_error,
        tokens: report.tokens,
        chunks: report.chunks,
        context: report.context,
    })
}
