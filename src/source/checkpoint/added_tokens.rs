//! Collects the tokens that were added on top of a tokenizer's vocabulary, with the ids that transformers gives them.
//!
//! They come from `added_tokens` in tokenizer.json, from `added_tokens_decoder` in tokenizer_config.json, and from
//! settings such as `pad_token`. transformers goes by a token's text, and ignores the id that a file lists it under. A
//! text that is in the vocabulary keeps its id there, and a new one takes the next free id. The model was trained with
//! those ids.

use indexmap::IndexMap;
use serde_json::Value as Json;

use super::tokenizer_files::token_text;
use crate::tokenizer::Token;

/// The settings in tokenizer_config.json that name special tokens, in the order in which transformers adds them.
const SPECIAL_TOKEN_SETTINGS: [&str; 9] = [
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

/// An added token, with the id that it has in transformers.
pub(super) struct AddedToken {
    pub text: String,
    pub id: Token,
    pub is_special: bool,
    /// The id that a file lists the token under. It is `None` for one that is only named by a setting such as
    /// `pad_token`.
    pub listed_id: Option<Token>,
}

/// One mention of an added token in a file. The same token may be mentioned several times.
struct Mention<'a> {
    text: &'a str,
    listed_id: Option<Token>,
    is_special: bool,
}

/// Returns the added tokens, in the order in which transformers adds them.
///
/// `listed_in_json` is `added_tokens` from tokenizer.json, and `settings` is tokenizer_config.json. `vocab_id` looks a
/// text up in the vocabulary without its added tokens, whose ids all lie below `first_free_id`.
pub(super) fn collect(
    listed_in_json: &[Json],
    settings: &Json,
    vocab_id: impl Fn(&str) -> Option<Token>,
    first_free_id: Token,
) -> Result<Vec<AddedToken>, String> {
    let mut mentions = mentions_in_tokenizer_json(listed_in_json)?;
    mentions.extend(mentions_in_added_tokens_decoder(settings));
    for text in named_special_tokens(settings) {
        // An ordinary token that a setting names, such as "!" for padding, stays an ordinary token in llama.cpp.
        if vocab_id(text).is_none() {
            mentions.push(Mention {
                text,
                listed_id: None,
                is_special: true,
            });
        }
    }

    // The first mention of a text decides its id, and any mention can make it special.
    let mut added = IndexMap::<&str, AddedToken>::new();
    let mut next_id = first_free_id;
    for mention in mentions {
        if let Some(token) = added.get_mut(mention.text) {
            token.is_special |= mention.is_special;
            continue;
        }
        let id = vocab_id(mention.text).unwrap_or(next_id);
        next_id = next_id.max(id.saturating_add(1));
        let token = AddedToken {
            text: mention.text.into(),
            id,
            is_special: mention.is_special,
            listed_id: mention.listed_id,
        };
        added.insert(mention.text, token);
    }
    Ok(added.into_values().collect())
}

/// Reads the entries of `added_tokens` in tokenizer.json, each of which must have an id and a text.
fn mentions_in_tokenizer_json(entries: &[Json]) -> Result<Vec<Mention<'_>>, String> {
    let mut mentions = Vec::new();
    for entry in entries {
        let id = entry["id"].as_u64().and_then(|id| Token::try_from(id).ok());
        let (Some(id), Some(text)) = (id, entry["content"].as_str()) else {
            return Err(format!(
                "the added token {:.200} lacks an id or a text",
                entry.to_string()
            ));
        };
        mentions.push(Mention {
            text,
            listed_id: Some(id),
            is_special: entry["special"] == true,
        });
    }
    Ok(mentions)
}

/// Reads `added_tokens_decoder`, which maps ids to tokens, in the order of those ids.
fn mentions_in_added_tokens_decoder(settings: &Json) -> Vec<Mention<'_>> {
    let Some(decoder) = settings["added_tokens_decoder"].as_object() else {
        return Vec::new();
    };
    let mut mentions = Vec::new();
    for (id, entry) in decoder {
        if let Some(text) = token_text(entry) {
            mentions.push(Mention {
                text,
                listed_id: id.parse().ok(),
                is_special: entry["special"] == true,
            });
        }
    }
    mentions.sort_by_key(|mention| mention.listed_id);
    mentions
}

/// Returns the texts of the tokens that the [`SPECIAL_TOKEN_SETTINGS`] name. Each setting is one token, a list of them,
/// or an object that gives each a name.
fn named_special_tokens(settings: &Json) -> Vec<&str> {
    let mut tokens: Vec<&Json> = Vec::new();
    for key in SPECIAL_TOKEN_SETTINGS {
        match &settings[key] {
            Json::Array(list) => tokens.extend(list),
            // An object with `content` is itself one token.
            Json::Object(by_name) if !by_name.contains_key("content") => tokens.extend(by_name.values()),
            token => tokens.push(token),
        }
    }
    tokens.into_iter().filter_map(token_text).collect()
}
