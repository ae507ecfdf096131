//! Calibration (`ggmill quantize --calibrate`): post-training quantization that chooses better values for the same
//! standard GGUF blocks, and needs no data set from the user.
//!
//! The quantize job calls [`stage`] with a plan for each file. Each file is first written with plain rounding, which is
//! what llama-quantize does without an importance matrix. Its matrices are then quantized again, one after another, and
//! overwritten in place. The result is kept only if its KL divergence from the original is below that of plain
//! rounding.
//!
//! | Step | Module | Published method |
//! |---|---|---|
//! | Run the steps below in order | `pipeline` | |
//! | Choose the calibration tokens | `dataset` | |
//! | Accumulate the Hessian of each matrix's output, and of the embedding, by a backward pass | `fisher_loss`, `recorder`, `output_hessian`, `vocabulary_hessian` | K-FAC |
//! | Run the original and the quantized models layer by layer | `layerwise`, `model_calibrator` | |
//! | Quantize the matrices that share an input, by the next four steps | `matrix_quantizer` | |
//! | Accumulate the Hessian of that input | `hessian` | GPTQ |
//! | Correct for the error of earlier matrices | `drift` | QEP |
//! | Rescale the input channels, if the user asks | `rescale` | AWQ, SmoothQuant |
//! | Round with error feedback | `block_rounder`, `feedback`, `row_feedback`, `beam`, `grids` | GPTQ, BlockLDLQ, YAQA |
//! | Compare the result with plain rounding | `held_out` | |
//!
//! Each of those modules cites its papers, and says where it departs from them. Before any of this, the search for a
//! target size asks `pricing` what each type would cost each matrix.
//!
//! A *grid* is the set of values `scale·level + minimum` that a group of weights can take. Weights that already lie on
//! a grid of their type, as after quantization-aware training, are stored exactly, and skip all these steps.

mod beam;
mod block_rounder;
mod cholesky;
mod dataset;
mod drift;
mod estimate;
mod feedback;
mod fingerprint;
mod fisher_loss;
mod grids;
mod held_out;
mod hessian;
mod journal;
mod layerwise;
mod matrix;
mod matrix_quantizer;
mod model_calibrator;
pub(super) mod options;
mod output_hessian;
mod pipeline;
pub(super) mod pricing;
mod recorder;
#[cfg(test)]
mod reference;
mod rescale;
mod row_feedback;
mod vocabulary_hessian;

use std::path::Path;

use crate::arch::layer_of;
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::dataset::CalibrationText;
use crate::evaluate::Estimate;
use crate::source::Source;
use crate::write::{OnGrid, OutputTensor, Plan, StagedFiles};
pub(crate) use estimate::cost;
pub(crate) use journal::Journal;
use matrix::{grid_for, is_calibratable};
use model_calibrator::MatrixCounts;
pub(super) use pipeline::open_journal;
pub(super) use rescale::{column_energies, optimal_scales};

/// The value of `quantize.calibration.method` in a file whose weights were kept on their grid, with no search.
const EXACT_GRID_METHOD: &str = "ggmill exact grid";
/// The most tensors that [`has_hidden_grid`] examines.
const TENSORS_CHECKED_FOR_GRID: usize = 4;

/// The user's [`Calibration`](options::Calibration) options, with the effort turned into numbers and any text file
/// read.
///
/// The `Debug` output of this struct is hashed into the journal's fingerprint. Renaming it or a field therefore makes
/// existing journals unusable.
#[derive(Debug)]
pub(crate) struct Settings {
    /// The minimum and the maximum number of calibration tokens, not counting the user's own text. Models with wider
    /// matrices get more tokens.
    pub tokens: [usize; 2],
    /// Between those limits, the number of tokens for each column of the widest matrix.
    pub tokens_per_column: f32,
    /// The width of the beam search for short rows. Longer rows get fewer beams.
    pub beams: usize,
    /// The number of extra samples that the model generates, on which the result is compared with plain rounding.
    pub held_out_samples: usize,
    /// The user's own calibration text, which is used in addition to the built-in corpus and the model's samples.
    pub text: Option<CalibrationText>,
    /// The seed for sampling text from the model.
    pub seed: u64,
    /// Whether to skip channel rescaling, so that LoRA adapters for the original model still apply.
    pub keep_channels: bool,
}

/// One model file (or set of shards) that calibration is to write.
pub(crate) struct Output<'a> {
    /// The metadata and each tensor's type. Calibration adds keys to the metadata that record how the file was made.
    pub plan: &'a mut Plan,
    /// The final name of the file.
    pub path: &'a Path,
}

/// An output that is completely written, but still has a temporary name, so it has not replaced any older file.
pub(crate) struct CalibratedOutput {
    pub files: StagedFiles,
    /// The number of tensors whose weights already lay on a grid, and were stored exactly.
    pub on_grid: usize,
    /// Whether plain rounding would have missed the grid of any such tensor, and so changed its weights.
    pub grid_was_hidden: bool,
    /// The outcome of the search for better rounding. It is `None` if no search ran, because all the layers' tensors
    /// lay on a grid.
    pub search: Option<SearchOutcome>,
}

