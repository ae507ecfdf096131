//! A quantization recipe in which most tensors' types are still undecided.
//!
//! The search for a target size (`mod.rs`) builds one draft, and has it estimate the KL divergence that each candidate
//! type would add for each tensor. It then gets a finished [`Recipe`] from the draft for each of its budgets.
//!
//! A target size is a limit on the file, such as `--target-size` sets, for which a type is chosen for each tensor. An
//! output tensor's `origin` is the tensor of the source model from which it is made.

use std::path::Path;

use rayon::prelude::*;

use super::candidates::{self, Candidate};
use super::row_sample::{RoundingMethod, RowSample};
use super::{Budget, knapsack, limit, sensitivity};
use crate::arch::Hyperparameters;
use crate::common::error::{InFile, Result};
use crate::common::progress::{Progress, Unit};
use crate::engine::StreamedModel;
use crate::gguf::alignment;
use crate::ops::Pool;
use crate::quantize::calibrate::pricing::{self, Prices};
use crate::quantize::calibrate::{Journal, Settings};
use crate::quantize::chooser::Choice;
use crate::quantize::{Calibration, Recipe, RecipeOptions, Target, corpus, importance, mix};
use crate::tokenizer::{Token, Tokenizer};
use crate::write::{OutputTensor, Plan};

/// The room that is left for the metadata keys that calibration adds after the types are chosen.
const CALIBRATION_KEYS_BYTES: u64 = 512;
/// The number of tokens from each document of the built-in corpus on which the tensors are measured.
const TOKENS_PER_DOCUMENT: usize = 192;
/// The number of tokens that the importance matrix is collected on.
const MEASURED_TOKENS: usize = 30 * TOKENS_PER_DOCUMENT;

/// A tensor whose type the search chooses.
struct UndecidedTensor {
    /// The tensor's index in the plan.
    index: usize,
    /// The types that it could have, smallest first.
    candidates: Vec<Candidate>,
}

/// A recipe, with the list of its tensors whose types are still to be chosen.
pub(super) struct DraftRecipe {
    /// The recipe. The types that it has for the `undecided` tensors are placeholders.
    recipe: Recipe,
    undecided: Vec<UndecidedTensor>,
    /// Whether the file will be calibrated after its types are chosen.
    will_calibrate: bool,
    /// Whether calibration will rescale the columns, which changes the error of each type.
    will_rescale: bool,
    /// The bytes of each budget that are kept free for metadata that is added later.
    reserved_bytes: u64,
}

impl DraftRecipe {
    /// Applies the user's overrides, and lists the candidate types of all other quantizable tensors. Their divergences
    /// are zero until [`DraftRecipe::measure`] has run.
    pub fn new(
        original: &StreamedModel,
        options: &RecipeOptions,
        calibration: Option<&Calibration>,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let source = original.source;
        let mut recipe = Recipe::draft(source, options, progress)?;
        let alignment = alignment(&recipe.plan.metadata).in_file(&source.path)?;
        let mut undecided = Vec::new();
        for (index, (tensor, choice)) in recipe.plan.tensors.iter_mut().zip(&mut recipe.choices).enumerate() {
            if !mix::is_quantizable(&tensor.origin) || choice.is_explicit {
                continue;
            }
            if let Some(ty) = candidates::unmeasured_type(tensor, &original.model.hyperparameters) {
                tensor.ty = ty;
                choice.rule = "not measured".into();
                choice.instead_of = None;
            } else {
                let candidates = candidates::for_tensor(tensor, options.for_arclight, alignment);
                undecided.push(UndecidedTensor { index, candidates });
            }
        }
        let reserved_bytes = match calibration {
            Some(_) => CALIBRATION_KEYS_BYTES.next_multiple_of(alignment),
            None => 0,
        };
        Ok(Self {
            recipe,
            undecided,
            will_calibrate: calibration.is_some(),
            will_rescale: calibration.is_some_and(|calibration| !calibration.keep_channels),
            reserved_bytes,
        })
    }

    /// The recipe in which each undecided tensor has its smallest candidate.
    pub fn smallest_recipe(&self, target: &Target) -> Recipe {
        self.recipe_with(target, &vec![0; self.undecided.len()])
    }

    /// The recipe in which each undecided tensor has its largest candidate.
    pub fn largest_recipe(&self, target: &Target) -> Recipe {
        let picks: Vec<usize> = self
            .undecided
            .iter()
            .map(|tensor| tensor.candidates.len() - 1)
            .collect();
        self.recipe_with(target, &picks)
    }

    /// The recipe for `target` in which undecided tensor number i has its candidate number `picks[i]`.
    fn recipe_with(&self, target: &Target, picks: &[usize]) -> Recipe {
        let mut recipe = self.recipe.clone();
        let (key, value) = limit::target_metadata(target);
        recipe.plan.metadata.set(key, value);
        for (tensor, &pick) in self.undecided.iter().zip(picks) {
            recipe.plan.tensors[tensor.index].ty = tensor.candidates[pick].ty;
            recipe.choices[tensor.index] = Choice {
                rule: knapsack::explain_pick(&tensor.candidates, pick).into(),
                is_explicit: false,
                instead_of: None,
            };
        }
        recipe
    }

    /// The size of all shards of `plan` together, including the bytes that are reserved for later metadata.
    pub fn file_bytes(&self, plan: &Plan, path: &Path) -> Result<u64> {
        Ok(self.reserved_bytes + plan.file_bytes(path)?)
    }

