//! Prose, code and other languages in turn, written by a language model. A small model's own samples are narrower than
//! what it will be given, and too short to refer far back.

use crate::tokenizer::{Controls, Token, Tokenizer};

const CORPUS: &str = include_str!("corpus.txt");
const SEPARATOR: &str = "\n====\n";

/// `tokens` in sequences of up to `len`, each of which starts as a text does.
pub(super) fn sequences(tokenizer: &Tokenizer, tokens: &[Token], len: usize) -> impl Iterator<Item = Vec<Token>> {
    let leading = Vec::from_iter(tokenizer.leading_token());
    tokens
        .chunks(len - leading.len())
        .map(move |part| [&leading, part].concat())
}

/// Only the start of each document, so that a vocabulary that needs many tokens for them still gets all kinds.
pub(super) fn openings(tokenizer: &Tokenizer, len: usize) -> Vec<Vec<Token>> {
    let opening = |document| sequences(tokenizer, &tokenizer.encode(document, Controls::AsText), len).next();
    CORPUS.split(SEPARATOR).filter_map(opening).collect()
}
