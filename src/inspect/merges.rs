//! Checks that a BPE vocabulary's merges can make its tokens. A file that has lost them still loads, but cuts every text
//! into single characters, which the model has never seen, and so writes nonsense.

use std::collections::HashSet;

use crate::gguf::Metadata;
use crate::tokenizer::Kind;

/// Sound vocabularies have some tokens that no merge makes, such as words that were added after training, but far fewer
/// than this share.
const MAX_UNREACHABLE_SHARE: f64 = 0.4;

/// Describes the fault, if the merges cannot make a large share of the plain tokens.
pub(super) fn fault(metadata: &Metadata) -> Option<String> {
    let model: String = metadata.optional("tokenizer.ggml.model").ok()??;
    if !["gpt2", "gemma4"].contains(&&*model) {
        return None;
    }
    let merges: Vec<String> = metadata.optional("tokenizer.ggml.merges").ok()??;
    let tokens: Vec<String> = metadata.optional("tokenizer.ggml.tokens").ok()??;
    let kinds: Vec<u32> = metadata.optional("tokenizer.ggml.token_type").ok()?.unwrap_or_default();
    let products: HashSet<String> = merges.iter().map(|merge| merge.replacen(' ', "", 1)).collect();

    let mut needing_merges = 0;
    let mut unreachable = 0;
    for (id, token) in tokens.iter().enumerate() {
        let kind = kinds
            .get(id)
            .map_or_else(|| Kind::of_plain(token), |&kind| Kind::from_id(kind));
        if kind == Kind::Normal && token.chars().nth(1).is_some() {
            needing_merges += 1;
            unreachable += usize::from(!products.contains(token));
        }
    }
    (unreachable as f64 > MAX_UNREACHABLE_SHARE * needing_merges as f64).then(|| {
        format!(
            "tokenizer.ggml.merges cannot make {unreachable} of the {needing_merges} tokens that need a merge, so text \
             is cut into other tokens than the model learned"
        )
    })
}
