//! Defines the reports that converting and quantizing return. They serialize to what the commands print for `--json`,
//! and the program draws its tables from them. All sizes are in bytes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::Recipe;
use super::calibrate::CalibratedOutput;
use crate::common::diagnostic::Diagnostic;
use crate::common::error::Result;
use crate::common::json;
use crate::engine::{MemoryToRun, RunSettings};
use crate::gguf::{TensorType, TypeShare};
use crate::source::{LeftOut, Source};
use crate::write::repack::LayoutReport;
use crate::write::report::{Written, WrittenFile};
use crate::{embed, evaluate};

/// The result of [`quantize`](super::quantize()).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// One report for each target, in the order of the targets.
    pub outputs: Vec<OutputReport>,
    /// The comparison of the outputs with the source, if validation was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub validation: Option<evaluate::Report>,
    /// The same for an embedding model or a reranker. At most one of the two is set, and JSON calls either `validation`.
    #[serde(rename = "validation", skip_serializing_if = "Option::is_none")]
    pub embedding_validation: Option<embed::ValidationReport>,
    /// The estimated cost of calibrating on this machine, for a dry run with calibration.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calibration: Option<CalibrationCost>,
    /// The table and the plot that were written beside the models.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub side_files: Vec<WrittenFile>,
}

impl Report {
    /// Starts the report of a job that has these outputs, and has measured nothing.
    pub(super) fn new(outputs: Vec<OutputReport>) -> Self {
        Self {
            outputs,
            validation: None,
            embedding_validation: None,
            calibration: None,
            side_files: Vec::new(),
        }
    }

    /// Returns whether the output with this index has been validated, and has failed.
    pub(super) fn has_failed(&self, index: usize) -> bool {
        self.validation
            .as_ref()
            .is_some_and(|report| !report.models[index].passed)
            || self
                .embedding_validation
                .as_ref()
                .is_some_and(|report| !report.models[index].passed)
    }

    /// Returns whether every output passed its validation. It returns true if there was no validation.
    pub fn passed(&self) -> bool {
        !(0..self.outputs.len()).any(|index| self.has_failed(index))
    }
}

/// Describes one model that was written, or that a dry run would write.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OutputReport {
    /// The model's file, or its shards.
    #[serde(flatten)]
    pub written: Written,
    /// The number of weights.
    pub parameters: u64,
    /// The average number of bits of tensor data for each weight.
    pub bits_per_weight: f64,
    /// The share of the model that each tensor type has, with the largest share first.
    pub types: Vec<TypeShare>,
    /// The size of the source's files.
    pub source_bytes: u64,
    /// The average number of bits for each weight in the source.
    pub source_bits_per_weight: f64,
    /// The fallback types that some tensors got because of their row lengths.
    pub substitutions: Vec<Substitution>,
    /// The parts of the checkpoint that were not converted.
    pub left_out: Vec<LeftOut>,
    /// The projector that was written beside the model. All outputs of one job share it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mmproj: Option<Box<OutputReport>>,
    /// The kinds of text that get other token ids from this file than from the checkpoint's own tokenizer.
    pub tokenizer_differences: Vec<String>,
    /// The ids of the checkpoint's end tokens that do not end a reply of this file, since GGUF has keys for only three.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub lost_end_tokens: Vec<u32>,
    /// The number of base tensors that the output changes, if it is a GGUF adapter.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adapted_tensors: Option<usize>,
    /// The number of tensors that got the interleaved layout, if the file type is one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layout: Option<LayoutReport>,
    /// The results of calibration, if the model was calibrated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calibration: Option<CalibrationReport>,
    /// The existing file that was left in place, if the model failed its validation and was saved under another name.
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "json::optional_path")]
    pub kept_older: Option<PathBuf>,
    /// The details that only a dry run reports.
    #[serde(flatten)]
    pub dry_run: Option<DryRun>,
}

/// A group of tensors that got a fallback type, because the chosen type's block size does not divide their row length.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Substitution {
    /// The type that was chosen.
    pub wanted: TensorType,
    /// The number of weights in one block of the chosen type.
    pub block_size: usize,
    /// The fallback type that was used instead.
    pub used: TensorType,
    /// The tensors' names.
    pub tensors: Vec<String>,
    /// The total number of weights in those tensors.
    pub weights: u64,
}

/// The details of a file that would be written.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DryRun {
    /// The file's tensors, in the order in which they would be written.
    pub tensors: Vec<PlannedTensor>,
    /// The memory that running the file takes, or `None` if ggmill does not run its architecture.
    pub memory: Option<MemoryToRun>,
}

/// One tensor of a dry run, with its type and the rule that chose that type.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PlannedTensor {
    /// The tensor's name.
    pub name: String,
    /// The tensor's dimensions, in GGUF's order, which has the row length first.
    pub shape: Vec<usize>,
    /// The tensor's type in the output.
    #[serde(rename = "type")]
    pub tensor_type: TensorType,
    /// The tensor's size in the output.
    pub bytes: u64,
    /// The rule or option that chose the output type.
    pub rule: Diagnostic,
    /// The tensor's type in the source.
    pub source_type: TensorType,
    /// The type that the rule asked for, if a fallback replaced it because its block size does not divide the row
    /// length.
    pub instead_of: Option<TensorType>,
    /// Whether the tensor is quantized with an importance matrix.
    pub has_importance: bool,
}

