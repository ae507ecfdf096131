//! The loop that all schemes share: start from characters, and keep joining the best pair of neighbours.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{Token, Vocabulary};

/// A run of the text that starts where its index in [`Merger::symbols`] says.
#[derive(Clone, Copy, Default)]
struct Symbol {
    /// 0 where no symbol starts.
    end: usize,
    previous: usize,
    id: Option<Token>,
}

/// Buffers that are kept from one piece of text to the next.
#[derive(Default)]
pub(super) struct Merger {
    symbols: Vec<Symbol>,
    /// Rank, start, end and resulting token: so the lowest rank goes first, and of equals the leftmost.
    candidates: BinaryHeap<Reverse<(u32, usize, usize, Token)>>,
}

/// Maps scores to ranks, so that a higher score has a lower rank.
pub(super) fn rank_of_score(score: f32) -> u32 {
    let bits = (score + 0.0).to_bits();
    if score < 0.0 {
        bits
    } else {
        i32::MAX as u32 - (bits & i32::MAX as u32)
    }
}

impl Merger {
    /// `join` gives the rank and the token of two neighbours, from their ids and their joint text, if they merge.
    pub fn merge(
        &mut self,
        text: &str,
        vocabulary: &Vocabulary,
        join: impl Fn(Option<Token>, Option<Token>, &str) -> Option<(u32, Token)>,
        tokens: &mut Vec<Token>,
    ) {
        let Self { symbols, candidates } = self;
        symbols.clear();
        symbols.resize(text.len() + 1, Symbol::default());
        for (start, character) in text.char_indices() {
            let end = start + character.len_utf8();
            (symbols[start].end, symbols[start].id) = (end, vocabulary.id(&text[start..end]));
            symbols[end].previous = start;
        }

        let candidate = |symbols: &[Symbol], start: usize| {
            let left = symbols[start];
            let right = symbols[symbols[start].end];
            let (rank, id) = join(
                left.id,
                right.id,
                text.get(start..right.end).filter(|_| right.end != 0)?,
            )?;
            Some(Reverse((rank, start, right.end, id)))
        };
        candidates.extend(text.char_indices().filter_map(|(start, _)| candidate(symbols, start)));
        while let Some(Reverse((_, start, end, id))) = candidates.pop() {
            let middle = symbols[start].end;
            if middle == 0 || symbols[middle].end != end {
                continue; // One of the two has since merged with another neighbour.
            }
            symbols[start].end = end;
            symbols[start].id = Some(id);
            symbols[middle].end = 0;
            symbols[end].previous = start;
            candidates.extend(candidate(symbols, start));
            if start > 0 {
                candidates.extend(candidate(symbols, symbols[start].previous));
            }
        }

        for (start, symbol) in symbols.iter().enumerate().filter(|(_, symbol)| symbol.end != 0) {
            match symbol.id {
                Some(id) => tokens.push(id),
                None => tokens.extend(
                    text[start..symbol.end]
                        .bytes()
                        .filter_map(|byte| vocabulary.byte_token(byte)),
                ),
            }
        }
    }
}
