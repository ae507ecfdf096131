//! Which files are worth publishing: one is not if another is no larger, and better.

use super::Estimate;

/// A file, as far as ranking goes.
pub(super) struct Candidate {
    pub bytes: u64,
    /// Its mean KL divergence on each text.
    pub divergences: Vec<Estimate>,
    /// A file that gets the wrong token ids beats no other, however good its weights are.
    pub is_usable: bool,
}

/// How a file fares against the others, which are named by their indices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Standing {
    Unbeaten,
    /// The other is no larger, better on some text, and worse on none.
    BeatenBy(usize),
    /// The other is no larger, and their error bars overlap on every text.
    TiedWith(usize),
}

/// Whether `a` is better than `b` on some text, by more than both error bars.
fn is_better_somewhere(a: &Candidate, b: &Candidate) -> bool {
    let mut pairs = a.divergences.iter().zip(&b.divergences);
    pairs.any(|(a, b)| a.value + a.standard_error < b.value - b.standard_error)
}

/// Of several files that beat it or tie with it, this names the smallest.
pub(super) fn standing(entries: &[Candidate], index: usize) -> Standing {
    let own = &entries[index];
    let is_rival = |&other: &usize| {
        let rival = &entries[other];
        other != index && rival.is_usable && rival.bytes <= own.bytes && !is_better_somewhere(own, rival)
    };
    let mut rivals: Vec<usize> = (0..entries.len()).filter(is_rival).collect();
    rivals.sort_by_key(|&other| entries[other].bytes);
    let better = rivals.iter().find(|&&other| is_better_somewhere(&entries[other], own));
    match (better, rivals.first()) {
        (Some(&other), _) => Standing::BeatenBy(other),
        (None, Some(&other)) => Standing::TiedWith(other),
        (None, None) => Standing::Unbeaten,
    }
}

#[cfg(test)]
#[test]
fn a_file_is_beaten_only_beyond_the_error_bars_and_on_no_text_the_other_way() {
    use Standing::{BeatenBy, TiedWith, Unbeaten};
    let files = [
        (1, [5.0, 5.0]),
        (2, [6.0, 5.0]),
        (3, [4.9, 5.1]),
        (4, [1.0, 9.0]),
        (5, [1.0, 1.0]),
    ];
    let entries = files.map(|(bytes, values)| Candidate {
        bytes,
        is_usable: true,
        divergences: Vec::from(values.map(|value| Estimate {
            value,
            standard_error: 0.1,
        })),
    });
    assert_eq!(
        [0, 1, 2, 3, 4].map(|index| standing(&entries, index)),
        [Unbeaten, BeatenBy(0), TiedWith(0), Unbeaten, Unbeaten]
    );
}