/// How the search for better rounding went for one output.
#[derive(Clone, Copy)]
pub(crate) struct SearchOutcome {
    /// The number of calibration tokens.
    pub tokens: usize,
    pub counts: MatrixCounts,
    /// The mean KL divergence of the plainly rounded model from the original, on the held-out tokens.
    pub plain: Estimate,
    /// The mean KL divergence of the calibrated model from the original, on the held-out tokens.
    pub calibrated: Estimate,
    /// The number of tokens that were scored, none of which calibration used.
    pub held_out_tokens: usize,
}

impl SearchOutcome {
    /// Whether calibration beat plain rounding. If it did not, the file is written with plain rounding.
    pub fn helped(&self) -> bool {
        self.calibrated.value < self.plain.value
    }
}

/// Whether calibration would store weights exactly that plain rounding changes. A job without calibration uses this to
/// recommend it, so only a few tensors, spread evenly over the model, are examined.
pub(crate) fn has_hidden_grid(plan: &Plan) -> bool {
    let with_grids: Vec<&OutputTensor> = plan
        .tensors
        .iter()
        .filter(|tensor| grid_for(tensor).is_some())
        .collect();
    let step = with_grids.len().div_ceil(TENSORS_CHECKED_FOR_GRID).max(1);
    let mut examined = with_grids.iter().rev().step_by(step);
    examined.any(|tensor| tensor.on_grid() == OnGrid::MissedByEncoder)
}

/// Marks the tensors whose weights already lie on a grid, so that the writer stores them exactly. Returns whether plain
/// rounding would have changed any of them.
fn mark_tensors_on_grid(plan: &mut Plan) -> bool {
    let mut grid_was_hidden = false;
    for tensor in &mut plan.tensors {
        let found = tensor.on_grid();
        tensor.preserves_exact_blocks = found != OnGrid::No;
        grid_was_hidden |= found == OnGrid::MissedByEncoder;
    }
    if grid_was_hidden {
        plan.metadata.set("quantize.calibration.method", EXACT_GRID_METHOD);
    }
    grid_was_hidden
}

/// Whether any tensor is left for the search to improve. In a model that has tensors on a grid, the embedding and the
/// output matrix alone do not start a search: only the layers' tensors count.
fn needs_search(plan: &Plan) -> bool {
    let has_tensors_on_grid = plan.tensors.iter().any(|tensor| tensor.preserves_exact_blocks);
    plan.tensors
        .iter()
        .any(|tensor| is_calibratable(tensor) && (!has_tensors_on_grid || layer_of(&tensor.name).is_some()))
}

/// Refuses a job that asks for an interleaved type, or that has no tensor that calibration could improve.
fn check_types(outputs: &[Output]) -> Result<()> {
    let all_tensors = || outputs.iter().flat_map(|output| &output.plan.tensors);
    if all_tensors().any(|tensor| tensor.ty.is_interleaved()) {
        let problem = "writes plain layouts; calibrate to Q4_0, then use `ggmill repack`";
        return Err(Error::invalid_options(diagnostic![Setting::Calibrate, " ", problem]));
    }
    if !all_tensors().any(is_calibratable) {
        let problem = "has nothing to do: no tensor is rounded to a type that it improves";
        return Err(Error::invalid_options(diagnostic![Setting::Calibrate, " ", problem]));
    }
    Ok(())
}

/// Calibrates all `outputs`, and writes them under temporary names. The results are in the order of `outputs`.
///
/// If a search runs and there is no `journal` yet, one is opened there. The caller should discard it once the files have
/// their final names.
pub(crate) fn stage(
    source: &Source,
    mut outputs: Vec<Output>,
    settings: &Settings,
    journal: &mut Option<Journal>,
    progress: &dyn Progress,
) -> Result<Vec<CalibratedOutput>> {
    check_types(&outputs)?;
    let mut hidden_grids = Vec::new();
    let mut to_search = Vec::new();
    for Output { plan, path } in &mut outputs {
        hidden_grids.push(mark_tensors_on_grid(plan));
        if needs_search(plan) {
            to_search.push(Output { plan, path });
        }
    }

    let mut results = Vec::new();
    if let Some(first) = to_search.first() {
        let journal = match journal {
            Some(journal) => journal,
            None => journal.insert(open_journal(source, settings, first.path, to_search.len())?),
        };
        results = pipeline::run(source, &mut to_search, settings, journal, progress)?;
    }

    let mut results = results.into_iter();
    let mut finished = Vec::new();
    for (Output { plan, path }, grid_was_hidden) in outputs.into_iter().zip(hidden_grids) {
        let result = if needs_search(plan) { results.next() } else { None };
        let search = result.as_ref().map(|result| result.outcome);
        let files = match result.and_then(|result| result.files) {
            Some(calibrated) => calibrated,
            // Either no search was needed, or it did not help.
            None => plan.stage(path, "Rounding plainly", progress)?,
        };
        finished.push(CalibratedOutput {
            files,
            on_grid: plan
                .tensors
                .iter()
                .filter(|tensor| tensor.preserves_exact_blocks)
                .count(),
            grid_was_hidden,
            search,
        });
    }
    Ok(finished)
}
