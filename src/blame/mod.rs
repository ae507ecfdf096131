//! Finds the tensors that hurt a quantized model, and repairs only those.
//!
//! [`blame`] ranks a model's tensors by the KL divergence that restoring each from the original, the *base*, would
//! remove. It also names mistakes that are no mere rounding. [`mend`] copies a file, and makes some tensors again.

mod analysis;
mod faults;
mod gradient;
mod heat_map;
mod keys;
mod mend;
mod pair;
mod reference;
mod report;
mod tolerance;

use std::path::PathBuf;

use crate::common::error::Result;
use crate::common::progress::Progress;
use crate::evaluate::{self, Validation};
use crate::source::Source;
use crate::sys::mapped;
use crate::write::{OutputKind, OverwriteGuard};
pub use faults::{Fault, FaultKind};
pub use mend::{MendOptions, MendOutcome, MendReport, MendedTensor, mend};
pub use report::{Advice, BlamedKey, BlamedTensor, Report, Sum};

/// The most chunks or records that are scored of each text, unless the caller sets another number.
const DEFAULT_CHUNKS: usize = 16;

/// The options of [`blame`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The texts to measure on, and how they are cut. By default, at most 16 chunks or conversations of each are scored.
    /// Gates, replies and side files are not used.
    pub scoring: evaluate::Options,
    /// The path of an SVG file in which to draw the layers against the kinds of tensor, as a heat map.
    pub plot: Option<PathBuf>,
    /// Replaces an existing file at `plot` even if ggmill did not write it, or if it has been edited.
    pub overwrite: bool,
}

/// Returns how many chunks or records of each text are measured on. The base's states for all of them are held in memory.
fn chunk_limit(scoring: &evaluate::Options) -> usize {
    scoring.chunks.unwrap_or(DEFAULT_CHUNKS)
}

/// Returns `scoring`, changed so that no more of a text is read than [`chunk_limit`] allows.
fn with_limited_chunks(scoring: &evaluate::Options) -> evaluate::Options {
    evaluate::Options {
        chunks: Some(chunk_limit(scoring)),
        ..scoring.clone()
    }
}

/// Says which of the tensors and keys of `model` bring it furthest from `base`, the original that it was made from.
pub fn blame(model: &Source, base: &Source, options: &Options, progress: &dyn Progress) -> Result<Report> {
    let inputs = [&*model.files, &base.files, &options.scoring.files].concat();
    let mut guard = OverwriteGuard::new(&inputs, options.overwrite, progress);
    if let Some(path) = &options.plot {
        guard.check(OutputKind::SideFile, std::slice::from_ref(path))?;
    }
    pair::check_comparable(model, base)?;
    let scoring = with_limited_chunks(&options.scoring);
    let validation = Validation::new(base, &scoring, None, progress)?;

    // Models on the Hub are downloaded only here, after everything else has been checked.
    let (model, base) = (model.with_weights(progress)?, base.with_weights(progress)?);
    let pair = pair::Pair::new(&model, &base, progress)?;
    let reference = reference::Reference::new(&base, validation.scored_sequences(chunk_limit(&scoring)), progress)?;
    let findings = analysis::analyse(&pair, &reference, progress)?;
    mapped::check_unchanged(&[&*model.files, &base.files].concat())?;

    let differences = validation.tokenizer_differences(&base, &model);
    let report = Report::new(&pair, findings, reference.scored_tokens(), differences);
    if let Some(path) = &options.plot {
        guard.write_side_file(path, &report.plot()?)?;
    }
    Ok(report)
}
