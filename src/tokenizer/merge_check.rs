//! Checks that the merge rules of a BPE vocabulary can produce its tokens. This is one of the checks of `ggmill check`.
//!
//! A file that has lost its merges still loads. But it tokenizes all text into single characters, which the model has
//! never seen in that form, so the model generates nonsense.

use std::collections::HashSet;

use crate::gguf::Metadata;
use crate::tokenizer::Kind;

/// The largest acceptable fraction of multi-character tokens that no merge produces. Healthy vocabularies have some,
/// such as words that were added after training, but far fewer than this.
const MAX_UNREACHABLE_FRACTION: f64 = 0.4;

/// Describes the fault if the merges cannot produce a large fraction of the normal tokens. Returns `None` if they can,
/// if the tokenizer is not BPE, or if the keys that this check needs cannot be read.
pub(crate) fn missing_merges_fault(metadata: &Metadata) -> Option<String> {
    let tokenizer_model: String = metadata.optional("tokenizer.ggml.model").ok()??;
    if !matches!(tokenizer_model.as_str(), "gpt2" | "gemma4") {
        return None;
    }
    let merges: Vec<String> = metadata.optional("tokenizer.ggml.merges").ok()??;
    let tokens: Vec<String> = metadata.optional("tokenizer.ggml.tokens").ok()??;
    let token_types: Vec<u32> = metadata.optional("tokenizer.ggml.token_type").ok()?.unwrap_or_default();
    // A merge is stored as its two halves with a space between them.
    let merged_tokens: HashSet<String> = merges.iter().map(|merge| merge.replacen(' ', "", 1)).collect();

    let mut needing_merges = 0;
    let mut unreachable = 0;
    for (id, token) in tokens.iter().enumerate() {
        let kind = match token_types.get(id) {
            Some(&token_type) => Kind::from_id(token_type),
            None => Kind::of_plain(token),
        };
        let has_several_characters = token.chars().nth(1).is_some();
        if kind == Kind::Normal && has_several_characters {
            needing_merges += 1;
            if !merged_tokens.contains(token) {
                unreachable += 1;
            }
        }
    }
    if unreachable as f64 <= MAX_UNREACHABLE_FRACTION * needing_merges as f64 {
        return None;
    }
    Some(format!(
        "tokenizer.ggml.merges cannot make {unreachable} of the {needing_merges} tokens that need a merge, so text \
         is cut into other tokens than the model learned"
    ))
}
