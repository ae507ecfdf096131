//! Picks one candidate type for each tensor, so that the sum of their KL divergences is as small as possible within a
//! number of bytes:
//!
//! ```text
//! minimise Σᵢ divergence(i, pickᵢ)    subject to    Σᵢ bytes(i, pickᵢ) ≤ budget
//! ```
//!
//! This is the multiple-choice knapsack problem, to which HIGGS (Malinovskii et al., arXiv 2411.17525) reduces the
//! choice of bit widths. HIGGS solves it exactly. This file uses the usual greedy method: it starts from the smallest
//! types, and always makes the upgrade that saves the most for each byte. That is optimal up to the first such upgrade
//! that does not fit, and smaller upgrades then fill the rest.

use super::candidates::Candidate;
use crate::common::text;
use crate::gguf::TensorType as T;

/// A change of one tensor to a better type.
#[derive(Clone, Copy)]
struct Upgrade {
    /// The index of the new type among the tensor's candidates.
    candidate: usize,
    extra_bytes: u64,
    /// How much the change lowers the tensor's [`penalised_divergence`], for each extra byte.
    saving_per_byte: f64,
}

impl Upgrade {
    /// Whether this saves strictly more for each byte than `other`, so that of equal upgrades the first is kept.
    fn beats(&self, other: &Self) -> bool {
        self.saving_per_byte.total_cmp(&other.saving_per_byte).is_gt()
    }
}

/// The divergence by which candidates are compared. A type that is slower to run is penalised, so that it has to be
/// better by a margin.
fn penalised_divergence(candidate: &Candidate) -> f64 {
    let penalty = match candidate.ty {
        T::IQ2_XXS | T::IQ2_XS | T::IQ2_S | T::IQ3_XXS | T::IQ3_S => 1.05,
        T::IQ4_XS | T::IQ4_NL | T::Q5_0 | T::Q5_1 => 1.02,
        _ => 1.0,
    };
    penalty * candidate.divergence
}

/// The upgrade from `candidates[current]` that saves the most for each byte, among those that need at most
/// `spare_bytes` more.
fn best_upgrade(candidates: &[Candidate], current: usize, spare_bytes: u64) -> Option<Upgrade> {
    let current = &candidates[current];
    let mut best: Option<Upgrade> = None;
    for (index, candidate) in candidates.iter().enumerate() {
        let Some(extra_bytes) = candidate.bytes.checked_sub(current.bytes) else {
            continue;
        };
        let saving = penalised_divergence(current) - penalised_divergence(candidate);
        if extra_bytes <= spare_bytes && saving > 0.0 {
            let upgrade = Upgrade {
                candidate: index,
                extra_bytes,
                // The tiny divisor puts an upgrade that takes no more bytes before all others.
                saving_per_byte: saving / (extra_bytes as f64).max(1e-9),
            };
            if best.is_none_or(|best| upgrade.beats(&best)) {
                best = Some(upgrade);
            }
        }
    }
    best
}

/// Returns the index of the candidate that is picked for each tensor. Each tensor's list must start with its smallest
/// candidate, and the picks together take at most `spare_bytes` more than those.
pub(super) fn solve(candidates_by_tensor: &[&[Candidate]], mut spare_bytes: u64) -> Vec<usize> {
    let mut picks = vec![0; candidates_by_tensor.len()];
    loop {
        let mut best: Option<(usize, Upgrade)> = None;
        for (tensor, candidates) in candidates_by_tensor.iter().enumerate() {
            if let Some(upgrade) = best_upgrade(candidates, picks[tensor], spare_bytes)
                && best.is_none_or(|(_, best)| upgrade.beats(&best))
            {
                best = Some((tensor, upgrade));
            }
        }
        let Some((tensor, upgrade)) = best else {
            return picks;
        };
        spare_bytes -= upgrade.extra_bytes;
        picks[tensor] = upgrade.candidate;
    }
}

/// The explanation that a dry run shows for a tensor: what `candidates[pick]` adds to the divergence, and what the next
/// upgrade would add in its place.
pub(super) fn explain_pick(candidates: &[Candidate], pick: usize) -> String {
    let mut explanation = format!("measured: adds a KLD of {:.1e}", candidates[pick].divergence);
    if let Some(upgrade) = best_upgrade(candidates, pick, u64::MAX) {
        let Candidate { ty, divergence, .. } = candidates[upgrade.candidate];
        let extra_size = text::size(upgrade.extra_bytes);
        explanation += &format!("; {ty} would add {divergence:.1e}, for {extra_size} more");
    }
    explanation
}

#[cfg(test)]
mod tests {
    use super::*;

    const TENSORS: usize = 4;
    /// The bytes for each weight of each candidate.
    const WIDTHS: [u64; 4] = [2, 3, 4, 5];
    /// The most weights in a tensor, and so the most bytes from one of its candidates to the next.
    const MAX_WEIGHTS: u64 = 4;

    /// The candidates of a random tensor. Each has about a quarter of the divergence of the one before it.
    fn random_candidates(random: &mut fastrand::Rng) -> Vec<Candidate> {
        let weights = random.u64(1..MAX_WEIGHTS + 1);
        let sensitivity = random.f64();
        let mut candidates = Vec::new();
        for width in WIDTHS {
            candidates.push(Candidate {
                ty: T::Q4_0,
                bytes: width * weights,
                divergence: sensitivity * (1.0 + random.f64()) / f64::from(1 << (2 * width)),
            });
        }
        candidates
    }

    /// The total bytes and the total divergence of `picks`.
    fn totals(tensors: &[&[Candidate]], picks: &[usize]) -> (u64, f64) {
        let (mut bytes, mut divergence) = (0, 0.0);
        for (candidates, &pick) in tensors.iter().zip(picks) {
            bytes += candidates[pick].bytes;
            divergence += candidates[pick].divergence;
        }
        (bytes, divergence)
    }

    #[test]
    fn the_picks_fit_and_are_as_good_as_brute_force_with_one_upgrade_less_room() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let tensors: Vec<Vec<Candidate>> = (0..TENSORS).map(|_| random_candidates(&mut random)).collect();
            let tensors: Vec<&[Candidate]> = tensors.iter().map(Vec::as_slice).collect();
            let spare_bytes = random.u64(..40);
            let (min_bytes, _) = totals(&tensors, &[0; TENSORS]);
            let max_bytes = min_bytes + spare_bytes;

            let (bytes, divergence) = totals(&tensors, &solve(&tensors, spare_bytes));
            assert!(bytes <= max_bytes, "seed {seed}");

            // Each digit of `combination`, in base 4, is one tensor's pick.
            for combination in 0..WIDTHS.len().pow(TENSORS as u32) {
                let picks: Vec<usize> = (0..TENSORS as u32)
                    .map(|digit| combination / WIDTHS.len().pow(digit) % WIDTHS.len())
                    .collect();
                let (other_bytes, other_divergence) = totals(&tensors, &picks);
                if other_bytes + MAX_WEIGHTS <= max_bytes {
                    assert!(divergence <= other_divergence, "seed {seed}");
                }
            }
        }
    }

    #[test]
    fn of_two_types_that_are_about_as_good_the_faster_is_picked() {
        let candidate = |ty, bytes, divergence| Candidate { ty, bytes, divergence };
        let candidates = [
            candidate(T::Q2_K, 84, 9.0),
            candidate(T::IQ3_S, 110, 1.0),
            candidate(T::Q3_K, 110, 1.02),
        ];
        assert_eq!(solve(&[&candidates], 26), [2]);
        assert_eq!(solve(&[&candidates], 25), [0]);
    }
}
