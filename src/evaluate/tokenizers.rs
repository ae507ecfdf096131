//! Compares the parts of a model that stand between its weights and a user: its tokenizer, its start and end tokens
//! and its chat template.
//!
//! Predictions are compared on the base's token ids, so they cannot show that any of these is wrong. Yet a model with
//! the base's very weights writes nonsense if it cuts text into other tokens.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

use super::texts::BUILT_IN_TEXT;
use crate::chat::{ChatTemplate, Message};
use crate::common::error::{Error, InFile, Result};
use crate::common::text;
use crate::gguf::{Metadata, Value};
use crate::source::Source;
use crate::tokenizer::{Controls, Token, Tokenizer, token_key};

/// The part of a model in which it differs from its base.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Part {
    /// The rules by which text becomes tokens, such as the merges and the pre-tokenizer.
    Tokenizer,
    /// The BOS token, and whether a text begins with it.
    StartToken,
    /// The EOS token, and the others that end a reply.
    EndToken,
    /// The chat template.
    ChatTemplate,
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Tokenizer => "tokenizer",
            Self::StartToken => "start token",
            Self::EndToken => "end token",
            Self::ChatTemplate => "chat template",
        })
    }
}

/// A way in which a model differs from its base, apart from its weights.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// What differs.
    pub part: Part,
    /// How it differs, in words.
    pub detail: String,
    /// Whether the model gets other token ids than the base for a text or for a plain conversation.
    pub changes_ids: bool,
}

/// Refuses models whose logits cannot be compared, because the same id stands for different tokens.
pub(super) fn check_same_vocabulary(base: &Source, model: &Source) -> Result<()> {
    const KEY: &str = "tokenizer.ggml.tokens";
    if base.metadata.tokens() == model.metadata.tokens() {
        return Ok(());
    }
    let expected: Vec<String> = base.metadata.required(KEY).in_file(&base.path)?;
    let found: Vec<String> = model.metadata.required(KEY).in_file(&model.path)?;
    let difference = match expected.iter().zip(&found).position(|(a, b)| a != b) {
        Some(id) => format!("token {id} is {:?} here and {:?} there", found[id], expected[id]),
        None => format!("{} tokens here and {} there", found.len(), expected.len()),
    };
    let base = base.path.display();
    Err(Error::file(
        &model.path,
        format!("its vocabulary differs from that of {base}, so they cannot be compared: {difference}"),
    ))
}

/// One side of the comparison.
struct Side<'a> {
    metadata: &'a Metadata,
    tokenizer: &'a Tokenizer,
}

impl Side<'_> {
    /// Such as `2 ("<|im_end|>")`.
    fn name(&self, token: Option<Token>) -> String {
        match token {
            Some(id) => format!("{id} ({:?})", self.tokenizer.spell(&[id])),
            None => "none".into(),
        }
    }

    fn eos(&self) -> Option<Token> {
        self.metadata.optional(&token_key("eos")).ok().flatten()
    }

    /// The token that llama.cpp puts after each text, if the file asks for one.
    fn trailing_token(&self) -> Option<Token> {
        if self.metadata.get("tokenizer.ggml.add_eos_token") == Some(&Value::Bool(true)) {
            self.eos()
        } else {
            None
        }
    }

    /// The default template, and those for special uses such as tools.
    fn templates(&self) -> Vec<(&str, &Value)> {
        let is_template = |key: &str| key == ChatTemplate::KEY || key.starts_with("tokenizer.chat_template.");
        let mut templates: Vec<_> = self.metadata.iter().filter(|(key, _)| is_template(key)).collect();
        templates.sort_by_key(|(key, _)| *key);
        templates
    }

    fn prompt(&self, conversation: &[Message]) -> Result<Vec<Token>, String> {
        let template = ChatTemplate::of(self.metadata)?.ok_or("it has no chat template")?;
        template.prompt(self.tokenizer, conversation)
    }

    /// Shows the first place where two lists of ids differ, or gives `None` if they are equal.
    fn first_difference(&self, found: &[Token], expected: &[Token]) -> Option<String> {
        let at = (0..found.len().max(expected.len())).find(|&at| found.get(at) != expected.get(at))?;
        let from_there = |ids: &[Token]| -> Vec<String> {
            ids[at..]
                .iter()
                .take(3)
                .map(|&id| self.tokenizer.spell(&[id]))
                .collect()
        };
        let (found, expected) = (from_there(found), from_there(expected));
        Some(format!(
            "from token {at} on, it has {found:?} where the base has {expected:?}"
        ))
    }
}

fn difference(part: Part, changes_ids: bool, detail: String) -> Option<Difference> {
    Some(Difference {
        part,
        detail,
        changes_ids,
    })
}

fn compare_text_ids(base: &Side, model: &Side, texts: &[&str]) -> Option<Difference> {
    // The built-in text has digits, code and several scripts, which a user's text may lack.
    for text in texts.iter().chain([&BUILT_IN_TEXT]) {
        let [found, expected] = [model, base].map(|side| side.tokenizer.encode(text, Controls::AsText));
        if let Some(place) = base.first_difference(&found, &expected) {
            return difference(
                Part::Tokenizer,
                true,
                format!("it cuts text into other token ids: {place}"),
            );
        }
    }
    let [own, bases] = [model, base].map(|side| side.metadata.get("tokenizer.ggml.pre"));
    match (own, bases) {
        (Some(own), Some(bases)) if own != bases => difference(
            Part::Tokenizer,
            false,
            format!(
                "its pre-tokenizer is {own:.40}, and the base's is {bases:.40}; the ids of these texts are the same"
            ),
        ),
        _ => None,
    }
}