    /// Attaches an importance matrix to the tensors, and estimates the divergence of every candidate.
    pub fn measure(
        &mut self,
        original: &StreamedModel,
        options: &RecipeOptions,
        calibration: Option<&Settings>,
        journal: Option<&mut Journal>,
        progress: &dyn Progress,
    ) -> Result<()> {
        let source = original.source;
        let pool = Pool::like_rayon();
        let mut texts = measuring_texts(original)?;
        texts.truncate(measured_tokens(&original.model.hyperparameters, calibration) / TOKENS_PER_DOCUMENT);

        let tensors = &mut self.recipe.plan.tensors;
        for undecided in &self.undecided {
            let tensor = &mut tensors[undecided.index];
            tensor.ty = candidates::probe_type(tensor);
        }
        match &options.imatrix {
            Some(imatrix) => imatrix.attach(tensors, progress).in_file(&imatrix.path)?,
            None => {
                let imatrix = importance::collect_in_memory(&pool, original, &texts, progress)?;
                // Its notes are discarded, since they would be about a file that the user never gave.
                imatrix.attach(tensors, &()).in_file(&source.path)?;
            }
        }

        let mut prices = Prices::new();
        if let Some(settings) = calibration {
            let mut request = pricing::Request::new();
            for tensor in &self.undecided {
                let candidates = tensor.candidates.iter().map(|candidate| candidate.ty);
                request.insert(tensors[tensor.index].name.as_str(), candidates.collect());
            }
            prices = pricing::price(&pool, original, settings, &request, journal, progress)?;
        }
        let mut unpriced = Vec::new();
        for tensor in &mut self.undecided {
            let Some(divergences) = prices.remove(&tensors[tensor.index].name) else {
                unpriced.push(tensor);
                continue;
            };
            for (candidate, divergence) in tensor.candidates.iter_mut().zip(divergences) {
                candidate.divergence = divergence;
            }
        }
        if unpriced.is_empty() {
            return Ok(());
        }

        let probes: Vec<&OutputTensor> = unpriced.iter().map(|tensor| &tensors[tensor.index]).collect();
        let probe_divergences = sensitivity::probe_divergences(&pool, original, &probes, &texts, progress)?;

        progress.begin("Comparing types", probes.len() as u64, Unit::Steps);
        unpriced.into_par_iter().enumerate().try_for_each(|(index, tensor)| {
            estimate_divergences(
                &mut tensor.candidates,
                probes[index],
                probe_divergences[index],
                self.will_rescale,
            );
            progress.step(1)
        })?;
        progress.end();
        Ok(())
    }

    /// The recipe with the least estimated divergence that the knapsack finds within `budget`.
    pub fn best_recipe(&self, budget: &Budget, path: &Path) -> Result<Recipe> {
        let candidates: Vec<&[Candidate]> = self.undecided.iter().map(|tensor| &tensor.candidates[..]).collect();
        let mut spare_bytes = budget.max_bytes - budget.min_bytes;
        loop {
            let recipe = self.recipe_with(budget.target, &knapsack::solve(&candidates, spare_bytes));
            let bytes = self.file_bytes(&recipe.plan, path)?;
            if bytes <= budget.max_bytes {
                return Ok(recipe);
            }
            // Larger tensors can need more shards, whose headers the knapsack does not count. Try again with less room.
            spare_bytes = spare_bytes.saturating_sub(bytes - budget.max_bytes);
        }
    }

    /// Asks the writer for [`RoundingMethod::Refined`] in the tensors whose types were chosen. With calibration it does
    /// not, since that rounds everything again, and the slower rounding would be wasted.
    pub fn request_refined_rounding(&self, plan: &mut Plan) {
        for tensor in &self.undecided {
            plan.tensors[tensor.index].is_refined = !self.will_calibrate;
        }
    }
}

/// Returns the most tokens on which the tensors are measured.
///
/// Calibration prices a dense model by itself, and needs them only for the importance data of the plain rounding that it
/// starts from. So a short calibration does not spend more on them than on its own pass.
pub(crate) fn measured_tokens(hyperparameters: &Hyperparameters, calibration: Option<&Settings>) -> usize {
    let is_dense = hyperparameters.layers.iter().all(|layer| layer.experts.is_none());
    match calibration {
        Some(settings) if is_dense => (settings.tokens[0] * 3 / 8).clamp(TOKENS_PER_DOCUMENT, MEASURED_TOKENS),
        _ => MEASURED_TOKENS,
    }
}

/// Returns the tokens on which the tensors are measured.
pub(super) fn measuring_texts(original: &StreamedModel) -> Result<Vec<Vec<Token>>> {
    let source = original.source;
    let tokenizer = Tokenizer::new(&source.metadata).in_file(&source.path)?;
    let text_len = TOKENS_PER_DOCUMENT.min(original.model.hyperparameters.context).max(2);
    let mut texts = corpus::document_prefixes(&tokenizer, text_len);
    texts.truncate(MEASURED_TOKENS / TOKENS_PER_DOCUMENT);
    Ok(texts)
}

/// Fills in the divergence of each of a tensor's `candidates`. `probe` is that tensor in its probe type, which was
/// measured to cause `probe_divergence`. Each candidate gets that divergence, times the ratio of its squared error to
/// the probe's.
fn estimate_divergences(candidates: &mut [Candidate], probe: &OutputTensor, probe_divergence: f64, will_rescale: bool) {
    let mut sample = RowSample::of(probe);
    let probe_error = sample.weighted_squared_error(probe.ty, RoundingMethod::Standard);
    let sensitivity = probe_divergence / probe_error.max(f64::MIN_POSITIVE);
    if will_rescale && !mix::is_embedding(&probe.name) {
        sample.rescale_channels();
    }
    for candidate in candidates {
        let error = sample.weighted_squared_error(candidate.ty, RoundingMethod::Refined);
        // If the type cannot hold the weights, its error is infinite or NaN, and `min` turns both into the largest
        // number.
        candidate.divergence = error.min(f64::MAX) * sensitivity;
    }
}
