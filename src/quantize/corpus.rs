//! Tokenizes the built-in corpus, on which calibration runs and the search for a target size measures a model.
//!
//! The corpus alternates between prose, code and languages other than English, and was written by a language model. It
//! complements the text that a model generates for itself (see `samples.rs`), because a small model's own samples are
//! narrower than the input that it will get, and too short to have long-range dependencies.
//!
//! A target size is a limit on the file, such as `--target-size` sets, for which a type is chosen for each tensor.

use crate::tokenizer::{Controls, Token, Tokenizer};

/// The text of all documents, with [`DOCUMENT_SEPARATOR`] between them.
const CORPUS: &str = include_str!("corpus.txt");
const DOCUMENT_SEPARATOR: &str = "\n====\n";

/// Splits `tokens` into sequences of at most `max_len` tokens. Each starts with the BOS token, if the model uses one.
pub(super) fn sequences(tokenizer: &Tokenizer, tokens: &[Token], max_len: usize) -> impl Iterator<Item = Vec<Token>> {
    let bos = tokenizer.bos_to_add();
    let content_len = max_len - usize::from(bos.is_some());
    tokens
        .chunks(content_len)
        .map(move |content| [bos.as_slice(), content].concat())
}

/// Returns one sequence for each document of the corpus, with its first `max_len` tokens at most. Taking only the start
/// of each keeps every kind of text represented, even if the vocabulary needs many tokens for some of them.
pub(super) fn document_prefixes(tokenizer: &Tokenizer, max_len: usize) -> Vec<Vec<Token>> {
    let mut openings = Vec::new();
    for document in CORPUS.split(DOCUMENT_SEPARATOR) {
        let tokens = tokenizer.encode(document, Controls::AsText);
        if let Some(first_sequence) = sequences(tokenizer, &tokens, max_len).next() {
            openings.push(first_sequence);
        }
    }
    openings
}
