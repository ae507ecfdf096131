//! Compares quantized files with each other, on size and KL divergence, to find those that are not worth publishing
//! (Pareto dominance).
//!
//! All files are scored on the same tokens, so two of them are compared by the difference on each token. That cancels how
//! hard each token is for both, and shows differences that the error bars of the two means would hide.

use super::statistics::{Estimate, TextScores};

/// A difference counts only if it is at least this many standard errors from zero.
const STANDARD_ERRORS: f64 = 2.0;

/// The properties of one file that the comparison uses.
pub(super) struct Candidate<'a> {
    /// The size of the file's tensor data, which leaves out the few metadata keys that calibration adds.
    pub bytes: u64,
    /// The file's scores on each text.
    pub texts: &'a [TextScores],
    /// This is false if the file's tokenizer produces the wrong token ids. Such a file neither dominates nor ties with
    /// any other, however good its weights are.
    pub is_usable: bool,
}

/// Whether another file makes a file redundant. The other file is given by its index among the candidates.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Dominance {
    /// Every other usable file is larger, or is worse on some text.
    NotDominated,
    /// The other file is no larger, is better on some text, and is worse on none.
    DominatedBy(usize),
    /// The other file is no larger, and neither is measurably better on any text.
    TiedWith(usize),
}

/// Returns whether the divergence of `a` is measurably lower than that of `b`, on the same tokens.
pub(super) fn is_better(a: &TextScores, b: &TextScores) -> bool {
    let gains = a.scores.iter().zip(&b.scores).map(|(a, b)| b.divergence - a.divergence);
    let gain = Estimate::mean_by_example(gains, &a.example_lens);
    gain.value > STANDARD_ERRORS * gain.standard_error
}

fn is_better_on_some_text(a: &Candidate, b: &Candidate) -> bool {
    a.texts.iter().zip(b.texts).any(|(a, b)| is_better(a, b))
}

/// Compares candidate number `index` with all the others. If several of them dominate it, or else if several tie with
/// it, the result names the smallest.
pub(super) fn dominance(candidates: &[Candidate], index: usize) -> Dominance {
    let file = &candidates[index];
    let mut at_least_as_good = Vec::new();
    for (other_index, other) in candidates.iter().enumerate() {
        if other_index != index && other.is_usable && other.bytes <= file.bytes && !is_better_on_some_text(file, other)
        {
            at_least_as_good.push(other_index);
        }
    }
    at_least_as_good.sort_by_key(|&other_index| candidates[other_index].bytes);

    for &other_index in &at_least_as_good {
        if is_better_on_some_text(&candidates[other_index], file) {
            return Dominance::DominatedBy(other_index);
        }
    }
    match at_least_as_good.first() {
        Some(&other_index) => Dominance::TiedWith(other_index),
        None => Dominance::NotDominated,
    }
}

#[cfg(test)]
#[test]
fn a_small_but_steady_difference_shows_and_an_erratic_one_is_a_tie() {
    use Dominance::{DominatedBy, NotDominated, TiedWith};
    // The tokens differ far more from each other than the files do.
    let text = |change: fn(usize) -> f64| TextScores {
        scores: (0..100)
            .map(|token| super::Score {
                nll: 0.0,
                divergence: 1.0 + (token % 10) as f64 + change(token),
                same_top_token: true,
            })
            .collect(),
        example_lens: vec![100],
    };
    let files = [
        [text(|_| 0.0), text(|_| 0.0)],
        [text(|_| 0.01), text(|_| 0.0)],
        [text(|token| if token % 2 == 0 { 0.5 } else { -0.48 }), text(|_| 0.0)],
        [text(|_| -0.5), text(|_| 0.01)],
    ];
    let candidates = [0, 1, 2, 3].map(|index| Candidate {
        bytes: index as u64,
        texts: &files[index],
        is_usable: true,
    });
    assert_eq!(
        [0, 1, 2, 3].map(|index| dominance(&candidates, index)),
        [NotDominated, DominatedBy(0), TiedWith(0), NotDominated]
    );
}
