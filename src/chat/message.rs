//! One turn of a conversation, as a template sees it.

use serde::Serialize;
use serde_json::{Map, Value as Json};

use super::thought::Splitter;
use crate::tokenizer::{Token, Tokenizer};

#[derive(Clone, Serialize)]
pub(crate) struct Message {
    pub role: &'static str,
    pub content: String,
    /// What the assistant thought before it answered. The template decides whether the model sees it again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
    /// Such as `tool_calls` and `tool_call_id`.
    #[serde(flatten)]
    pub more: Map<String, Json>,
}

impl Message {
    pub fn new(role: &'static str, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            reasoning_content: None,
            more: Map::new(),
        }
    }

    /// What the assistant wrote after `prompt`.
    pub fn reply(tokenizer: &Tokenizer, prompt: &[Token], text: &str) -> Self {
        let parts = Splitter::after(tokenizer, prompt).finish(text);
        let thought = parts.thought.trim_end_matches('\n');
        Self {
            reasoning_content: (!thought.is_empty()).then(|| thought.into()),
            ..Self::new("assistant", parts.answer)
        }
    }
}
