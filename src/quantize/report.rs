//! What converting or quantizing did, as data. Its JSON is that of the commands' `--json`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::Recipe;
use super::calibrate::Finished;
use crate::common::diagnostic::Diagnostic;
use crate::common::error::Result;
use crate::common::json;
use crate::engine::RunSettings;
use crate::evaluate;
use crate::gguf::{TensorType, TypeShare};
use crate::source::Source;
use crate::write::Plan;
use crate::write::repack::LayoutReport;
use crate::write::report::{Written, WrittenFile};

/// The result of [`quantize`](super::quantize()).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// A report for each target, in order.
    pub outputs: Vec<OutputReport>,
    /// How the outputs compare with the source, if that was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub validation: Option<evaluate::Report>,
    /// In a dry run, what calibrating would take on this machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calibration: Option<CalibrationCost>,
    /// The table and the plot that were written beside the models.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub side_files: Vec<WrittenFile>,
}

impl Report {
    /// Whether every output passed its validation. That is true if there was none.
    pub fn passed(&self) -> bool {
        self.validation.as_ref().is_none_or(evaluate::Report::passed)
    }
}

/// One model that was written, or that a dry run would write.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OutputReport {
    /// Its file or its shards.
    #[serde(flatten)]
    pub written: Written,
    /// The number of weights.
    pub parameters: u64,
    /// The size of the tensors in bits, over the number of weights.
    pub bits_per_weight: f64,
    /// The tensors of each type, with the largest share first.
    pub types: Vec<TypeShare>,
    /// The size of the source's files.
    pub source_bytes: u64,
    /// The source's bits for each weight.
    pub source_bits_per_weight: f64,
    /// The types that stand in for others.
    pub substitutions: Vec<Substitution>,
    /// The parts of the checkpoint beside its text model.
    pub left_out: Vec<LeftOut>,
    /// The kinds of text that get other token ids from this file than from the checkpoint's own tokenizer.
    pub tokenizer_differences: Vec<String>,
    /// For a GGUF adapter, how many of its base's tensors it changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adapted_tensors: Option<usize>,
    /// For an interleaved file type, which tensors have that layout.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layout: Option<LayoutReport>,
    /// How calibration went.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calibration: Option<CalibrationReport>,
    /// If the model failed its validation and was therefore given another name, the older file that stays as it was.
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "json::optional_path")]
    pub kept_older: Option<PathBuf>,
    /// What only a dry run reports.
    #[serde(flatten)]
    pub dry_run: Option<DryRun>,
}

/// Tensors that got another type than the one chosen for them, because its blocks do not divide their rows.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Substitution {
    /// The type that was chosen.
    pub wanted: TensorType,
    /// The number of weights in one of its blocks.
    pub block_size: usize,
    /// The type that stands in.
    pub used: TensorType,
    /// The tensors' names.
    pub tensors: Vec<String>,
    /// The number of weights in them.
    pub weights: u64,
}

/// A part of a checkpoint that is not in the output, such as a vision tower.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LeftOut {
    /// What the part is.
    pub part: String,
    /// Its size in the checkpoint.
    pub bytes: u64,
}

/// The details of a file that would be written.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DryRun {
    /// Each tensor, in the order of the file.
    pub tensors: Vec<PlannedTensor>,
    /// The memory to run the file, if ggmill runs its family.
    pub memory: Option<MemoryToRun>,
}

/// A tensor's type, and the rule that chose it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PlannedTensor {
    /// The tensor's name.
    pub name: String,
    /// Its dimensions, in GGUF's order.
    pub shape: Vec<usize>,
    /// The type that it gets.
    #[serde(rename = "type")]
    pub tensor_type: TensorType,
    /// Its size in that type.
    pub bytes: u64,
    /// Why it gets that type.
    pub rule: Diagnostic,
    /// Its type in the source.
    pub source_type: TensorType,
    /// The type that the rule asked for, if its blocks do not divide the tensor's rows.
    pub instead_of: Option<TensorType>,
    /// Whether it is rounded with an importance matrix.
    pub has_importance: bool,
}

