//! Builds GGUF's list of tokens, which must have exactly one token for each row of the embedding.
//!
//! `original_tokenizer` inserts the vocabulary and then the added tokens. Rows that are left over get filler tokens,
//! and a token that has no row is dropped or refused.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::added_tokens::AddedToken;
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Problem, Refusal};
use crate::common::setting::Setting;
use crate::common::text;
use crate::gguf::{Metadata, Value, ValueType};
use crate::tokenizer::{Kind, Token};

/// The score of a token whose score plays no part in tokenizing, such as an added token.
pub(super) const DEFAULT_SCORE: f32 = -1000.0;
/// The score of the `[PAD123]` tokens that fill unused rows.
const FILLER_SCORE: f32 = -10000.0;

/// Tokens that are control tokens even if their tokenizer does not mark them as special.
const KNOWN_CONTROL_TOKENS: [&str; 4] = ["<pad>", "<mask>", "<2mass>", "[@BOS@]"];
/// Special tokens of Gemma 4 that must not be control tokens, because its chat format needs to see them in the text.
const GEMMA4_VISIBLE_TOKENS: &[&str] = &[
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|\"|>",
];

/// Gemma 3's tokenizer has this token even for the text-only models, whose embedding has no row for it.
const GEMMA3_IMAGE_TOKEN: &str = "<image_soft_token>";

/// What GGUF stores about one token.
struct Entry<'a> {
    text: Cow<'a, str>,
    kind: Kind,
    score: f32,
}

/// The tokens of a vocabulary under construction. Their texts borrow from the tokenizer's file where they can.
pub(super) struct TokenTable<'a> {
    /// One slot for each row of the embedding, indexed by token id.
    slots: Vec<Option<Entry<'a>>>,
    /// The tokens whose ids lie beyond the embedding, each described for an error message.
    tokens_without_row: BTreeMap<Token, String>,
}

impl<'a> TokenTable<'a> {
    pub fn new(embedding_rows: usize) -> Self {
        Self {
            slots: (0..embedding_rows).map(|_| None).collect(),
            tokens_without_row: BTreeMap::new(),
        }
    }

    /// Sets the token with this id. If the embedding has no such row, [`Self::insert_added_tokens`] reports it later.
    pub fn insert(&mut self, id: Token, text: impl Into<Cow<'a, str>>, kind: Kind, score: f32) {
        let text = text.into();
        if let Some(slot) = self.slots.get_mut(id as usize) {
            *slot = Some(Entry { text, kind, score });
        } else {
            self.tokens_without_row.insert(id, describe(&text, id));
        }
    }

    /// Changes the score of a token, if the table has it.
    pub fn set_score(&mut self, id: Token, score: f32) {
        if let Some(Some(entry)) = self.slots.get_mut(id as usize) {
            entry.score = score;
        }
    }

    /// Inserts the `added` tokens, and returns notes for the user. Those that have no row are removed from `added`,
    /// which is usually an error unless `drop_extra_tokens` is set.
    pub fn insert_added_tokens(
        &mut self,
        added: &mut Vec<AddedToken>,
        drop_extra_tokens: bool,
    ) -> Result<Vec<String>, Problem> {
        let rows = self.slots.len();
        let extra: Vec<AddedToken> = added.extract_if(.., |token| token.id as usize >= rows).collect();
        for token in &extra {
            self.tokens_without_row.remove(&token.id);
        }
        // Any that remain are ordinary tokens, which cannot be dropped.
        if !self.tokens_without_row.is_empty() {
            let descriptions: Vec<&String> = self.tokens_without_row.values().collect();
            let tokens = text::abbreviated_list(&descriptions);
            return Err(format!("the embedding has {rows} rows, which leaves none for the tokens {tokens}").into());
        }
        if !drop_extra_tokens && !extra.iter().all(may_drop_without_asking) {
            let problem = format!(
                "the embedding has {rows} rows, which leaves none for the added tokens {}; if the model never reads or \
                 writes them, as with padding, leave them out with ",
                describe_all(&extra)
            );
            let message = diagnostic![problem, Setting::DropExtraTokens];
            return Err(Problem::Refused(Refusal::ExtraTokens, message));
        }

        let mut notes = Vec::new();
        if !extra.is_empty() {
            notes.push(format!(
                "left out for want of a row in the embedding: {}",
                describe_all(&extra)
            ));
        }
        let renumbered: Vec<&AddedToken> = added
            .iter()
            .filter(|token| token.listed_id.is_some_and(|listed_id| listed_id != token.id))
            .collect();
        if !renumbered.is_empty() {
            notes.push(format!(
                "these have the ids that transformers gives them, not those listed: {}",
                describe_all(renumbered)
            ));
        }

        for token in added.iter() {
            if is_control_token(token) {
                self.insert(token.id, token.text.clone(), Kind::Control, DEFAULT_SCORE);
            } else {
                // A user-defined token is matched against the raw text, where SentencePiece's `▁` is still a space.
                self.insert(token.id, token.text.replace('▁', " "), Kind::UserDefined, DEFAULT_SCORE);
            }
        }
        Ok(notes)
    }

