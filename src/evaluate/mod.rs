//! Measures models on a text by llama-perplexity's protocol, so that the figures compare with published ones.
//!
//! [`perplexity`] measures one model. [`validate`] compares models with their original, as they will be used: by their
//! predictions, and by their tokenizers, start and end tokens and chat templates.

mod options;
mod plot;
mod report;
mod score;
mod scoring;
mod standing;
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
pub(crate) use scoring::score_states;
pub use statistics::{Estimate, Figures};
pub use table::Table;
pub use tokenizers::{Difference, Part};
pub(crate) use validation::Validation;

/// Runs `base` and each of `models` over the text, chunk by chunk, and compares their predictions.
///
/// A model that fails a gate, or that turns text into other token ids than the base does, is no error: the report
/// says so, and [`Report::passed`] is then false.
pub fn validate(base: &Source, models: &[&Source], options: &Options, progress: &dyn Progress) -> Result<Report> {
    let mut inputs = options.files.clone();
    for source in models.iter().chain([&base]) {
        inputs.extend(source.files.iter().cloned());
    }
    let mut guard = OverwriteGuard::new(&inputs, options.overwrite, progress);
    if let Some(path) = &options.plot {
        guard.check(OutputKind::SideFile, std::slice::from_ref(path))?;
    }
    let validation = Validation::new(base, options)?;

    let models: Vec<_> = models
        .iter()
        .map(|model| model.with_weights(progress))
        .collect::<Result<_>>()?;
    let models: Vec<&Source> = models.iter().map(|model| &**model).collect();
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
    /// The standard error of that figure.
    pub standard_error: f64,
    /// How many tokens were scored.
    pub tokens: usize,
    /// How many chunks those tokens were in.
    pub chunks: usize,
    /// The tokens in a chunk.
    pub context: usize,
}

/// Measures the perplexity of `model`, as llama-perplexity does.
pub fn perplexity(model: &Source, options: &Options, progress: &dyn Progress) -> Result<PerplexityReport> {
    let report = Validation::new(model, options)?.run(&*model.with_weights(progress)?, &[], progress)?;
    Ok(PerplexityReport {
        perplexity: report.perplexity.value,
        standard_error: report.perplexity.standard_error,
        tokens: report.tokens,
        chunks: report.chunks,
        context: report.context,
    })
}
