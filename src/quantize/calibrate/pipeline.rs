//! Runs the steps of one calibration, for all the outputs of a job together:
//!
//! 1. Write each output with plain rounding, under a temporary name, and map it as a model.
//! 2. Generate samples with the smallest of those models, or take them from the journal of an interrupted run.
//! 3. Measure each model's KL divergence from the original on a few held-out samples.
//! 4. Find the Hessian of each matrix's output by a backward pass, unless the journal has them, as it does after
//!    the search for a target size.
//! 5. Calibrate the layers, which overwrites the outputs' tensors in place.
//! 6. Measure the divergences again, and keep only the outputs that got better.
//!
//! The beam search rounds a row while it keeps several candidate roundings; their number is the beam width.

use std::path::Path;

use super::dataset::Dataset;
use super::estimate::{RemainingWork, Workload};
use super::held_out::HeldOutEvaluator;
use super::journal::Journal;
use super::layerwise::{self, QuantizedModel};
use super::matrix_quantizer::MatrixQuantizer;
use super::model_calibrator::ModelCalibrator;
use super::recorder::Recorder;
use super::{Output, SearchOutcome, Settings, fingerprint};
use crate::common::error::Result;
use crate::common::progress::Progress;
use crate::common::text;
use crate::engine::{ModelBackprop, StreamedModel};
use crate::evaluate::Estimate;
use crate::gguf::Metadata;
use crate::ops::Pool;
use crate::quantize::samples::{self, SAMPLE_LEN};
use crate::source::Source;
use crate::sys::mapped;
use crate::write::{StagedFiles, StagedWriter};

/// The value of `quantize.calibration.method` in a calibrated file.
const METHOD: &str = "ggmill error-compensating search";
/// The divergence of a calibrated model that cannot be measured, as when its logits are not finite. Such a model is
/// worse than any other.
const WORST_DIVERGENCE: Estimate = Estimate {
    value: f64::INFINITY,
    standard_error: 0.0,
};

/// The result of calibrating one output.
pub(super) struct SearchResult {
    /// The calibrated files, or `None` if they were no better than plain rounding and have been deleted.
    pub files: Option<StagedFiles>,
    pub outcome: SearchOutcome,
}

/// Refuses a calibration of `output_count` files that cannot fit in memory, and otherwise opens the journal of the first
/// of them, which is `first_output`.
pub(crate) fn open_journal(
    source: &Source,
    settings: &Settings,
    first_output: &Path,
    output_count: usize,
) -> Result<Journal> {
    let original = StreamedModel::new(source)?;
    Workload::new(&original, &Dataset::new(&original, settings)?, settings, output_count).check_memory()?;
    Journal::open(first_output, fingerprint::of_inputs(source, settings))
}

/// Calibrates `outputs`, and returns a result for each of them.
///
/// The calibration settings are recorded in each plan's metadata. An output that calibration did not help gets its
/// earlier metadata back, so that the caller can write it with plain rounding.
pub(super) fn run(
    source: &Source,
    outputs: &mut [Output],
    settings: &Settings,
    journal: &mut Journal,
    progress: &dyn Progress,
) -> Result<Vec<SearchResult>> {
    let original = StreamedModel::new(source)?;
    let dataset = Dataset::new(&original, settings)?;
    let mut plain_metadata = Vec::new();
    for output in outputs.iter_mut() {
        plain_metadata.push(output.plan.metadata.clone());
        record_settings(&mut output.plan.metadata, settings, dataset.token_count());
    }
    let results = calibrate_outputs(&original, outputs, dataset, settings, journal, progress)?;
    for (index, metadata) in plain_metadata.into_iter().enumerate() {
        if results[index].files.is_none() {
            outputs[index].plan.metadata = metadata;
        }
    }
    Ok(results)
}

/// Adds the keys that say how a file was calibrated.
fn record_settings(metadata: &mut Metadata, settings: &Settings, tokens: usize) {
    metadata.set("quantize.calibration.method", METHOD);
    metadata.set("quantize.calibration.seed", settings.seed);
    metadata.set("quantize.calibration.tokens", tokens as u64);
    metadata.set("quantize.calibration.rescaled", !settings.keep_channels);
}

