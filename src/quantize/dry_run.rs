//! Reports how large a model's outputs would be, how much memory they would need to run, and what calibrating them
//! would cost, without writing anything. This serves dry runs of converting and quantizing, and [`list_types`].

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::budget::MixSearch;
use super::calibrate::{self, Settings};
use super::report::{CalibrationCost, DryRun, OutputReport, Report};
use super::{FileType, Options, Recipe};
use crate::common::error::Result;
use crate::common::progress::Progress;
use crate::common::{json, text};
use crate::engine::{MemoryToRun, RunSettings};
use crate::source::Source;

/// Reports the file that `recipe` would write to `output`. The memory to run it is estimated for `run_settings`.
pub(super) fn report_output(
    source: &Source,
    recipe: &Recipe,
    output: &Path,
    run_settings: RunSettings,
    progress: &dyn Progress,
) -> Result<OutputReport> {
    if !source.has_weights && recipe.plan.tensors.iter().any(|tensor| tensor.ty.is_ternary()) {
        progress.note("only the headers were fetched, so whether the weights are ternary was not checked");
    }
    Ok(OutputReport {
        dry_run: Some(DryRun::new(recipe, run_settings)),
        ..OutputReport::new(source, recipe, output)?
    })
}

/// Tells the user what a calibrated target size will cost, before `search` takes its long time to measure the tensors.
pub(super) fn announce_cost(
    source: &Source,
    search: &MixSearch,
    settings: &Settings,
    progress: &dyn Progress,
) -> Result<()> {
    let cost = calibrate::cost(source, &search.outlines(), settings, /* is_priced */ true)?;
    progress.note(&format!(
        "the whole job would take roughly {} and {} of memory; this dry run now measures the tensors, for roughly {} of that",
        text::duration(cost.time),
        text::size(cost.memory),
        text::duration(cost.pricing_time)
    ));
    Ok(())
}

/// Reports a dry run of a whole quantization job. `outputs` has the recipe and the output path of each target.
pub(super) fn report(
    source: &Source,
    outputs: &[(Recipe, PathBuf)],
    options: &Options,
    calibration: Option<&Settings>,
    progress: &dyn Progress,
) -> Result<Report> {
    let mut report = Report::new(Vec::new());
    for (recipe, path) in outputs {
        report
            .outputs
            .push(report_output(source, recipe, path, options.run_settings(), progress)?);
    }
    if let Some(settings) = calibration {
        let plans: Vec<_> = outputs.iter().map(|(recipe, _)| &recipe.plan).collect();
        let cost = calibrate::cost(source, &plans, settings, options.has_size_targets())?;
        report.calibration = Some(CalibrationCost {
            tokens: cost.tokens,
            seconds: cost.time.as_secs(),
            memory_bytes: cost.memory,
        });
    }
    Ok(report)
}

/// The size that a model would have in one file type.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TypeSize {
    /// The file type.
    #[serde(rename = "type", serialize_with = "json::displayed")]
    pub file_type: FileType,
    /// The size of the file in bytes.
    pub bytes: u64,
    /// The average number of bits of tensor data for each weight.
    pub bits_per_weight: f64,
    /// The memory that running the file takes, or `None` if ggmill does not run its architecture.
    pub memory: Option<MemoryToRun>,
    /// Whether this type can be written only with an importance matrix or with calibration.
    pub needs_importance: bool,
    /// Whether some tensors get a larger fallback type, because this type's block size does not divide their row
    /// length.
    pub has_substitutions: bool,
}

/// The result of [`list_types`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TypeList {
    /// The types, from the smallest file to the largest.
    pub types: Vec<TypeSize>,
}

/// Lists the size and the memory of each file type that can be made from `source`. The options' targets are not used.
pub fn list_types(source: &Source, options: &Options) -> Result<TypeList> {
    let mut recipe_options = options.for_recipes(source)?;
    recipe_options.is_provisional = true;
    let has_experts = source.tensors.iter().any(|tensor| tensor.name.contains("_exps."));
    let mut recipes = Vec::new();
    for &file_type in FileType::ALL {
        // COPY has no type of its own, and an interleaved layout has the same size as plain Q4_0.
        let Some((_, base_type)) = file_type.id_and_base() else {
            continue;
        };
        if base_type.is_interleaved() || (file_type == FileType::MXFP4_MOE && !has_experts) {
            continue;
        }
        if let Ok(recipe) = Recipe::new(source, &recipe_options.with_type(file_type), &()) {
            recipes.push((file_type, recipe));
        }
    }
    // If no type can be made, the error for Q8_0 is returned. That type has the fewest requirements of its own.
    if recipes.is_empty() {
        Recipe::new(source, &recipe_options.with_type(FileType::Q8_0), &())?;
    }

    recipes.sort_by_key(|(_, recipe)| recipe.plan.tensor_bytes());
    let mut types = Vec::new();
    for (file_type, recipe) in recipes {
        types.push(TypeSize {
            file_type,
            bytes: recipe.plan.file_bytes("model.gguf".as_ref())?,
            bits_per_weight: recipe.plan.bits_per_weight(),
            memory: MemoryToRun::new(
                &recipe.plan.metadata,
                recipe.plan.tensor_bytes(),
                options.run_settings(),
            )
            .ok(),
            needs_importance: recipe.first_tensor_missing_importance(file_type).is_some(),
            has_substitutions: recipe.substitutions().next().is_some(),
        });
    }
    Ok(TypeList { types })
}
