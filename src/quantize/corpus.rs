//! Tokenizes the built-in corpus, on which calibration runs and the search for a target size measures a model.
//!
//! The corpus has prose, code, languages other than English, and conversations, and was written by a language model. It
//! complements the text that a model generates for itself (see `samples.rs`), because a small model's own samples are
//! narrower than the input that it will get, and too short to have long-range dependencies.
//!
//! A target size is a limit on the file, such as `--target-size` sets, for which a type is chosen for each tensor.

use crate::chat::{ChatTemplate, Message};
use crate::gguf::Metadata;
use crate::tokenizer::{Controls, Token, Tokenizer};

/// The text of all documents, with [`DOCUMENT_SEPARATOR`] between them.
const CORPUS: &str = include_str!("corpus.txt");
const DOCUMENT_SEPARATOR: &str = "\n====\n";
/// A conversation on each line, as a list of pairs of a role and a text.
const CONVERSATIONS: &str = include_str!("corpus_chats.jsonl");
/// The number of documents that come before each conversation.
const DOCUMENTS_PER_CONVERSATION: usize = 5;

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

/// Returns the [`document_prefixes`] with the conversations spread among them, so that any first few are a fair sample.
/// A conversation is rendered by the chat template in `metadata`, and is left out if there is none that accepts it.
pub(super) fn with_conversations(metadata: &Metadata, tokenizer: &Tokenizer, max_len: usize) -> Vec<Vec<Token>> {
    let template = ChatTemplate::with_fixed_date(metadata);
    let mut conversations = CONVERSATIONS.lines().filter_map(|line| {
        let turns: Vec<(&'static str, String)> = serde_json::from_str(line).expect("the corpus is valid");
        let messages: Vec<Message> = turns.into_iter().map(|(role, text)| Message::new(role, text)).collect();
        let text = template.as_ref()?.render(tokenizer, &messages, false).ok()?;
        let mut tokens = tokenizer.encode_with_bos(&text, Controls::AsTokens);
        tokens.truncate(max_len);
        (tokens.len() > 1).then_some(tokens)
    });
    let mut mixed = Vec::new();
    for documents in document_prefixes(tokenizer, max_len).chunks(DOCUMENTS_PER_CONVERSATION) {
        mixed.extend_from_slice(documents);
        mixed.extend(conversations.next());
    }
    mixed
}