/// Runs the six steps that this file's header lists.
fn calibrate_outputs(
    original: &StreamedModel,
    outputs: &[Output],
    dataset: Dataset,
    settings: &Settings,
    journal: &mut Journal,
    progress: &dyn Progress,
) -> Result<Vec<SearchResult>> {
    let pool = Pool::like_rayon();
    let workload = Workload::new(original, &dataset, settings, outputs.len());
    // The smallest of the plainly rounded models generates the samples, since it is the fastest.
    let smallest = (0..outputs.len())
        .min_by_key(|&index| outputs[index].plan.tensor_bytes())
        .unwrap_or(0);
    let smallest_plan = &*outputs[smallest].plan;
    journal.resume(fingerprint::of_outputs(outputs)?, progress);

    // Step 1: write the outputs with plain rounding, and map them.
    let staged = write_plainly(outputs, progress)?;
    let mut sources = Vec::new();
    for output in &staged {
        sources.push(output.files.as_source()?);
    }
    let models = sources.iter().map(StreamedModel::new).collect::<Result<Vec<_>>>()?;

    // Tell the user what the rest will take.
    let saved_samples = journal.samples();
    let mut unfinished_layers = journal.finished_layers()..original.layer_count();
    let has_output_hessians =
        journal.embedding_hessian().is_ok() && unfinished_layers.all(|layer| journal.output_hessians(layer).is_ok());
    let remaining = RemainingWork {
        samples: if saved_samples.is_some() { 0 } else { workload.samples },
        backward_pass: !has_output_hessians,
        first_layer: journal.finished_layers(),
    };
    let times = workload.measure_unit_times(&pool, original, &models[smallest], smallest_plan);
    let time = workload.duration(&times, remaining);
    progress.note(&format!(
        "calibrating on {} tokens will take roughly {} and {} of memory",
        workload.tokens,
        text::duration(time),
        text::size(workload.peak_memory(smallest_plan))
    ));

    // Step 2: get the samples.
    let samples = match saved_samples {
        Some(tokens) => tokens.chunks(SAMPLE_LEN).map(Vec::from).collect(),
        None => {
            let samples = samples::generate(
                &pool,
                &models[smallest],
                workload.samples,
                settings.seed,
                workload.resident_weight_bytes(),
                progress,
            )?;
            journal.save_samples(&samples.concat())?;
            progress.milestone("sampled the text");
            samples
        }
    };
    let (held_out_samples, calibration_samples) = samples.split_at(settings.held_out_samples);

    // Step 3: measure plain rounding.
    let evaluator = HeldOutEvaluator::new(&pool, original, held_out_samples)?;
    let plain_divergences = evaluator.divergences(&models)?;

    // Step 4: run the backward pass.
    if !has_output_hessians {
        let scratch_folder = journal.create_folder()?.to_owned();
        let backprop = ModelBackprop {
            pool: &pool,
            streamed: original,
            sequences: &dataset.sequences,
            scratch_folder: &scratch_folder,
        };
        let mut recorder = Recorder::new(&pool, original, settings.seed, Some(journal));
        backprop.run(&mut recorder, "Backward pass", progress)?;
    }

    // Step 5: calibrate.
    let (sequences, token_weights) = dataset.into_sequences(calibration_samples);
    let mut quantized = Vec::new();
    for (index, output) in outputs.iter().enumerate() {
        let quantizer = MatrixQuantizer {
            pool: &pool,
            staged: &staged[index],
            max_beams: settings.beams,
        };
        quantized.push(QuantizedModel {
            streamed: &models[index],
            calibrator: ModelCalibrator::new(quantizer, output.plan, &token_weights, !settings.keep_channels),
        });
    }
    let counts = layerwise::calibrate(&pool, original, quantized, &sequences, journal, progress)?;
    mapped::check_unchanged(&original.source.files)?;

    // Step 6: measure the calibrated models, and keep those that are better.
    let calibrated_divergences: Vec<Estimate> = sources
        .iter()
        .map(|source| calibrated_divergence(&evaluator, source).unwrap_or(WORST_DIVERGENCE))
        .collect();
    let mut results = Vec::new();
    for (index, output) in staged.into_iter().enumerate() {
        let outcome = SearchOutcome {
            tokens: workload.tokens,
            counts: counts[index],
            plain: plain_divergences[index],
            calibrated: calibrated_divergences[index],
            held_out_tokens: evaluator.scored_tokens(),
        };
        let files = if outcome.helped() { Some(output.files) } else { None };
        results.push(SearchResult { files, outcome });
    }
    Ok(results)
}

/// Writes every output with plain rounding, under a temporary name. All the files are created before any is filled, so
/// that a bad path is reported early.
fn write_plainly<'a>(outputs: &'a [Output], progress: &dyn Progress) -> Result<Vec<StagedWriter<'a>>> {
    let mut staged = Vec::new();
    for output in outputs {
        staged.push(StagedWriter::create(output.plan, output.path)?);
    }
    for output in &staged {
        output.fill("Rounding plainly", progress)?;
    }
    Ok(staged)
}

/// Measures a calibrated output. The model is loaded afresh, because rescaling may have changed its norms, of which a
/// loaded model holds copies.
fn calibrated_divergence(evaluator: &HeldOutEvaluator, output: &Source) -> Result<Estimate> {
    let model = StreamedModel::new(output)?;
    Ok(evaluator.divergences(&[model])?[0])
}
