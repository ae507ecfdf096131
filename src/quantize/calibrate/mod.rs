//! Better rounding into the same standard blocks, with no data set.
//!
//! Each output is first written with plain rounding. Its matrices are then rewritten one after another, and the result
//! is compared with that starting point before the file gets its name.

mod beam;
mod cholesky;
mod drift;
mod estimate;
mod feedback;
mod fingerprint;
mod fit;
mod journal;
mod judge;
mod rescale;
mod rewriter;
mod statistics;
mod text;
mod walk;

use std::path::Path;

use super::samples::{self, SAMPLE_LEN};
use crate::arch::layer_of;
use crate::common::error::{Error, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::engine::Paged;
use crate::evaluate::Estimate;
use crate::ops::Pool;
use crate::source::Source;
use crate::write::{OnGrid, Plan, Staged, Unnamed};
use estimate::Work;
use fit::Fitter;
pub(crate) use journal::Journal;
use judge::Judge;
pub(crate) use rewriter::Counts;
use rewriter::Rewriter;
use text::Text;
use walk::Rung;

const HELD_OUT_SAMPLES: usize = 8;
const METHOD: &str = "ggmill error-compensating search";
const EXACT_METHOD: &str = "ggmill exact grid";

#[derive(Debug)]
pub(crate) struct Settings {
    /// Beside the user's own.
    pub tokens: usize,
    /// How many ways to round each row are kept.
    pub beams: usize,
    /// The user's own text.
    pub text: Option<String>,
    pub seed: u64,
    /// Leaves each channel's scale as it is, so that adapters for the original still apply.
    pub keep_channels: bool,
}

/// A file to be made. Its plan quantizes the source.
pub(crate) struct Output<'a> {
    pub plan: &'a mut Plan,
    pub path: &'a Path,
}

/// A whole file, which has not replaced any older one yet.
pub(crate) struct Finished {
    pub files: Unnamed,
    /// Tensors that were kept on the grid that they lay on.
    pub on_grid: usize,
    /// Whether plain rounding would have changed any of those.
    pub grid_was_hidden: bool,
    /// `None` if those were all that the layers have.
    pub search: Option<Search>,
}

#[derive(Clone, Copy)]
pub(crate) struct Search {
    pub tokens: usize,
    pub counts: Counts,
    /// Mean KL divergence on samples that calibration did not use.
    pub plain: Estimate,
    pub calibrated: Estimate,
    pub held_out_tokens: usize,
}

impl Search {
    /// If not, the file has plain rounding.
    pub fn helped(&self) -> bool {
        self.calibrated.value < self.plain.value
    }
}

/// Whether calibration would keep weights exactly that plain rounding changes. Judged by a few tensors.
pub(crate) fn would_find_grid(plan: &Plan) -> bool {
    let rounded = Vec::from_iter(plan.tensors.iter().filter(|tensor| fit::grid_for(tensor).is_some()));
    rounded
        .iter()
        .rev()
        .step_by(rounded.len().div_ceil(4).max(1))
        .any(|tensor| tensor.on_grid() == OnGrid::Hidden)
}

/// Marks the tensors that lie on a grid. Returns whether plain rounding would change any.
fn keep_grids(plan: &mut Plan) -> bool {
    let mut is_hidden = false;
    for tensor in &mut plan.tensors {
        let found = tensor.on_grid();
        tensor.keeps_grid = found != OnGrid::No;
        is_hidden |= found == OnGrid::Hidden;
    }
    if is_hidden {
        plan.metadata.set("quantize.calibration.method", EXACT_METHOD);
    }
    is_hidden
}

fn needs_search(plan: &Plan) -> bool {
    let has_grids = plan.tensors.iter().any(|tensor| tensor.keeps_grid);
    plan.tensors
        .iter()
        .any(|tensor| fit::grid_for(tensor).is_some() && (!has_grids || layer_of(&tensor.name).is_some()))
}

/// Writes all `outputs`. The journal should be discarded once they have their names.
pub(crate) fn stage(
    source: &Source,
    outputs: Vec<Output>,
    settings: &Settings,
    progress: &dyn Progress,
) -> Result<(Vec<Finished>, Option<Journal>)> {
    let mut tensors = outputs.iter().flat_map(|output| &output.plan.tensors);
    if tensors.clone().any(|tensor| tensor.ty.is_interleaved()) {
        let problem = "writes plain layouts; calibrate to Q4_0, then use `ggmill repack`";
        return Err(Error::Request(format!("{} {problem}", Setting::Calibrate)));
    } else if tensors.all(|tensor| fit::grid_for(tensor).is_none()) {
        let problem = "has nothing to do: no tensor is rounded to a type that it improves";
        return Err(Error::Request(format!("{} {problem}", Setting::Calibrate)));
    }
    let mut outputs = Vec::from_iter(outputs.into_iter().map(|output| (keep_grids(output.plan), output)));

    let searched = outputs.iter_mut().filter(|(_, output)| needs_search(output.plan));
    let mut searched = Vec::from_iter(searched.map(|(_, Output { plan, path })| Output { plan, path }));
    let (results, journal) = match searched.is_empty() {
        true => (Vec::new(), None),
        false => {
            search(source, &mut searched, settings, progress).map(|(results, journal)| (results, Some(journal)))?
        }
    };

    let mut results = results.into_iter();
    let finish = |(grid_was_hidden, Output { plan, path }): (bool, Output)| {
        let (files, search) = needs_search(plan).then(|| results.next()).flatten().unzip();
        let files = files
            .flatten()
            .map_or_else(|| plan.stage(path, "Rounding plainly", progress), Ok)?;
        let on_grid = plan.tensors.iter().filter(|tensor| tensor.keeps_grid).count();
        Ok(Finished {
            files,
            on_grid,
            grid_was_hidden,
            search,
        })
    };
    Ok((outputs.into_iter().map(finish).collect::<Result<_>>()?, journal))
}

