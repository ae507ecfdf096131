//! Picks one type for each tensor, so that the sum of their divergences is least within a number of bytes.

use crate::common::text;
use crate::gguf::TensorType as T;

/// A type that a tensor could have.
#[derive(Clone, Copy)]
pub(super) struct Offer {
    pub ty: T,
    pub bytes: u64,
    /// What it alone would add to the model's KL divergence.
    pub divergence: f64,
}

impl Offer {
    /// A type that is slower to run must be better by a margin.
    fn cost(&self) -> f64 {
        let handicap = match self.ty {
            T::IQ2_XXS | T::IQ2_XS | T::IQ2_S | T::IQ3_XXS | T::IQ3_S => 1.05,
            T::IQ4_XS | T::IQ4_NL | T::Q5_0 | T::Q5_1 => 1.02,
            _ => 1.0,
        };
        handicap * self.divergence
    }
}

/// The change from `offers[from]` that saves most for each byte and needs at most `spare` more: its saving, and its index.
fn best_upgrade(offers: &[Offer], from: usize, spare: u64) -> Option<(f64, usize)> {
    let present = offers[from];
    let upgrades = offers.iter().enumerate().filter_map(|(index, offer)| {
        let bytes = offer.bytes.checked_sub(present.bytes).filter(|&bytes| bytes <= spare)?;
        let saving = present.cost() - offer.cost();
        // One that takes no more bytes comes before all others.
        (saving > 0.0).then(|| (saving / (bytes as f64).max(1e-9), index))
    });
    upgrades.min_by(|a, b| b.0.total_cmp(&a.0))
}

/// An index into each list of offers, which starts with its smallest. Together they take at most `spare` bytes more
/// than those. Taking the steepest step each time is exact until the first step that does not fit.
pub(super) fn pick(tensors: &[&[Offer]], mut spare: u64) -> Vec<usize> {
    let mut picks = vec![0; tensors.len()];
    loop {
        let upgrade = |tensor: usize| best_upgrade(tensors[tensor], picks[tensor], spare).map(|best| (best, tensor));
        let steepest = (0..tensors.len())
            .filter_map(upgrade)
            .min_by(|(a, _), (b, _)| b.0.total_cmp(&a.0));
        let Some(((_, index), tensor)) = steepest else {
            return picks;
        };
        spare -= tensors[tensor][index].bytes - tensors[tensor][picks[tensor]].bytes;
        picks[tensor] = index;
    }
}

/// Why `offers[pick]` was enough.
pub(super) fn reason(offers: &[Offer], pick: usize) -> String {
    let picked = offers[pick];
    let next = best_upgrade(offers, pick, u64::MAX).map_or(String::new(), |(_, next)| {
        let Offer { ty, bytes, divergence } = offers[next];
        format!(
            "; {ty} would add {divergence:.1e}, for {} more",
            text::size(bytes - picked.bytes)
        )
    });
    format!("measured: adds a KLD of {:.1e}{next}", picked.divergence)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_picks_fit_and_are_as_good_as_any_with_one_step_less_room() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let tensors = [(); 4].map(|()| {
                let weights = random.u64(1..5);
                let sensitivity = random.f64();
                [2, 3, 4, 5].map(|bits| Offer {
                    ty: T::Q4_0,
                    bytes: bits * weights,
                    divergence: sensitivity * (1.0 + random.f64()) / f64::from(1 << (2 * bits)),
                })
            });
            let totals = |picks: &[usize]| {
                let picked = tensors.iter().zip(picks).map(|(offers, &pick)| offers[pick]);
                picked.fold((0, 0.0), |(bytes, sum), offer| {
                    (bytes + offer.bytes, sum + offer.divergence)
                })
            };
            let spare = random.u64(..40);
            let limit = totals(&[0; 4]).0 + spare;
            let (bytes, divergence) = totals(&pick(&tensors.each_ref().map(|offers| &offers[..]), spare));
            assert!(bytes <= limit, "seed {seed}");
            for (other_bytes, other) in (0..256).map(|all| totals(&[0, 2, 4, 6].map(|shift| all >> shift & 3))) {
                assert!(other_bytes + 4 > limit || divergence <= other, "seed {seed}");
            }
        }
    }

    #[test]
    fn of_two_types_that_are_as_good_the_faster_is_picked() {
        let offers = [(T::Q2_K, 84, 9.0), (T::IQ3_S, 110, 1.0), (T::Q3_K, 110, 1.02)];
        let offers = offers.map(|(ty, bytes, divergence)| Offer { ty, bytes, divergence });
        assert_eq!(pick(&[&offers], 26), [2]);
        assert_eq!(pick(&[&offers], 25), [0]);
    }
}