    /// Writes the tokens, their scores and their types to `metadata`.
    pub fn write_with_scores(self, metadata: &mut Metadata) {
        let entries = self.into_entries();
        write_texts(&entries, metadata);
        let scores = entries.iter().map(|entry| entry.score);
        metadata.set("tokenizer.ggml.scores", Value::array(ValueType::F32, scores));
        write_types(&entries, metadata);
    }

    /// Writes the tokens and their types to `metadata`.
    pub fn write_without_scores(self, metadata: &mut Metadata) {
        let entries = self.into_entries();
        write_texts(&entries, metadata);
        write_types(&entries, metadata);
    }

    /// Returns an entry for every row, with a filler token in each row that has none.
    fn into_entries(self) -> Vec<Entry<'a>> {
        let filler = |id| Entry {
            text: format!("[PAD{id}]").into(),
            kind: Kind::Unused,
            score: FILLER_SCORE,
        };
        self.slots
            .into_iter()
            .enumerate()
            .map(|(id, slot)| slot.unwrap_or_else(|| filler(id)))
            .collect()
    }
}

fn write_texts(entries: &[Entry], metadata: &mut Metadata) {
    let texts = entries.iter().map(|entry| &*entry.text);
    metadata.set("tokenizer.ggml.tokens", Value::array(ValueType::String, texts));
}

fn write_types(entries: &[Entry], metadata: &mut Metadata) {
    let types = entries.iter().map(|entry| entry.kind as i32);
    metadata.set("tokenizer.ggml.token_type", Value::array(ValueType::I32, types));
}

/// Whether an added token that has no row may be dropped without the user's consent. That holds for one that no file
/// lists under an id, and for Gemma 3's image token.
fn may_drop_without_asking(token: &AddedToken) -> bool {
    token.listed_id.is_none() || token.text == GEMMA3_IMAGE_TOKEN
}

/// Whether an added token becomes a control token in GGUF, as opposed to a user-defined one. Some tokenizers fail to
/// mark their control tokens as special, so its spelling counts too.
fn is_control_token(token: &AddedToken) -> bool {
    let text = token.text.as_str();
    if GEMMA4_VISIBLE_TOKENS.contains(&text) {
        return false;
    }
    let is_enclosed = |open, close| text.starts_with(open) && text.ends_with(close);
    token.is_special
        || is_enclosed("<|", "|>")
        || is_enclosed("<｜", "｜>")
        || is_enclosed("<unused", ">")
        || KNOWN_CONTROL_TOKENS.contains(&text)
}

/// Formats a token for a message.
fn describe(text: &str, id: Token) -> String {
    format!("{text:?} ({id})")
}

/// Formats the first few of `tokens` for a message.
fn describe_all<'a>(tokens: impl IntoIterator<Item = &'a AddedToken>) -> String {
    let descriptions: Vec<String> = tokens
        .into_iter()
        .map(|token| describe(&token.text, token.id))
        .collect();
    text::abbreviated_list(&descriptions)
}
