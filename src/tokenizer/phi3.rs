//! Most special tokens of Phi-3 take up the white space after them. llama.cpp knows that model only by its name.

use super::Vocabulary;
use crate::gguf::Metadata;

const NAME_KEY: &str = "general.name";
pub(super) const KEEP_SPACE: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

fn pattern() -> regex::Regex {
    regex::Regex::new("(?i)(phi)-?3").expect("the pattern is valid")
}

pub(super) fn is_named(metadata: &Metadata) -> bool {
    metadata
        .required::<String>(NAME_KEY)
        .is_ok_and(|name| pattern().is_match(&name))
}

/// Whether it has the tokens that llama.cpp then looks for.
pub(super) fn fits(vocabulary: &Vocabulary) -> bool {
    KEEP_SPACE
        .iter()
        .chain(&["</s>"])
        .all(|text| vocabulary.id(text).is_some())
}

/// Respells a name that would keep llama.cpp from loading this vocabulary, and returns the new one.
pub(crate) fn avoid_name(metadata: &mut Metadata, vocabulary: &Vocabulary) -> Option<String> {
    if !is_named(metadata) || fits(vocabulary) {
        return None;
    }
    let name = pattern()
        .replace_all(&metadata.required::<String>(NAME_KEY).ok()?, "$1 3")
        .into_owned();
    metadata.replace(NAME_KEY, name.clone());
    Some(name)
}
