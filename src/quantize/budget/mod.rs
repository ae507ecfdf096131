//! The best file for a size: measures what each type costs each tensor, and chooses the mix that costs least.
//!
//! Near the original, KL divergence is a sum over tensors, and each term grows with the square of that tensor's error. So
//! one run of the model for each tensor gives its sensitivity, and a few rounded rows give each type's error.

mod knapsack;
mod menu;
mod probe;

use std::path::Path;

use rayon::prelude::*;

use super::chooser::Choice;
use super::{Calibration, FileType, Options, Recipe, RecipeOptions, Target, corpus, importance, mix};
use crate::common::error::{Error, InFile, Result};
use crate::common::progress::{Progress, Unit};
use crate::common::text;
use crate::engine::{RunSettings, StreamedModel};
use crate::gguf::{TensorType, Value, alignment};
use crate::ops::Pool;
use crate::source::Source;
use crate::tokenizer::Tokenizer;
use crate::write::{Plan, Planned, TARGET_KEY_PREFIX};
use knapsack::Offer;

/// Calibration records its settings in the file, after the types are chosen.
const CALIBRATION_KEYS_BYTES: u64 = 512;
/// Of each document of the corpus, for the importance of columns.
const IMPORTANCE_TOKENS: usize = 192;

/// The key that records `target` in a file, so that the same job knows its earlier output whatever mix that has.
fn target_key(target: &Target) -> (String, Value) {
    let (name, value) = match target {
        Target::Size(size) => ("size", Value::U64(size.bytes())),
        Target::BitsPerWeight(bits) => ("bits_per_weight", Value::F64(*bits)),
        Target::Memory(size) => ("memory", Value::U64(size.bytes())),
        Target::Type(_) => unreachable!("a ladder of sizes has no file type"),
    };
    (format!("{TARGET_KEY_PREFIX}{name}"), value)
}

/// The most bytes that a file for `target` may have. Refuses a target that leaves fewer than `least`.
fn file_limit(target: &Target, usage: RunSettings, source: &Source, least: u64) -> Result<u64> {
    let in_words = |bytes: u64| format!("{} ({bytes} bytes)", text::size(bytes));
    let (bytes, smallest) = match target {
        Target::Size(size) => (size.bytes(), in_words(least)),
        Target::BitsPerWeight(bits) => {
            let bytes_for_a_bit = source.weight_count() as f64 / 8.0;
            let hundredths = (100.0 * (least + 1) as f64 / bytes_for_a_bit).ceil();
            let smallest = format!("{:.2} bits for each weight", hundredths / 100.0);
            ((bits * bytes_for_a_bit) as u64, smallest)
        }
        Target::Memory(size) => {
            let footprint = usage.footprint(&source.metadata).in_file(&source.path)?;
            let (beside, context) = (footprint.total(), footprint.context);
            let smallest = format!(
                "{} of memory, of which {} are the buffers and the cache for {context} tokens",
                in_words(least.saturating_add(beside)),
                text::size(beside)
            );
            (size.bytes().saturating_sub(beside), smallest)
        }
        Target::Type(_) => unreachable!("a ladder of sizes has no file type"),
    };
    if bytes < least {
        return Err(Error::TargetTooSmall {
            path: source.path.clone(),
            smallest_bytes: least,
            smallest,
        });
    }
    Ok(bytes)
}

/// A tensor whose type is left to be chosen.
struct Open {
    /// In the plan.
    index: usize,
    /// Smallest first.
    offers: Vec<Offer>,
}

/// A recipe whose open tensors have no types yet.
struct Draft {
    recipe: Recipe,
    open: Vec<Open>,
    is_calibrated: bool,
    /// Whether calibration will rescale the columns, which changes what each type costs.
    is_rescaled: bool,
    /// Kept free for what is added later.
    reserve: u64,
}

