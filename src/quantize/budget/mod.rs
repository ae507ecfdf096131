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
use super::{FileType, Options, Recipe, corpus, importance, mix};
use crate::common::error::{Error, InFile, Result};
use crate::common::progress::{Progress, Unit};
use crate::common::text;
use crate::engine::{Paged, Usage};
use crate::gguf::{TensorType, alignment};
use crate::ops::Pool;
use crate::source::Source;
use crate::tokenizer::Tokenizer;
use crate::write::{Plan, Planned};
use knapsack::Offer;

/// Calibration records its settings in the file, after the types are chosen.
const CALIBRATION_KEYS_BYTES: u64 = 512;
/// Of each document of the corpus, for the importance of columns.
const IMPORTANCE_TOKENS: usize = 192;

/// What a file may take.
#[derive(Clone, Copy)]
pub(crate) enum Budget {
    Bytes(u64),
    /// Counting the whole file, metadata too.
    BitsPerWeight(f64),
    /// To run it.
    Memory {
        bytes: u64,
        usage: Usage,
    },
}

impl Budget {
    /// The most bytes that the file may have. Refuses a budget that leaves fewer than `least`.
    fn file_bytes(self, source: &Source, least: u64) -> Result<u64> {
        let in_words = |bytes: u64| format!("{} ({bytes} bytes)", text::size(bytes));
        let (bytes, smallest) = match self {
            Self::Bytes(bytes) => (bytes, in_words(least)),
            Self::BitsPerWeight(bits) => {
                let bytes_for_a_bit = source.weight_count() as f64 / 8.0;
                let hundredths = (100.0 * (least + 1) as f64 / bytes_for_a_bit).ceil();
                let smallest = format!("{:.2} bits for each weight", hundredths / 100.0);
                ((bits * bytes_for_a_bit) as u64, smallest)
            }
            Self::Memory { bytes, usage } => {
                let footprint = usage.footprint(&source.metadata).in_file(&source.path)?;
                let (beside, context) = (footprint.total(), footprint.context);
                let smallest = format!(
                    "{} of memory, of which {} are the buffers and the cache for {context} tokens",
                    in_words(least.saturating_add(beside)),
                    text::size(beside)
                );
                (bytes.saturating_sub(beside), smallest)
            }
        };
        if bytes < least {
            let problem = format!("no mix of types meets the target; the smallest possible takes {smallest}");
            return Err(Error::file(&source.path, problem));
        }
        Ok(bytes)
    }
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
    /// Kept free for what is added later.
    reserve: u64,
}

impl Draft {
    fn new(paged: &Paged, options: &Options, is_calibrated: bool, progress: &dyn Progress) -> Result<Self> {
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
            reserve: if is_calibrated {
                CALIBRATION_KEYS_BYTES.next_multiple_of(alignment)
            } else {
                0
            },
        })
    }

    /// With that offer for each open tensor.
    fn with_picks(&self, picks: &[usize]) -> Recipe {
        let mut recipe = self.recipe.clone();
        for (Open { index, offers }, &pick) in self.open.iter().zip(picks) {
            recipe.plan.tensors[*index].ty = offers[pick].ty;
            recipe.choices[*index] = Choice {
                rule: knapsack::reason(offers, pick),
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
    fn measure(&mut self, paged: &Paged, options: &Options, progress: &dyn Progress) -> Result<()> {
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
                if self.is_calibrated && !mix::is_embedding(&tensor.name) {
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
    fn fit(&self, limit: u64, least: u64, path: &Path) -> Result<Recipe> {
        let offers = Vec::from_iter(self.open.iter().map(|open| &open.offers[..]));
        let mut spare = limit - least;
        loop {
            let recipe = self.with_picks(&knapsack::pick(&offers, spare));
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

/// A recipe for each of `budgets`, from one measurement. The file type of `options` is not used.
pub(crate) fn recipes(
    source: &Source,
    options: &Options,
    budgets: &[Budget],
    is_calibrated: bool,
    progress: &dyn Progress,
) -> Result<Vec<Recipe>> {
    let paged = Paged::new(source)?;
    let mut draft = Draft::new(&paged, options, is_calibrated, progress)?;
    // All that can be refused is, before the long part.
    let smallest = draft.with_picks(&vec![0; draft.open.len()]);
    smallest.check(source, options)?;
    let least = draft.file_bytes(&smallest.plan, &source.path)?;
    let limits = budgets.iter().map(|budget| budget.file_bytes(source, least));
    let limits = limits.collect::<Result<Vec<_>>>()?;

    draft.measure(&paged, options, progress)?;
    let is_labelled = options.key_overrides.iter().any(|change| change.key == FileType::KEY);
    let recipe = |limit| {
        let mut recipe = draft.fit(limit, least, &source.path)?;
        recipe.check(source, options)?;
        // Calibration rounds everything again.
        for Open { index, .. } in &draft.open {
            recipe.plan.tensors[*index].is_refined = !is_calibrated;
        }
        if !is_labelled {
            label(&mut recipe.plan);
        }
        Ok(recipe)
    };
    limits.into_iter().map(recipe).collect()
}