/// An estimate of what calibration takes on this machine.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CalibrationCost {
    /// The number of tokens that calibration would run on.
    pub tokens: usize,
    /// The time that calibration would take.
    pub seconds: u64,
    /// The peak memory use of calibration.
    pub memory_bytes: u64,
}

/// The results of calibrating one file. The optional members are `None` if the model did not have to be run, because
/// the output type could already represent its weights exactly, as it can after quantization-aware training.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CalibrationReport {
    /// The number of tensors that were stored without loss, because they already lay on a quantization grid.
    pub kept_on_grid: usize,
    /// The number of tokens that calibration ran on.
    pub tokens: Option<usize>,
    /// Whether the result is better than quantizing without calibration. If it is not, the file has the uncalibrated
    /// weights.
    pub helped: bool,
    /// The mean KL divergence from the source without calibration, measured on held-out tokens.
    pub kld_plain: Option<f64>,
    /// The mean KL divergence from the source with calibration, measured on the same held-out tokens.
    pub kld_calibrated: Option<f64>,
    /// The number of held-out tokens, which calibration itself did not use.
    pub held_out_tokens: usize,
    /// The number of matrices that were calibrated.
    pub matrices: usize,
    /// The number of those matrices that got only importance-weighted rounding, because too few tokens reached them.
    pub matrices_with_few_tokens: usize,
    /// The number of those matrices that got only importance-weighted rounding, because the Cholesky factorization of
    /// their Hessians failed.
    pub matrices_without_factor: usize,
}

impl CalibrationReport {
    /// Summarizes the result that calibration returned for one output.
    pub(super) fn new(finished: &CalibratedOutput) -> Self {
        let Some(search) = &finished.search else {
            return Self {
                kept_on_grid: finished.on_grid,
                tokens: None,
                helped: finished.grid_was_hidden,
                kld_plain: None,
                kld_calibrated: None,
                held_out_tokens: 0,
                matrices: 0,
                matrices_with_few_tokens: 0,
                matrices_without_factor: 0,
            };
        };
        Self {
            kept_on_grid: finished.on_grid,
            tokens: Some(search.tokens),
            helped: search.helped(),
            kld_plain: Some(search.plain.value),
            kld_calibrated: Some(search.calibrated.value),
            held_out_tokens: search.held_out_tokens,
            matrices: search.counts.matrices,
            matrices_with_few_tokens: search.counts.few_tokens,
            matrices_without_factor: search.counts.no_factor,
        }
    }
}

/// Groups the tensors that got a fallback type by the type that was wanted and the type that was used.
fn substitutions(recipe: &Recipe) -> Vec<Substitution> {
    let mut by_types = BTreeMap::new();
    for (tensor, wanted) in recipe.substitutions() {
        let entry = by_types.entry((wanted, tensor.ty)).or_insert_with(|| Substitution {
            wanted,
            block_size: wanted.block_len(),
            used: tensor.ty,
            tensors: Vec::new(),
            weights: 0,
        });
        entry.tensors.push(tensor.name.clone());
        entry.weights += tensor.origin.weight_count() as u64;
    }
    by_types.into_values().collect()
}

impl DryRun {
    /// Lists the tensors of `recipe`, and estimates the memory to run its output with `run_settings`.
    pub(super) fn new(recipe: &Recipe, run_settings: RunSettings) -> Self {
        let mut tensors = Vec::new();
        for (tensor, choice) in recipe.plan.tensors.iter().zip(&recipe.choices) {
            tensors.push(PlannedTensor {
                name: tensor.name.clone(),
                shape: tensor.shape.clone(),
                tensor_type: tensor.ty,
                bytes: tensor.byte_len(),
                rule: choice.rule.clone(),
                source_type: tensor.origin.ty,
                instead_of: choice.instead_of,
                has_importance: tensor.importance.is_some(),
            });
        }
        Self {
            tensors,
            memory: MemoryToRun::new(&recipe.plan.metadata, recipe.plan.tensor_bytes(), run_settings).ok(),
        }
    }
}

impl OutputReport {
    /// Describes the model that `recipe` makes of `source` at the path `output`. The caller fills in the members that
    /// concern adapters, projectors, calibration, validation and dry runs.
    pub(super) fn new(source: &Source, recipe: &Recipe, output: &Path) -> Result<Self> {
        let plan = &recipe.plan;
        let sizes = plan
            .tensors
            .iter()
            .map(|tensor| (tensor.ty, tensor.origin.weight_count(), tensor.byte_len()));
        Ok(Self {
            written: Written::new(plan, output)?,
            parameters: plan.weight_count() as u64,
            bits_per_weight: plan.bits_per_weight(),
            types: TypeShare::tally(sizes),
            source_bytes: source.file_bytes(),
            source_bits_per_weight: source.bits_per_weight(),
            substitutions: substitutions(recipe),
            left_out: source.left_out.clone(),
            mmproj: None,
            tokenizer_differences: source.tokenizer_losses.differing_texts.clone(),
            lost_end_tokens: source.tokenizer_losses.end_tokens.clone(),
            adapted_tensors: None,
            layout: recipe.repacked.clone(),
            calibration: None,
            kept_older: None,
            dry_run: None,
        })
    }
}
