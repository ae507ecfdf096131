//! Mixed-precision quantization to a budget (`--target-size`, `--target-bpw` and `--target-memory`): chooses a type for
//! each tensor, so that the file fits and its KL divergence from the original is as low as possible.
//!
//! The quantize job creates a [`MixSearch`], and gets a recipe for each target from it. The method rests on the
//! linearity theorem of HIGGS (Malinovskii et al., arXiv 2411.17525): near the original, the damage to a model is a sum
//! over its tensors, and each term is proportional to that tensor's squared error.
//!
//! ```text
//! KL divergence ≈ Σ over tensors of  sensitivity(tensor) · squared error(tensor, type)
//! ```
//!
//! So one run of the model for each tensor gives its sensitivity (`sensitivity.rs`), and rounding a few of its rows
//! gives each type's error (`row_sample.rs`). Choosing the types is then a multiple-choice knapsack problem
//! (`knapsack.rs`).
//!
//! If the file will be calibrated, `calibrate/pricing.rs` gives the terms of most matrices instead, from one backward
//! pass, and for the rounding that they will really get.
//!
//! HIGGS measures sensitivities by adding Gaussian noise of several strengths, counts all weights' errors alike, and
//! solves the knapsack exactly. Here each tensor is really rounded, once; errors are weighted by the importance matrix;
//! and the knapsack is solved greedily.
//!
//! An output tensor's `origin` is the tensor of the source model from which it is made.

mod candidates;
mod draft;
mod knapsack;
mod limit;
mod row_sample;
mod sensitivity;
mod upgrade;

use super::calibrate::{Journal, Settings};
use super::{FileType, Options, Recipe, RecipeOptions, Target};
use crate::common::error::Result;
use crate::common::progress::Progress;
use crate::engine::StreamedModel;
use crate::gguf::TensorType;
use crate::source::Source;
use crate::write::Plan;
use draft::DraftRecipe;
pub(super) use draft::measured_tokens;
pub(crate) use upgrade::best_upgrades;

/// One target of the job, with the range of sizes that its file may have. Sizes count all shards together.
struct Budget<'a> {
    target: &'a Target,
    /// The recipe that has the smallest candidate type for each tensor.
    smallest_recipe: Recipe,
    /// The size that `smallest_recipe` gives.
    min_bytes: u64,
    /// The largest size that meets the target.
    max_bytes: u64,
}

/// The search for the best mix of types for each target of a job. All targets share one measurement of the model.
///
/// [`MixSearch::new`] is quick, and refuses all that can be refused. [`MixSearch::run`] is the long part.
pub(super) struct MixSearch<'a> {
    original: StreamedModel<'a>,
    recipe_options: &'a RecipeOptions,
    draft: DraftRecipe,
    budgets: Vec<Budget<'a>>,
}

impl<'a> MixSearch<'a> {
    /// Lists each tensor's candidate types, and checks that every target of `options` can be met. The file type in
    /// `recipe_options` is not used.
    pub fn new(
        source: &'a Source,
        recipe_options: &'a RecipeOptions,
        options: &'a Options,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let original = StreamedModel::new(source)?;
        let draft = DraftRecipe::new(&original, recipe_options, options.calibration.as_ref(), progress)?;
        let mut budgets = Vec::new();
        for target in &options.targets {
            let smallest_recipe = draft.smallest_recipe(target);
            smallest_recipe.check(source, recipe_options)?;
            let min_bytes = draft.file_bytes(&smallest_recipe.plan, &source.path)?;
            budgets.push(Budget {
                target,
                smallest_recipe,
                min_bytes,
                max_bytes: limit::max_file_bytes(target, options.run_settings(), source, min_bytes)?,
            });
        }
        Ok(Self {
            original,
            recipe_options,
            draft,
            budgets,
        })
    }

    /// For each target, a plan with the metadata keys and tensor shapes that its file will have, but not its final
    /// types. The job uses these for the checks that it makes before measuring.
    pub fn outlines(&self) -> Vec<&Plan> {
        self.budgets.iter().map(|budget| &budget.smallest_recipe.plan).collect()
    }

    /// An upper bound on the disk space that all the files will take together.
    pub fn max_total_bytes(&self) -> Result<u64> {
        let mut total = 0;
        for budget in &self.budgets {
            let largest_recipe = self.draft.largest_recipe(budget.target);
            let largest_bytes = largest_recipe.plan.file_bytes(&self.original.source.path)?;
            total += budget.max_bytes.min(largest_bytes);
        }
        Ok(total)
    }

    /// Measures every tensor, and returns the best recipe for each target. If the files will be calibrated,
    /// `calibration` has the settings for that, and `journal` keeps what calibration can use again.
    pub fn run(
        mut self,
        calibration: Option<&Settings>,
        journal: Option<&mut Journal>,
        progress: &dyn Progress,
    ) -> Result<Vec<Recipe>> {
        let (source, options) = (self.original.source, self.recipe_options);
        self.draft
            .measure(&self.original, options, calibration, journal, progress)?;
        let user_sets_file_type = options.key_overrides.iter().any(|change| change.key == FileType::KEY);
        let mut recipes = Vec::new();
        for budget in &self.budgets {
            let mut recipe = self.draft.best_recipe(budget, &source.path)?;
            recipe.check(source, options)?;
            self.draft.request_refined_rounding(&mut recipe.plan);
            if !user_sets_file_type {
                set_file_type(&mut recipe.plan);
            }
            recipes.push(recipe);
        }
        Ok(recipes)
    }
}

/// Sets `general.file_type` by the tensor type that most of the file's weights have, since a mix has no label of its
/// own.
fn set_file_type(plan: &mut Plan) {
    let commonest = TensorType::KNOWN.iter().copied().max_by_key(|&ty| {
        let tensors = plan.tensors.iter().filter(|tensor| tensor.ty == ty);
        tensors.map(|tensor| tensor.origin.weight_count()).sum::<usize>()
    });
    plan.metadata
        .replace(FileType::KEY, commonest.and_then(FileType::id_for).unwrap_or(0));
}
