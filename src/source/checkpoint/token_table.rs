//! A token for each row of the embedding.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::added_tokens::AddedToken;
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Problem, Refusal};
use crate::common::setting::Setting;
use crate::common::text;
use crate::gguf::{Metadata, Value, ValueType};
use crate::tokenizer::{Kind, Token};

pub(super) const ADDED_SCORE: f32 = -1000.0;
const FILLER_SCORE: f32 = -10000.0;
/// Special tokens of Gemma 4 that its chat format needs to see in the text.
const GEMMA4_VISIBLE: &[&str] = &[
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|\"|>",
];

/// Gemma 3's tokenizer has it even for the models that see no images, and have no row for it.
const IMAGE_PLACEHOLDER: &str = "<image_soft_token>";

struct Entry<'a> {
    text: Cow<'a, str>,
    kind: Kind,
    score: f32,
}

pub(super) struct TokenTable<'a> {
    entries: Vec<Option<Entry<'a>>>,
    /// Tokens that have no row.
    surplus: BTreeMap<Token, String>,
}

fn describe(text: &str, id: Token) -> String {
    format!("{text:?} ({id})")
}

impl<'a> TokenTable<'a> {
    pub fn new(rows: usize) -> Self {
        Self {
            entries: (0..rows).map(|_| None).collect(),
            surplus: BTreeMap::new(),
        }
    }

    pub fn put(&mut self, id: Token, text: impl Into<Cow<'a, str>>, kind: Kind, score: f32) {
        let text = text.into();
        match self.entries.get_mut(id as usize) {
            Some(slot) => *slot = Some(Entry { text, kind, score }),
            None => drop(self.surplus.insert(id, describe(&text, id))),
        }
    }

    pub fn set_score(&mut self, id: Token, score: f32) {
        if let Some(Some(entry)) = self.entries.get_mut(id as usize) {
            entry.score = score;
        }
    }

    /// Takes those that have no row out of `added`, if it `may_drop` them. Returns what the user should know.
    pub fn put_added(&mut self, added: &mut Vec<AddedToken>, may_drop: bool) -> Result<Vec<String>, Problem> {
        let rows = self.entries.len();
        let extra = Vec::from_iter(added.extract_if(.., |token| token.id as usize >= rows));
        extra.iter().for_each(|token| drop(self.surplus.remove(&token.id)));
        let names = text::some_of(&Vec::from_iter(
            extra.iter().map(|token| describe(&token.text, token.id)),
        ));
        if !self.surplus.is_empty() {
            let tokens = text::some_of(&Vec::from_iter(self.surplus.values()));
            return Err(format!("the embedding has {rows} rows, which leaves none for the tokens {tokens}").into());
        } else if !may_drop
            && extra
                .iter()
                .any(|token| token.listed_id.is_some() && token.text != IMAGE_PLACEHOLDER)
        {
            let problem = format!(
                "the embedding has {rows} rows, which leaves none for the added tokens {names}; if the model never reads or \
                 writes them, as with padding, leave them out with "
            );
            let message = diagnostic![problem, Setting::DropExtraTokens];
            return Err(Problem::Refused(Refusal::ExtraTokens, message));
        }

        let mut notes = Vec::from_iter(
            (!extra.is_empty()).then(|| format!("left out for want of a row in the embedding: {names}")),
        );
        let moved = added
            .iter()
            .filter(|token| token.listed_id.is_some_and(|listed| listed != token.id));
        let moved = Vec::from_iter(moved.map(|token| describe(&token.text, token.id)));
        if !moved.is_empty() {
            notes.push(format!(
                "these have the ids that transformers gives them, not those listed: {}",
                text::some_of(&moved)
            ));
        }
        for AddedToken {
            text, id, is_special, ..
        } in added
        {
            let wrapped = |open, close| text.starts_with(open) && text.ends_with(close);
            let looks_special = wrapped("<|", "|>") || wrapped("<｜", "｜>") || wrapped("<unused", ">");
            let is_control =
                *is_special || looks_special || ["<pad>", "<mask>", "<2mass>", "[@BOS@]"].contains(&&**text);
            if is_control && !GEMMA4_VISIBLE.contains(&&**text) {
                self.put(*id, text.clone(), Kind::Control, ADDED_SCORE);
            } else {
                self.put(*id, text.replace('▁', " "), Kind::UserDefined, ADDED_SCORE);
            }
        }
        Ok(notes)
    }

    pub fn write(self, with_scores: bool, metadata: &mut Metadata) {
        let filler = |id| Entry {
            text: format!("[PAD{id}]").into(),
            kind: Kind::Unused,
            score: FILLER_SCORE,
        };
        let entries = Vec::from_iter(
            self.entries
                .into_iter()
                .enumerate()
                .map(|(id, entry)| entry.unwrap_or_else(|| filler(id))),
        );
        metadata.set(
            "tokenizer.ggml.tokens",
            Value::array(ValueType::String, entries.iter().map(|entry| &*entry.text)),
        );
        if with_scores {
            metadata.set(
                "tokenizer.ggml.scores",
                Value::array(ValueType::F32, entries.iter().map(|entry| entry.score)),
            );
        }
        metadata.set(
            "tokenizer.ggml.token_type",
            Value::array(ValueType::I32, entries.iter().map(|entry| entry.kind as i32)),
        );
    }
}
