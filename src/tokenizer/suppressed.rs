//! The tokens that a model's makers have ruled out, which no sampler may pick.

use std::collections::BTreeSet;

use super::Token;
use crate::gguf::{Metadata, Value};

/// The key that lists the tokens which are never sampled.
pub(crate) const SUPPRESS_TOKENS_KEY: &str = "tokenizer.ggml.suppress_tokens";

/// Reads the tokens that must never be sampled. As in llama.cpp, an id that is not in the vocabulary is ignored.
pub(crate) fn suppressed_tokens(metadata: &Metadata, vocabulary_len: usize) -> Result<Vec<Token>, String> {
    let Some(value) = metadata.get(SUPPRESS_TOKENS_KEY) else {
        return Ok(Vec::new());
    };
    let malformed = || format!("key {SUPPRESS_TOKENS_KEY} must be an array of integers, but is {value:.40}");
    let Value::Array(ids) = value else {
        return Err(malformed());
    };
    let mut tokens = BTreeSet::new();
    for id in ids.iter() {
        let id = id.as_integer().ok_or_else(malformed)?;
        if (0..vocabulary_len as i128).contains(&id) {
            tokens.insert(id as Token);
        }
    }
    if tokens.len() == vocabulary_len {
        return Err(format!(
            "key {SUPPRESS_TOKENS_KEY} lists every token, which leaves none to sample"
        ));
    }
    Ok(tokens.into_iter().collect())
}
