//! A model's Jinja chat template, rendered as the transformers library renders it.

use minijinja::value::Serde;
use serde::Serialize;
use serde_json::{Map, Value as Json, json};

use super::{sandbox, thought};
use crate::gguf::Metadata;
use crate::tokenizer::{Controls, Kind, Token, Tokenizer};

#[derive(Clone, Serialize)]
pub(crate) struct Message {
    pub role: &'static str,
    pub content: String,
    /// What the assistant thought before it answered. The template decides whether the model sees it again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
}

impl Message {
    pub fn new(role: &'static str, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            reasoning_content: None,
        }
    }

    /// What the assistant wrote after `prompt`.
    pub fn reply(tokenizer: &Tokenizer, prompt: &[Token], text: &str) -> Self {
        /// Enough for a marker that is spelt out byte by byte.
        const LAST_TOKENS: usize = 32;
        let last = prompt[prompt.len().saturating_sub(LAST_TOKENS)..]
            .iter()
            .flat_map(|&token| tokenizer.piece(token));
        let (thought, answer) = thought::split(&String::from_utf8_lossy(&Vec::from_iter(last)), text);
        Self {
            reasoning_content: thought.map(String::from),
            ..Self::new("assistant", answer)
        }
    }
}

pub(crate) struct ChatTemplate {
    source: String,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Json>,
}

/// From a role's name in GGUF's keys to its name in transformers.
fn variable_for(role: &str) -> String {
    let name = match role {
        "padding" => "pad",
        "unknown" => "unk",
        "seperator" => "sep",
        same => same,
    };
    format!("{name}_token")
}

impl ChatTemplate {
    pub const KEY: &str = "tokenizer.chat_template";

    /// `None` if the model has no template.
    pub fn of(metadata: &Metadata) -> Result<Option<Self>, String> {
        Self::for_variables(metadata, Map::new())
    }

    /// A model may have another template for when `variables` has tools.
    pub fn for_variables(metadata: &Metadata, variables: Map<String, Json>) -> Result<Option<Self>, String> {
        let has_tools = variables.get("tools").is_some_and(|tools| !tools.is_null());
        let for_tools = metadata
            .optional::<String>(&format!("{}.tool_use", Self::KEY))?
            .filter(|_| has_tools);
        let source = for_tools.or(metadata.optional(Self::KEY)?);
        source
            .map(|source| {
                Ok(Self {
                    variables,
                    ..Self::new(&source)?
                })
            })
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
        let mut context = Map::from_iter(["tools", "documents"].map(|name| (name.into(), Json::Null)));
        context.extend(["bos_token", "eos_token"].map(|name| (name.into(), json!(""))));
        for &(role, token) in &vocabulary.roles {
            context.insert(variable_for(role), json!(vocabulary.text(token)));
        }
        context.extend(self.variables.clone());
        context.insert("messages".into(), json!(messages));
        context.insert("add_generation_prompt".into(), json!(open_reply));

        sandbox::run(&self.source, Some(Serde(&context).into()))
    }

    /// The tokens of a conversation, up to where the assistant replies. What the messages say is never a control token.
    pub fn prompt(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<Token>, String> {
        let shielded: Vec<_> = messages
            .iter()
            .map(|message| Message {
                reasoning_content: message
                    .reasoning_content
                    .as_ref()
                    .map(|thought| tokenizer.shield(thought)),
                ..Message::new(message.role, tokenizer.shield(&message.content))
            })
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
