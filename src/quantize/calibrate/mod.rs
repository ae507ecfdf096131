//! Better rounding into the same standard blocks, from text that the model writes itself.
//!
//! The output is first written with plain rounding. Its matrices are then rewritten one after another, and the result
//! is compared with that starting point before the file gets its name.

mod beam;
mod cholesky;
mod estimate;
mod feedback;
mod fit;
mod judge;
mod layers;
mod outer_products;

use std::path::Path;

use crate::common::error::{Error, InFile, Result};
use crate::common::progress::Progress;
use crate::evaluate::Estimate;
use crate::ops::Pool;
use crate::source::Source;
use crate::tokenizer::{Controls, Token, Tokenizer};
use crate::write::{Plan, Staged, Unnamed};
use fit::{Fallback, Fitter};

use super::samples::{self, SAMPLE_LEN};
use crate::common::setting::Setting;
use crate::engine::Paged;
use judge::Judge;
use layers::Walk;

const SEQUENCE_LEN: usize = 512;
const HELD_OUT_SAMPLES: usize = 8;
/// The search for a row's blocks widens with the number of tokens, so that one setting trades time for quality.
const TOKENS_FOR_A_BEAM: usize = 2048;
const MAX_BEAMS: usize = 8;
const METHOD: &str = "ggmill error-compensating search";

pub(crate) struct Settings {
    /// How many tokens the model writes. Time grows in proportion.
    pub tokens: usize,
    /// The user's own text, used beside them.
    pub text: Option<String>,
    pub seed: u64,
    /// Leaves each channel's scale as it is, so that adapters for the original still apply.
    pub keep_channels: bool,
}

pub(crate) struct Calibrated {
    pub tokens: usize,
    pub matrices: usize,
    /// Of those, how many got only weighted rounding: for seeing few tokens, and for a Hessian that does not factor.
    pub few_tokens: usize,
    pub no_factor: usize,
    /// Mean KL divergence on samples that calibration did not use.
    pub plain: Estimate,
    pub calibrated: Estimate,
    pub held_out_tokens: usize,
    /// False if calibration did not help, and the file has plain rounding.
    pub kept: bool,
}

/// The user's text in sequences: at most as many tokens as the model writes, taken evenly from all of it.
fn own_sequences(source: &Source, settings: &Settings) -> Result<Vec<Vec<Token>>> {
    let Some(text) = &settings.text else {
        return Ok(Vec::new());
    };
    let tokenizer = Tokenizer::new(&source.metadata).in_file(&source.path)?;
    let tokens = tokenizer.encode(text, Controls::AsTokens);
    let leading = Vec::from_iter(tokenizer.leading_token());
    let all = Vec::from_iter(tokens.chunks(SEQUENCE_LEN - leading.len()));
    let count = all.len().min(settings.tokens.div_ceil(SEQUENCE_LEN));
    Ok((0..count)
        .map(|index| [&leading, all[index * all.len() / count]].concat())
        .collect())
}

/// Writes `plan`, which quantizes `source`, with calibrated rounding. Any older files are still in place.
pub(crate) fn stage(
    source: &Source,
    plan: &mut Plan,
    path: &Path,
    settings: &Settings,
    progress: &dyn Progress,
) -> Result<(Unnamed, Calibrated)> {
    if plan.tensors.iter().any(|tensor| tensor.ty.is_interleaved()) {
        return Err(Error::Request(format!(
            "{} writes plain layouts; calibrate to Q4_0, then use `ggmill repack`",
            Setting::Calibrate
        )));
    }
    if plan.tensors.iter().all(|tensor| fit::grid_for(tensor).is_none()) {
        return Err(Error::Request(format!(
            "{} has nothing to do: no tensor is rounded to a type that it improves",
            Setting::Calibrate
        )));
    }
    let pool = Pool::like_rayon();
    let original = Paged::new(source)?;
    let own = own_sequences(source, settings)?;
    let sample_count = settings.tokens.div_ceil(SAMPLE_LEN);
    let tokens = sample_count * SAMPLE_LEN + own.iter().map(Vec::len).sum::<usize>();
    let beams = (settings.tokens / TOKENS_FOR_A_BEAM).clamp(1, MAX_BEAMS);
    estimate::announce(&pool, &original, tokens, beams, progress)?;

    let plain_metadata = plan.metadata.clone();
    plan.metadata.set("quantize.calibration.method", METHOD);
    plan.metadata.set("quantize.calibration.seed", settings.seed);
    plan.metadata.set("quantize.calibration.tokens", tokens as u64);
    plan.metadata
        .set("quantize.calibration.rescaled", !settings.keep_channels);
    let staged = Staged::create(plan, path)?;
    staged.fill("Rounding plainly", progress)?;
    let output = staged.files.as_source()?;
    let quantized = Paged::new(&output)?;

    // The plainly rounded model writes the samples, since it is the faster one.
    let samples = samples::write(
        &pool,
        &quantized,
        sample_count + HELD_OUT_SAMPLES,
        settings.seed,
        progress,
    )?;
    let (samples, held_out) = samples.split_at(sample_count);
    let judge = Judge::new(&pool, &original, held_out)?;
    let plain = judge.divergence(&output)?;

    let sequences = [
        samples::join(samples, SEQUENCE_LEN.min(original.model.hyperparameters.context)),
        own,
    ]
    .concat();
    let fitter = Fitter {
        pool: &pool,
        staged: &staged,
        beams,
    };
    let outcomes = Walk::new(fitter, plan, &quantized, &sequences, !settings.keep_channels).run(&original, progress)?;
    let count = |fallback| outcomes.iter().filter(|&&outcome| outcome == Some(fallback)).count();
    let matrices = outcomes.len();
    let few_tokens = count(Fallback::FewTokens);
    let no_factor = count(Fallback::NoFactor);
    // An output that is not even finite is worse than any other.
    let calibrated = judge.divergence(&output).unwrap_or(Estimate {
        value: f64::INFINITY,
        standard_error: 0.0,
    });
    let kept = calibrated.value < plain.value;
    let held_out_tokens = judge.tokens();
    let files = if kept {
        staged.files
    } else {
        drop(staged);
        plan.metadata = plain_metadata;
        plan.stage(path, "Rounding plainly", progress)?
    };
    Ok((
        files,
        Calibrated {
            tokens,
            matrices,
            few_tokens,
            no_factor,
            plain,
            calibrated,
            held_out_tokens,
            kept,
        },
    ))
}