fn compare_start_tokens(base: &Side, model: &Side) -> Option<Difference> {
    let [leading, base_leading] = [model, base].map(|side| side.tokenizer.leading_token());
    let [bos, base_bos] = [model, base].map(|side| side.tokenizer.vocabulary.bos);
    let (what, own, bases) = if leading != base_leading {
        ("the BOS token that begins each text", leading, base_leading)
    } else if bos != base_bos {
        ("its BOS token", bos, base_bos)
    } else {
        return None;
    };
    let detail = format!("{what} is {}, and the base's is {}", model.name(own), base.name(bases));
    difference(Part::StartToken, leading != base_leading, detail)
}

fn compare_end_tokens(base: &Side, model: &Side) -> Option<Difference> {
    let against = |own, bases| format!("is {}, and the base's is {}", model.name(own), base.name(bases));
    if model.trailing_token() != base.trailing_token() {
        let tokens = against(model.trailing_token(), base.trailing_token());
        return difference(
            Part::EndToken,
            true,
            format!("the EOS token that is added to each text {tokens}"),
        );
    }
    if model.eos() != base.eos() {
        let tokens = against(model.eos(), base.eos());
        return difference(Part::EndToken, false, format!("its EOS token {tokens}"));
    }
    let [own, bases]: [BTreeSet<_>; 2] = [model, base].map(|side| side.tokenizer.vocabulary.ends.iter().collect());
    let disputed: Vec<String> = own
        .symmetric_difference(&bases)
        .map(|&&id| base.name(Some(id)))
        .collect();
    if disputed.is_empty() {
        return None;
    }
    let detail = format!("only one of the two ends a reply at token {}", text::some_of(&disputed));
    difference(Part::EndToken, false, detail)
}

/// Says how the ids of a plain conversation differ, if they do. It has a system message wherever the base takes one, so
/// that a template with another default system message still passes.
fn compare_conversation(base: &Side, model: &Side) -> Option<String> {
    let conversation = [
        Message::new("system", "Answer briefly."),
        Message::new("user", "What does a miller do?"),
        Message::new("assistant", "A miller grinds grain."),
        Message::new("user", "And a baker?"),
    ];
    for turns in [&conversation[..], &conversation[1..]] {
        if let Ok(expected) = base.prompt(turns) {
            return match model.prompt(turns) {
                Ok(found) => base.first_difference(&found, &expected),
                Err(problem) => Some(problem),
            };
        }
    }
    None
}

fn tokenizer_keys(metadata: &Metadata) -> impl Iterator<Item = (&str, &Value)> {
    metadata.iter().filter(|(key, _)| key.starts_with("tokenizer."))
}

/// Lists how `model` differs from `base`. The two have the same vocabulary.
pub(super) fn differences(
    base: &Source,
    base_tokenizer: &Tokenizer,
    model: &Source,
    texts: &[&str],
) -> Vec<Difference> {
    // Phi-3's handling of white space goes by the model's name, so equal keys prove equal ids only under one name.
    let has_same_name = base.metadata.get("general.name") == model.metadata.get("general.name");
    if has_same_name && tokenizer_keys(&base.metadata).eq(tokenizer_keys(&model.metadata)) {
        return Vec::new();
    }
    let tokenizer = match Tokenizer::new(&model.metadata) {
        Ok(tokenizer) => tokenizer,
        Err(problem) => {
            let detail = format!("its tokenizer does not load: {problem}");
            return difference(Part::Tokenizer, true, detail).into_iter().collect();
        }
    };
    let base = Side {
        metadata: &base.metadata,
        tokenizer: base_tokenizer,
    };
    let model = Side {
        metadata: &model.metadata,
        tokenizer: &tokenizer,
    };
    let mut found = Vec::new();
    found.extend(compare_text_ids(&base, &model, texts));
    found.extend(compare_start_tokens(&base, &model));
    found.extend(compare_end_tokens(&base, &model));

    // Where plain text gets other ids, so does every conversation, which then says nothing about the template.
    let in_conversation = if found.iter().any(|difference| difference.changes_ids) {
        None
    } else {
        compare_conversation(&base, &model).map(|place| format!("a conversation gets other token ids: {place}"))
    };
    if model.templates() != base.templates() {
        let changes_ids = in_conversation.is_some();
        let detail = in_conversation.unwrap_or_else(|| "its chat template is not the base's".into());
        found.extend(difference(Part::ChatTemplate, changes_ids, detail));
    } else if let Some(detail) = in_conversation {
        // The template is the same, so the cause is a token that it names, or else how its markers are tokenized.
        match found.iter_mut().rfind(|difference| difference.part != Part::Tokenizer) {
            Some(token) => {
                token.changes_ids = true;
                token.detail += &format!(", so {detail}");
            }
            None => found.extend(difference(Part::Tokenizer, true, detail)),
        }
    }
    found
}
