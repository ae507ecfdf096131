//! Chooses which tensors of a finished file to make again in larger types, for a number of extra bytes (`mend
//! --add-size`).
//!
//! It is the knapsack of the search for a target size, which here starts from the types that the file has. What each
//! tensor costs today is known, and is scaled to the other types by their weighted squared errors.

use rayon::prelude::*;

use super::candidates::{self, Candidate};
use super::row_sample::{RoundingMethod, RowSample};
use super::{draft, knapsack};
use crate::common::error::{InFile, Result};
use crate::common::progress::Progress;
use crate::engine::StreamedModel;
use crate::ops::Pool;
use crate::quantize::importance;
use crate::source::{Source, Tensor};
use crate::write::OutputTensor;

/// The share of a tensor's damage that is taken to follow its plain squared error. If a few columns have huge inputs,
/// they make up all of the weighted error, which then promises far too much from a type that only rounds those well.
const UNWEIGHTED_SHARE: f64 = 0.05;

/// One tensor of the file, with its original, and the KL divergence that its rounding causes.
pub(crate) type Damage<'a> = (&'a Tensor, &'a Tensor, f64);

/// Returns the tensors to write in place of some of `damages`, which grow the file by at most `spare_bytes` at its
/// `alignment`. They are rounded from `base` with an importance matrix of the built-in corpus. Those that gain most come
/// first.
pub(crate) fn best_upgrades(
    base: &Source,
    damages: &[Damage],
    spare_bytes: u64,
    alignment: u64,
    progress: &dyn Progress,
) -> Result<Vec<OutputTensor>> {
    let streamed = StreamedModel::new(base)?;
    let texts = draft::measuring_texts(&streamed)?;
    let imatrix = importance::collect_in_memory(&Pool::like_rayon(), &streamed, &texts, progress)?;
    let mut remade = Vec::new();
    for (current, original, _) in damages {
        let mut tensor = OutputTensor::new(original, original.ty);
        // Importance is attached only to a tensor whose type would use it.
        tensor.ty = candidates::probe_type(&tensor);
        tensor.name = current.name.clone();
        tensor.is_refined = true;
        remade.push(tensor);
    }
    // The notes are discarded, since they would be about a file that the user never gave.
    imatrix.attach(&mut remade, &()).in_file(&base.path)?;

    let pairs = damages.par_iter().zip(&remade);
    let lists: Vec<Vec<Candidate>> = pairs
        .map(|(damage, tensor)| larger_types(damage, tensor, alignment))
        .collect();
    let slices: Vec<&[Candidate]> = lists.iter().map(Vec::as_slice).collect();
    let picks = knapsack::solve(&slices, spare_bytes);
    let mut upgrades = Vec::new();
    for ((mut tensor, list), pick) in remade.into_iter().zip(&lists).zip(picks) {
        if pick > 0 {
            tensor.ty = list[pick].ty;
            upgrades.push((tensor, list[0].divergence - list[pick].divergence));
        }
    }
    upgrades.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    Ok(upgrades.into_iter().map(|(tensor, _)| tensor).collect())
}

/// Lists the tensor as it is, followed by each larger type that `remade` could have, short of its original's size.
fn larger_types(&(current, _, divergence): &Damage, remade: &OutputTensor, alignment: u64) -> Vec<Candidate> {
    let sample = RowSample::of(remade);
    let [weighted_now, plain_now] = sample
        .squared_errors_of(current)
        .map(|error| error.max(f64::MIN_POSITIVE));
    let as_it_is = Candidate {
        ty: current.ty,
        bytes: current.byte_len().next_multiple_of(alignment),
        divergence,
    };
    let mut list = vec![as_it_is];
    for mut candidate in candidates::for_tensor(remade, /* for_arclight */ false, alignment) {
        if candidate.bytes > as_it_is.bytes && candidate.bytes < remade.origin.byte_len() {
            let [weighted, plain] = sample.squared_errors(candidate.ty, RoundingMethod::Refined);
            let ratio = (1.0 - UNWEIGHTED_SHARE) * weighted / weighted_now + UNWEIGHTED_SHARE * plain / plain_now;
            candidate.divergence = (divergence * ratio).min(f64::MAX);
            list.push(candidate);
        }
    }
    list
}
