//! Finds the quantized files that are not worth publishing, because another file is no larger and has a lower KL
//! divergence. This is Pareto dominance on size and divergence, with allowance for the error bars.
//!
//! Validation calls it after it has measured several files against the same base model, to fill in the `beaten_by` and
//! `tied_with` members of its report.

use super::Estimate;

/// The properties of one file that the comparison uses.
pub(super) struct Candidate {
    /// The size of the file's tensor data.
    pub bytes: u64,
    /// The file's mean KL divergence from the base model on each text.
    pub divergences: Vec<Estimate>,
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
    /// The other file is no larger, and the error bars of the two overlap on every text.
    TiedWith(usize),
}

/// Returns whether `a` has a lower divergence than `b` on some text, by so much that their error bars do not overlap.
fn is_better_on_some_text(a: &Candidate, b: &Candidate) -> bool {
    let mut pairs = a.divergences.iter().zip(&b.divergences);
    pairs.any(|(a, b)| a.value + a.standard_error < b.value - b.standard_error)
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
fn a_file_is_dominated_only_beyond_the_error_bars_and_if_it_is_better_on_no_text() {
    use Dominance::{DominatedBy, NotDominated, TiedWith};
    // Each file has a size, and a divergence on each of two texts.
    let files = [
        (1, [5.0, 5.0]),
        (2, [6.0, 5.0]),
        (3, [4.9, 5.1]),
        (4, [1.0, 9.0]),
        (5, [1.0, 1.0]),
    ];
    let candidates = files.map(|(bytes, values)| Candidate {
        bytes,
        is_usable: true,
        divergences: Vec::from(values.map(|value| Estimate {
            value,
            standard_error: 0.1,
        })),
    });
    assert_eq!(
        [0, 1, 2, 3, 4].map(|index| dominance(&candidates, index)),
        [NotDominated, DominatedBy(0), TiedWith(0), NotDominated, NotDominated]
    );
}