/// For each output: its files, if they are better than plain rounding, and how it went.
type Results = Vec<(Option<Unnamed>, Search)>;

fn search(
    source: &Source,
    outputs: &mut [Output],
    settings: &Settings,
    progress: &dyn Progress,
) -> Result<(Results, Journal)> {
    let original = Paged::new(source)?;
    let text = Text::new(&original, settings)?;
    let plain_metadata = Vec::from_iter(outputs.iter().map(|output| output.plan.metadata.clone()));
    for Output { plan, .. } in outputs.iter_mut() {
        plan.metadata.set("quantize.calibration.method", METHOD);
        plan.metadata.set("quantize.calibration.seed", settings.seed);
        plan.metadata
            .set("quantize.calibration.tokens", text.token_count() as u64);
        plan.metadata
            .set("quantize.calibration.rescaled", !settings.keep_channels);
    }
    let (results, journal) = run(&original, outputs, text, settings, progress)?;
    for ((output, metadata), (files, _)) in outputs.iter_mut().zip(plain_metadata).zip(&results) {
        if files.is_none() {
            output.plan.metadata = metadata;
        }
    }
    Ok((results, journal))
}

fn run(
    original: &Paged,
    outputs: &[Output],
    text: Text,
    settings: &Settings,
    progress: &dyn Progress,
) -> Result<(Results, Journal)> {
    let pool = Pool::like_rayon();
    let tokens = text.token_count();
    let work = Work {
        hyperparameters: &original.model.hyperparameters,
        tokens,
        beams: settings.beams,
        rungs: outputs.len(),
    };
    // The smallest of the plainly rounded models writes the samples, since it is the fastest.
    let size = |&index: &usize| {
        outputs[index]
            .plan
            .tensors
            .iter()
            .map(|tensor| tensor.byte_len())
            .sum::<u64>()
    };
    let writer = (0..outputs.len()).min_by_key(size).unwrap_or(0);
    let memory = work.memory(outputs[writer].plan)?;

    let fingerprint = fingerprint::of(original.source, outputs, settings)?;
    let mut journal = Journal::open(outputs[0].path, fingerprint, progress)?;
    let staged = outputs
        .iter()
        .map(|output| Staged::create(output.plan, output.path))
        .collect::<Result<Vec<_>>>()?;

    staged
        .iter()
        .try_for_each(|staged| staged.fill("Rounding plainly", progress))?;
    let sources = staged
        .iter()
        .map(|staged| staged.files.as_source())
        .collect::<Result<Vec<_>>>()?;
    let models = sources.iter().map(Paged::new).collect::<Result<Vec<_>>>()?;

    let saved = journal.samples();
    let sample_count = text.sample_count + HELD_OUT_SAMPLES;
    let other_tokens =
        [if saved.is_some() { 0 } else { sample_count }, HELD_OUT_SAMPLES].map(|count| count * SAMPLE_LEN);
    let duration = work.duration(
        &pool,
        [original, &models[writer]],
        outputs[writer].plan,
        other_tokens,
        journal.finished_layers(),
    );
    progress.note(&format!(
        "calibrating on {tokens} tokens will take roughly {} and {} of memory",
        crate::common::text::duration(duration),
        crate::common::text::size(memory)
    ));
    let samples = match saved {
        Some(tokens) => tokens.chunks(SAMPLE_LEN).map(Vec::from).collect(),
        None => {
            let samples = samples::write(
                &pool,
                &models[writer],
                sample_count,
                settings.seed,
                work.resident_bytes(),
                progress,
            )?;
            journal.save_samples(&samples.concat())?;
            progress.milestone("sampled the text");
            samples
        }
    };
    journal.note_unfinished(staged.iter().flat_map(|staged| staged.files.temporary_paths()))?;
    let (held_out, samples) = samples.split_at(HELD_OUT_SAMPLES);
    let judge = Judge::new(&pool, original, held_out)?;
    let plain = judge.divergences(&models)?;

    let sequences = text.with_samples(samples);
    let token_weights = text::token_weights(&sequences);
    let rungs = models
        .iter()
        .zip(&staged)
        .zip(outputs)
        .map(|((model, staged), output)| {
            let fitter = Fitter {
                pool: &pool,
                staged,
                beams: settings.beams,
            };
            Rung {
                model,
                rewriter: Rewriter::new(fitter, output.plan, &token_weights, !settings.keep_channels),
            }
        });
    let counts = walk::run(
        &pool,
        original,
        &mut Vec::from_iter(rungs),
        &sequences,
        &mut journal,
        progress,
    )?;

    // The norms have changed, so the models are loaded again. One that is not even finite is worse than any other.
    let broken = Estimate {
        value: f64::INFINITY,
        standard_error: 0.0,
    };
    let judged = sources
        .iter()
        .map(|source| Ok(judge.divergences(&[Paged::new(source)?])?[0]));
    let calibrated = Vec::from_iter(judged.map(|judged: Result<_>| judged.unwrap_or(broken)));
    let results = staged.into_iter().enumerate().map(|(index, staged)| {
        let search = Search {
            tokens,
            counts: counts[index],
            plain: plain[index],
            calibrated: calibrated[index],
            held_out_tokens: judge.tokens(),
        };
        (search.helped().then_some(staged.files), search)
    });
    Ok((results.collect(), journal))
}