impl Draft {
    fn new(
        paged: &StreamedModel,
        options: &RecipeOptions,
        calibration: Option<&Calibration>,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let is_calibrated = calibration.is_some();
        let source = paged.source;
        let mut recipe = Recipe::draft(source, options, progress)?;
        let mut is_open = Vec::new();
        for (tensor, choice) in recipe.plan.tensors.iter_mut().zip(&mut recipe.choices) {
            let is_free = mix::is_quantizable(&tensor.origin) && !choice.is_explicit;
            let fixed = menu::fixed_type(tensor, &paged.model.hyperparameters).filter(|_| is_free);
            if let Some(ty) = fixed {
                tensor.ty = ty;
                choice.rule = "not measured".into();
                choice.instead_of = None;
            }
            is_open.push(is_free && fixed.is_none());
        }
        let alignment = alignment(&recipe.plan.metadata).in_file(&source.path)?;
        let open = |(index, tensor): (usize, &Planned)| {
            let offer = |ty: TensorType| Offer {
                ty,
                bytes: (ty.bytes_for(tensor.origin.weight_count()) as u64).next_multiple_of(alignment),
                divergence: 0.0,
            };
            is_open[index].then(|| Open {
                index,
                offers: menu::types(tensor, options.for_arclight).map(offer).collect(),
            })
        };
        Ok(Self {
            open: recipe.plan.tensors.iter().enumerate().filter_map(open).collect(),
            recipe,
            is_calibrated,
            is_rescaled: calibration.is_some_and(|calibration| !calibration.keep_channels),
            reserve: if is_calibrated {
                CALIBRATION_KEYS_BYTES.next_multiple_of(alignment)
            } else {
                0
            },
        })
    }

    /// The recipe for `target` in which each open tensor has the offer that `picks` gives the index of.
    fn with_picks(&self, target: &Target, picks: &[usize]) -> Recipe {
        let mut recipe = self.recipe.clone();
        let (key, value) = target_key(target);
        recipe.plan.metadata.set(key, value);
        for (Open { index, offers }, &pick) in self.open.iter().zip(picks) {
            recipe.plan.tensors[*index].ty = offers[pick].ty;
            recipe.choices[*index] = Choice {
                rule: knapsack::reason(offers, pick).into(),
                is_explicit: false,
                instead_of: None,
            };
        }
        recipe
    }

    /// Of all shards, with the reserve.
    fn file_bytes(&self, plan: &Plan, path: &Path) -> Result<u64> {
        Ok(self.reserve + plan.file_bytes(path)?)
    }

    /// Gives each offer its divergence, and each tensor its importance.
    fn measure(&mut self, paged: &StreamedModel, options: &RecipeOptions, progress: &dyn Progress) -> Result<()> {
        let source = paged.source;
        let pool = Pool::like_rayon();
        let tokenizer = Tokenizer::new(&source.metadata).in_file(&source.path)?;
        let texts = corpus::openings(
            &tokenizer,
            IMPORTANCE_TOKENS.min(paged.model.hyperparameters.context).max(2),
        );
        let tensors = &mut self.recipe.plan.tensors;
        self.open
            .iter()
            .for_each(|open| tensors[open.index].ty = menu::probe_type(&tensors[open.index]));
        match &options.imatrix {
            Some(imatrix) => imatrix.attach(tensors, progress).in_file(&imatrix.path)?,
            // Its notes would be about a file that the user never gave.
            None => importance::collect_in_memory(&pool, paged, &texts, progress)?
                .attach(tensors, &())
                .in_file(&source.path)?,
        }

        let probed = Vec::from_iter(self.open.iter().map(|open| &tensors[open.index]));
        let divergences = probe::divergences(&pool, paged, &probed, &texts, progress)?;
        progress.begin("Comparing types", probed.len() as u64, Unit::Steps);
        self.open
            .par_iter_mut()
            .zip(probed)
            .zip(divergences)
            .try_for_each(|((open, tensor), divergence)| {
                let mut sample = menu::Sample::of(tensor);
                let sensitivity = divergence / sample.error(tensor.ty, false).max(f64::MIN_POSITIVE);
                if self.is_rescaled && !mix::is_embedding(&tensor.name) {
                    sample.rescale();
                }
                for offer in &mut open.offers {
                    offer.divergence = sample.error(offer.ty, true).min(f64::MAX) * sensitivity;
                }
                progress.step(1)
            })?;
        progress.end();
        Ok(())
    }

