//! One run of calibration: from the plainly rounded outputs, through samples and layers, to the verdict on each.

use std::time::Duration;

use super::estimate::Work;
use super::fit::Fitter;
use super::journal::Journal;
use super::judge::Judge;
use super::rewriter::Rewriter;
use super::text::{self, Text};
use super::walk::{self, Rung};
use super::{Output, Search, Settings, fingerprint};
use crate::common::error::Result;
use crate::common::progress::Progress;
use crate::common::text::{duration, size};
use crate::engine::StreamedModel;
use crate::evaluate::Estimate;
use crate::ops::Pool;
use crate::quantize::samples::{self, SAMPLE_LEN};
use crate::source::Source;
use crate::sys::mapped;
use crate::write::{Plan, Planned, Staged, StagedFiles};

const HELD_OUT_SAMPLES: usize = 8;
const METHOD: &str = "ggmill error-compensating search";

/// For each output: its files, if they are better than plain rounding, and how it went.
pub(super) type Results = Vec<(Option<StagedFiles>, Search)>;

pub(crate) struct Cost {
    pub tokens: usize,
    pub time: Duration,
    pub memory: u64,
}

fn work<'a>(original: &'a StreamedModel, text: &Text, settings: &Settings, rungs: usize) -> Work<'a> {
    Work {
        samples: text.sample_count + HELD_OUT_SAMPLES,
        hyperparameters: &original.model.hyperparameters,
        tokens: text.token_count(),
        beams: settings.beams,
        rungs,
    }
}

/// What a run for `plans` would take on this machine.
pub(crate) fn cost(source: &Source, plans: &[&Plan], settings: &Settings) -> Result<Cost> {
    let original = StreamedModel::new(source)?;
    let work = work(&original, &Text::new(&original, settings)?, settings, plans.len());
    let writer = plans
        .iter()
        .min_by_key(|plan| plan.tensor_bytes())
        .expect("there is a plan");
    // Only the first layer's first matrix is timed.
    let timed = original.layer(0).matrices()[0].name.clone();
    let tensor = |planned: &Planned| match planned.name == timed {
        true => planned.in_memory(),
        false => Ok(planned.origin.clone()),
    };
    let tensors = writer.tensors.iter().map(tensor).collect::<Result<_>>()?;
    let rounded = Source::new(&source.path, source.metadata.clone(), tensors, Vec::new())?;
    let other_tokens = [work.samples, HELD_OUT_SAMPLES].map(|count| count * SAMPLE_LEN);
    let models = [&original, &StreamedModel::new(&rounded)?];
    Ok(Cost {
        tokens: work.tokens,
        time: work.duration(&Pool::like_rayon(), models, writer, other_tokens, 0),
        memory: work.memory(writer),
    })
}

/// An output that calibration did not help gets its plain metadata back.
pub(super) fn search(
    source: &Source,
    outputs: &mut [Output],
    settings: &Settings,
    progress: &dyn Progress,
) -> Result<(Results, Journal)> {
    let original = StreamedModel::new(source)?;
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
    original: &StreamedModel,
    outputs: &[Output],
    text: Text,
    settings: &Settings,
    progress: &dyn Progress,
) -> Result<(Results, Journal)> {
    let pool = Pool::like_rayon();
    let work = work(original, &text, settings, outputs.len());
    let (tokens, sample_count) = (work.tokens, work.samples);
    // The smallest of the plainly rounded models writes the samples, since it is the fastest.
    let writer = (0..outputs.len())
        .min_by_key(|&index| outputs[index].plan.tensor_bytes())
        .unwrap_or(0);
    work.check_memory()?;
    let memory = work.memory(outputs[writer].plan);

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
    let models = sources.iter().map(StreamedModel::new).collect::<Result<Vec<_>>>()?;

    let saved = journal.samples();

    let other_tokens =
        [if saved.is_some() { 0 } else { sample_count }, HELD_OUT_SAMPLES].map(|count| count * SAMPLE_LEN);
    let time = work.duration(
        &pool,
        [original, &models[writer]],
        outputs[writer].plan,
        other_tokens,
        journal.finished_layers(),
    );
    progress.note(&format!(
        "calibrating on {tokens} tokens will take roughly {} and {} of memory",
        duration(time),
        size(memory)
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

    mapped::check_unchanged(&original.source.files)?;
    // The norms have changed, so the models are loaded again. One that is not even finite is worse than any other.
    let broken = Estimate {
        value: f64::INFINITY,
        standard_error: 0.0,
    };
    let judged = sources
        .iter()
        .map(|source| Ok(judge.divergences(&[StreamedModel::new(source)?])?[0]));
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