/// The memory that running a file takes, with a full context.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MemoryToRun {
    /// The tokens of context that the figures are for.
    pub context: usize,
    /// The size of the tensors.
    pub weights_bytes: u64,
    /// The size of the KV cache and of any recurrent state.
    pub kv_cache_bytes: u64,
    /// The size of the buffers of a forward pass, and of the program itself.
    pub buffer_bytes: u64,
    /// The sum of those three.
    pub total_bytes: u64,
}

impl MemoryToRun {
    /// `None` for a family that ggmill does not run.
    pub(super) fn new(plan: &Plan, usage: RunSettings) -> Option<Self> {
        let footprint = usage.footprint(&plan.metadata).ok()?;
        Some(Self {
            context: footprint.context,
            weights_bytes: plan.tensor_bytes(),
            kv_cache_bytes: footprint.cache,
            buffer_bytes: footprint.buffers,
            total_bytes: plan.tensor_bytes().saturating_add(footprint.total()),
        })
    }
}

/// An estimate of what calibration takes on this machine.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CalibrationCost {
    /// How many tokens it would run on.
    pub tokens: usize,
    /// How long it would take.
    pub seconds: u64,
    /// Its peak memory.
    pub memory_bytes: u64,
}

/// How the calibration of one file went. The members that are options are `None` if no search ran, because the weights
/// already lay on the type's grid.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CalibrationReport {
    /// How many tensors were kept exactly, on the grid that they already had.
    pub kept_on_grid: usize,
    /// How many tokens calibration ran on.
    pub tokens: Option<usize>,
    /// Whether the result is better than plain rounding. If not, the file has plain rounding.
    pub helped: bool,
    /// The mean KL divergence of plain rounding, on tokens that calibration did not use.
    pub kld_plain: Option<f64>,
    /// The mean KL divergence of calibrated rounding, on the same tokens.
    pub kld_calibrated: Option<f64>,
    /// How many tokens those two figures are from.
    pub held_out_tokens: usize,
    /// How many matrices were calibrated.
    pub matrices: usize,
    /// How many of those got only weighted rounding, because too few tokens reached them.
    pub matrices_with_few_tokens: usize,
    /// How many got only weighted rounding, because their Hessians had no Cholesky factor.
    pub matrices_without_factor: usize,
}

impl CalibrationReport {
    pub(super) fn new(finished: &Finished) -> Self {
        let search = finished.search.as_ref();
        Self {
            kept_on_grid: finished.on_grid,
            tokens: search.map(|search| search.tokens),
            helped: search.map_or(finished.grid_was_hidden, |search| search.helped()),
            kld_plain: search.map(|search| search.plain.value),
            kld_calibrated: search.map(|search| search.calibrated.value),
            held_out_tokens: search.map_or(0, |search| search.held_out_tokens),
            matrices: search.map_or(0, |search| search.counts.matrices),
            matrices_with_few_tokens: search.map_or(0, |search| search.counts.few_tokens),
            matrices_without_factor: search.map_or(0, |search| search.counts.no_factor),
        }
    }
}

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
    pub(super) fn new(recipe: &Recipe, usage: RunSettings) -> Self {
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
            memory: MemoryToRun::new(&recipe.plan, usage),
        }
    }
}

impl OutputReport {
    pub(super) fn new(source: &Source, recipe: &Recipe, output: &Path) -> Result<Self> {
        let plan = &recipe.plan;
        let sizes = plan
            .tensors
            .iter()
            .map(|tensor| (tensor.ty, tensor.origin.weight_count(), tensor.byte_len()));
        let left_out = source.left_out.iter().map(|(&part, &bytes)| LeftOut {
            part: part.into(),
            bytes,
        });
        Ok(Self {
            written: Written::new(plan, output)?,
            parameters: plan.weight_count() as u64,
            bits_per_weight: plan.bits_per_weight(),
            types: TypeShare::tally(sizes),
            source_bytes: source.file_bytes(),
            source_bits_per_weight: source.bits_per_weight(),
            substitutions: substitutions(recipe),
            left_out: left_out.collect(),
            tokenizer_differences: source.tokenizer_differences.clone(),
            adapted_tensors: None,
            layout: recipe.repacked.clone(),
            calibration: None,
            kept_older: None,
            dry_run: None,
        })
    }
}
