//! The tokens that were added to a vocabulary, with the ids that transformers gives them.

use indexmap::IndexMap;
use serde_json::Value as Json;

use super::tokenizer_files::token_text;
use crate::tokenizer::Token;

/// The settings that name special tokens, in the order in which transformers adds them.
const NAMING: [&str; 9] = [
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
    "additional_special_tokens",
    "extra_special_tokens",
];

pub(super) struct AddedToken {
    pub text: String,
    pub id: Token,
    pub is_special: bool,
    /// The id that a file lists it under. `None` if it only has a role.
    pub listed_id: Option<Token>,
}

/// `in_json` is tokenizer.json's list, and `id_in_model` looks into the vocabulary proper, whose ids end before `first_free`.
/// transformers goes by a token's text, and not by the id that it is listed under: a new one takes the next that is free.
pub(super) fn collect(
    in_json: &[Json],
    settings: &Json,
    id_in_model: impl Fn(&str) -> Option<Token>,
    first_free: Token,
) -> Result<Vec<AddedToken>, String> {
    let mut listed = Vec::new();
    for token in in_json {
        let id = token["id"].as_u64().and_then(|id| Token::try_from(id).ok());
        let text = id
            .and(token["content"].as_str())
            .ok_or_else(|| format!("the added token {:.200} lacks an id or a text", token.to_string()))?;
        listed.push((id, text, token["special"] == true));
    }
    let decoder = settings["added_tokens_decoder"].as_object().into_iter().flatten();
    listed.extend(
        decoder.filter_map(|(id, token)| Some((id.parse().ok(), token_text(token)?, token["special"] == true))),
    );
    listed[in_json.len()..].sort_by_key(|&(id, ..)| id);

    let mut next = first_free;
    let mut added = IndexMap::new();
    let mut add = |text: &str, listed_id, is_special| {
        let new = || {
            let id = id_in_model(text).unwrap_or(next);
            next = next.max(id.saturating_add(1));
            AddedToken {
                text: text.into(),
                id,
                is_special,
                listed_id,
            }
        };
        added.entry(text.to_owned()).or_insert_with(new).is_special |= is_special;
    };
    listed
        .iter()
        .for_each(|&(id, text, is_special)| add(text, id, is_special));
    for named in NAMING.map(|key| &settings[key]) {
        let tokens = match named {
            Json::Array(tokens) => Vec::from_iter(tokens),
            Json::Object(roles) if !roles.contains_key("content") => Vec::from_iter(roles.values()),
            one => vec![one],
        };
        // An ordinary token that has a role, such as a pad of "!", stays ordinary in llama.cpp.
        for text in tokens
            .into_iter()
            .filter_map(token_text)
            .filter(|text| id_in_model(text).is_none())
        {
            add(text, None, true);
        }
    }
    Ok(added.into_values().collect())
}