    /// The best recipe of at most `limit` bytes, which is at least `least`, the size with the smallest offers.
    fn fit(&self, target: &Target, limit: u64, least: u64, path: &Path) -> Result<Recipe> {
        let offers = Vec::from_iter(self.open.iter().map(|open| &open.offers[..]));
        let mut spare = limit - least;
        loop {
            let recipe = self.with_picks(target, &knapsack::pick(&offers, spare));
            match self.file_bytes(&recipe.plan, path)?.saturating_sub(limit) {
                0 => return Ok(recipe),
                // Larger tensors can take more shards, each with a header.
                excess => spare = spare.saturating_sub(excess),
            }
        }
    }
}

/// Labels the file by the type that most of its weights have.
fn label(plan: &mut Plan) {
    let weights = |ty: &TensorType| {
        let alike = plan.tensors.iter().filter(|tensor| tensor.ty == *ty);
        alike.map(|tensor| tensor.origin.weight_count()).sum::<usize>()
    };
    let commonest = TensorType::KNOWN.iter().copied().max_by_key(weights);
    plan.metadata
        .replace(FileType::KEY, commonest.and_then(FileType::id_for).unwrap_or(0));
}

/// One file that is to be fitted.
struct Goal<'a> {
    target: &'a Target,
    /// The recipe with the smallest type for each tensor.
    smallest: Recipe,
    /// The size of that recipe's files.
    least: u64,
    /// The most bytes that the files may have.
    limit: u64,
}

/// The search for the best mix for each of a job's sizes, from one measurement. Making it refuses all that can be
/// refused, before the long part.
pub(super) struct MixSearch<'a> {
    paged: StreamedModel<'a>,
    recipe_options: &'a RecipeOptions,
    draft: Draft,
    goals: Vec<Goal<'a>>,
}

impl<'a> MixSearch<'a> {
    /// The file type of `recipe_options` is not used.
    pub fn new(
        source: &'a Source,
        recipe_options: &'a RecipeOptions,
        options: &'a Options,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let paged = StreamedModel::new(source)?;
        let draft = Draft::new(&paged, recipe_options, options.calibration.as_ref(), progress)?;
        let mut goals = Vec::new();
        for target in &options.targets {
            let smallest = draft.with_picks(target, &vec![0; draft.open.len()]);
            smallest.check(source, recipe_options)?;
            let least = draft.file_bytes(&smallest.plan, &source.path)?;
            goals.push(Goal {
                target,
                smallest,
                least,
                limit: file_limit(target, options.usage(), source, least)?,
            });
        }
        Ok(Self {
            paged,
            recipe_options,
            draft,
            goals,
        })
    }

    /// For each target, a plan with the keys and shapes that its file will have, but not yet its types.
    pub fn outlines(&self) -> Vec<&Plan> {
        self.goals.iter().map(|goal| &goal.smallest.plan).collect()
    }

    /// The most disk that all the files can take together.
    pub fn most_bytes(&self) -> Result<u64> {
        let largest_picks: Vec<usize> = self.draft.open.iter().map(|open| open.offers.len() - 1).collect();
        let mut total = 0;
        for goal in &self.goals {
            let largest = self.draft.with_picks(goal.target, &largest_picks);
            total += goal.limit.min(largest.plan.file_bytes(&self.paged.source.path)?);
        }
        Ok(total)
    }

    /// Measures every tensor, and returns the best recipe for each target.
    pub fn run(mut self, progress: &dyn Progress) -> Result<Vec<Recipe>> {
        let (source, options) = (self.paged.source, self.recipe_options);
        self.draft.measure(&self.paged, options, progress)?;
        let is_labelled = options.key_overrides.iter().any(|change| change.key == FileType::KEY);
        let mut recipes = Vec::new();
        for goal in &self.goals {
            let mut recipe = self.draft.fit(goal.target, goal.limit, goal.least, &source.path)?;
            recipe.check(source, options)?;
            // Calibration rounds everything again, so the slower rounding would be wasted there.
            for Open { index, .. } in &self.draft.open {
                recipe.plan.tensors[*index].is_refined = !self.draft.is_calibrated;
            }
            if !is_labelled {
                label(&mut recipe.plan);
            }
            recipes.push(recipe);
        }
        Ok(recipes)
    }
}
