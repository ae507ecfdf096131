//! A model's Jinja chat template, rendered as the transformers library renders it.

use minijinja::value::Serde;
use serde::Serialize;
use serde_json::{Map, Value as Json, json};

use super::sandbox;
use crate::gguf::Metadata;
use crate::tokenizer::{Controls, Kind, Token, Tokenizer};

#[derive(Clone, Serialize)]
pub(crate) struct Message {
    pub role: &'static str,
    pub content: String,
}

impl Message {
    pub fn new(role: &'static str, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
        }
    }
}

pub(crate) struct ChatTemplate {
    source: String,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Json>,
}

impl ChatTemplate {
    pub const KEY: &str = "tokenizer.chat_template";

    /// `None` if the model has no template.
    pub fn of(metadata: &Metadata) -> Result<Option<Self>, String> {
        metadata
            .optional::<String>(Self::KEY)?
            .map(|source| Self::new(&source))
            .transpose()
    }

    pub fn new(source: &str) -> Result<Self, String> {
        // `generation` blocks only mark the assistant's words for training.
        let marker = regex::Regex::new(r"(\{%-?\s*)(end)?generation(\s*-?%\})").expect("the pattern is valid");
        let template = Self {
            source: marker.replace_all(source, "${1}${2}with${3}").into(),
            variables: Map::new(),
        };
        sandbox::run(&template.source, None).map(|_| template)
    }

    /// With `open_reply`, the text ends where the assistant is to speak.
    pub fn render(&self, tokenizer: &Tokenizer, messages: &[Message], open_reply: bool) -> Result<String, String> {
        let vocabulary = &tokenizer.vocabulary;
        let spelling = |id: Option<Token>| json!(id.map_or("", |id| vocabulary.text(id)));
        let mut context = self.variables.clone();
        context.insert("messages".into(), json!(messages));
        context.insert("add_generation_prompt".into(), json!(open_reply));
        context.insert("bos_token".into(), spelling(vocabulary.bos));
        context.insert("eos_token".into(), spelling(vocabulary.eos));
        sandbox::run(&self.source, Some(Serde(&context).into()))
    }

    /// The tokens of a conversation, up to where the assistant replies. What the messages say is never a control token.
    pub fn prompt(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<Token>, String> {
        let shielded: Vec<_> = messages
            .iter()
            .map(|message| Message::new(message.role, tokenizer.shield(&message.content)))
            .collect();
        Ok(tokenizer.encode_from_start(&self.render(tokenizer, &shielded, true)?, Controls::AsTokens))
    }

    /// The control token that the template puts right after the assistant's words.
    pub fn end_of_turn(&self, tokenizer: &Tokenizer) -> Option<Token> {
        const REPLY: &str = "Zebra";
        let text = self
            .render(
                tokenizer,
                &[Message::new("user", "Hello"), Message::new("assistant", REPLY)],
                false,
            )
            .ok()?;
        let after = tokenizer.encode(text.rsplit_once(REPLY)?.1.trim_start(), Controls::AsTokens);
        after
            .first()
            .copied()
            .filter(|&id| tokenizer.vocabulary.kind(id) == Kind::Control)
    }
}
