//! The merge loop of byte-pair encoding (BPE; Sennrich et al., arXiv 1508.07909), which all tokenizer types share.
//!
//! A text starts as one symbol for each character. The adjacent pair with the lowest rank is merged into one symbol,
//! again and again, until no pair can merge. The caller decides which pairs merge and at what rank: BPE looks them up
//! in its list of merges, and SentencePiece goes by the score of the merged token. With the symbols in a linked list
//! and the pairs in a priority queue, a text of `n` characters takes `O(n log n)` time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{Token, Vocabulary};

/// The result of merging two adjacent symbols.
#[derive(Clone, Copy)]
pub(super) struct Merge {
    /// The priority of the merge. Lower ranks are applied first.
    pub rank: u32,
    /// The token that the two symbols become.
    pub token: Token,
}

/// A span of the text that is one unit so far. Its index in [`Merger::symbols`] is the byte offset at which it starts.
#[derive(Clone, Copy, Default)]
struct Symbol {
    /// The offset at which the symbol ends, and the next one starts. It is 0 in an entry at which no symbol starts.
    end: usize,
    /// The offset at which the previous symbol starts.
    previous: usize,
    /// The symbol's token, or `None` for a character that is not in the vocabulary.
    token: Option<Token>,
}

/// A merge of the two symbols that together cover the bytes `start..end`. Candidates are compared field by field, so
/// the lowest rank is applied first, and among equal ranks the leftmost.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    rank: u32,
    start: usize,
    end: usize,
    token: Token,
}

/// Runs the merge loop. It keeps its buffers from one piece of text to the next, to save allocations.
#[derive(Default)]
pub(super) struct Merger {
    /// An entry for each byte of the text, and one more for its end.
    symbols: Vec<Symbol>,
    /// The merges that have been found but not yet applied, as a min-heap. Some may have become stale.
    candidates: BinaryHeap<Reverse<Candidate>>,
}

/// Maps a SentencePiece score to a rank, so that a higher score has a lower rank.
///
/// The bits of a float, read as an integer, grow with its magnitude. So negative scores are in the right order already,
/// and their sign bit puts them after all others. The order of the other scores is reversed.
pub(super) fn rank_of_score(score: f32) -> u32 {
    const MAGNITUDE_BITS: u32 = i32::MAX as u32;
    // Adding 0 turns -0.0 into 0.0.
    let bits = (score + 0.0).to_bits();
    if score < 0.0 {
        bits
    } else {
        MAGNITUDE_BITS - (bits & MAGNITUDE_BITS)
    }
}

impl Merger {
    /// Tokenizes `text`, and appends the result to `tokens`.
    ///
    /// `find_merge` is given the tokens of two adjacent symbols and their joined text. It returns their merge, or
    /// `None` if they do not merge.
    pub fn merge(
        &mut self,
        text: &str,
        vocabulary: &Vocabulary,
        find_merge: impl Fn(Option<Token>, Option<Token>, &str) -> Option<Merge>,
        tokens: &mut Vec<Token>,
    ) {
        self.split_into_characters(text, vocabulary);
        for (start, _) in text.char_indices() {
            self.queue_pair(start, text, &find_merge);
        }

        while let Some(Reverse(Candidate { start, end, token, .. })) = self.candidates.pop() {
            let middle = self.symbols[start].end;
            // The candidate is stale if either symbol has since merged with its other neighbour.
            if middle == 0 || self.symbols[middle].end != end {
                continue;
            }
            self.symbols[start].end = end;
            self.symbols[start].token = Some(token);
            self.symbols[middle].end = 0;
            self.symbols[end].previous = start;

            // The new symbol forms a new pair with each of its neighbours.
            self.queue_pair(start, text, &find_merge);
            if start > 0 {
                self.queue_pair(self.symbols[start].previous, text, &find_merge);
            }
        }

        self.append_tokens(text, vocabulary, tokens);
    }

    /// Resets the symbols to one for each character of `text`.
    fn split_into_characters(&mut self, text: &str, vocabulary: &Vocabulary) {
        self.symbols.clear();
        self.symbols.resize(text.len() + 1, Symbol::default());
        for (start, character) in text.char_indices() {
            let end = start + character.len_utf8();
            self.symbols[start].end = end;
            self.symbols[start].token = vocabulary.id(&text[start..end]);
            self.symbols[end].previous = start;
        }
    }

    /// Queues the merge of the symbol at `start` with the next one, if there is a next one and the two merge.
    fn queue_pair(
        &mut self,
        start: usize,
        text: &str,
        find_merge: &impl Fn(Option<Token>, Option<Token>, &str) -> Option<Merge>,
    ) {
        let left = self.symbols[start];
        let right = self.symbols[left.end];
        let end = right.end;
        if end == 0 {
            return;
        }
        if let Some(Merge { rank, token }) = find_merge(left.token, right.token, &text[start..end]) {
            self.candidates.push(Reverse(Candidate {
                rank,
                start,
                end,
                token,
            }));
        }
    }

    /// Appends the token of each remaining symbol. A character that is not in the vocabulary falls back to byte tokens,
    /// such as `<0xE2>`, and a byte that has no such token is dropped.
    fn append_tokens(&self, text: &str, vocabulary: &Vocabulary, tokens: &mut Vec<Token>) {
        for (start, symbol) in self.symbols.iter().enumerate() {
            if symbol.end == 0 {
                continue;
            }
            match symbol.token {
                Some(token) => tokens.push(token),
                None => {
                    let bytes = text[start..symbol.end].bytes();
                    tokens.extend(bytes.filter_map(|byte| vocabulary.byte_token(byte)));
                }
            }
        }
    }
}
