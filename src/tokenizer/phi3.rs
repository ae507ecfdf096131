//! Reproduces llama.cpp's special case for the tokenizer of Phi-3.
//!
//! Most of Phi-3's special tokens strip the whitespace that follows them (`rstrip` in tokenizer.json). GGUF has no key
//! for that, so llama.cpp turns it on for any model whose `general.name` contains "phi-3" or "phi3". The tokenizer here
//! does the same, and the converter keeps other models from triggering it by their name.

use super::Vocabulary;
use crate::gguf::Metadata;

const NAME_KEY: &str = "general.name";
/// The special tokens of Phi-3 that do not strip the whitespace after them.
pub(super) const NON_STRIPPING_TOKENS: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

/// Returns the pattern by which llama.cpp recognises Phi-3 in a model's name. Group 1 captures the word "phi".
fn name_pattern() -> regex::Regex {
    regex::Regex::new("(?i)(phi)-?3").expect("the pattern is valid")
}

/// Whether llama.cpp would take the model for Phi-3, going by its name.
pub(super) fn has_phi3_name(metadata: &Metadata) -> bool {
    metadata
        .required::<String>(NAME_KEY)
        .is_ok_and(|name| name_pattern().is_match(&name))
}

/// Whether the vocabulary has all the tokens that llama.cpp looks up once it takes a model for Phi-3. If one is
/// missing, llama.cpp fails to load the model.
pub(super) fn has_phi3_tokens(vocabulary: &Vocabulary) -> bool {
    let has_token = |text: &str| vocabulary.id(text).is_some();
    NON_STRIPPING_TOKENS.into_iter().all(has_token) && has_token("</s>")
}

/// Changes "Phi-3" to "Phi 3" in the name of a model that lacks Phi-3's tokens, so that llama.cpp can load it. Returns
/// the new name, or `None` if no change was needed.
pub(crate) fn rename_if_mistaken_for_phi3(metadata: &mut Metadata, vocabulary: &Vocabulary) -> Option<String> {
    if !has_phi3_name(metadata) || has_phi3_tokens(vocabulary) {
        return None;
    }
    let old_name = metadata.required::<String>(NAME_KEY).ok()?;
    let new_name = name_pattern().replace_all(&old_name, "$1 3").into_owned();
    metadata.replace(NAME_KEY, new_name.clone());
    Some(new_name)
}
