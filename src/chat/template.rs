//! A model's Jinja chat template, rendered as the transformers library renders it.

use std::path::Path;

use minijinja::value::Serde;
use serde_json::{Map, Value as Json, json};

use super::{Message, sandbox};
use crate::common::diagnostic::diagnostic;
use crate::common::error::{self, Error, InFile, Refusal};
use crate::common::setting::Setting;
use crate::common::text;
use crate::gguf::Metadata;
use crate::tokenizer::{Controls, Kind, Token, Tokenizer};

/// A `tokenizer_config.json` with tens of thousands of added tokens has about a third of this.
const MAX_FILE_BYTES: u64 = 32 << 20;

#[derive(Clone)]
pub(crate) struct ChatTemplate {
    pub source: String,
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

/// With every string in it kept from being read as control tokens.
fn shielded(tokenizer: &Tokenizer, value: Json) -> Json {
    let member = |(name, value): (String, Json)| (tokenizer.shield(&name), shielded(tokenizer, value));
    match value {
        Json::String(text) => tokenizer.shield(&text).into(),
        Json::Array(items) => items.into_iter().map(|item| shielded(tokenizer, item)).collect(),
        Json::Object(members) => members.into_iter().map(member).collect(),
        other => other,
    }
}

/// The JSON in `contents`, or `None` if they are Jinja. Any JSON is also a valid template, which would only print itself.
fn as_json(path: &Path, contents: &str) -> error::Result<Option<Json>> {
    let is_named_json = path
        .extension()
        .is_some_and(|ending| ending.eq_ignore_ascii_case("json"));
    let starts_as_object = contents
        .trim_start()
        .strip_prefix('{')
        .is_some_and(|rest| rest.trim_start().starts_with('"'));
    let is_meant_as_json = is_named_json || (starts_as_object && contents.contains("\"chat_template\""));
    match serde_json::from_str(contents) {
        Ok(json) => Ok(Some(json)),
        Err(_) if !is_meant_as_json => Ok(None),
        // This also takes Python's `Infinity` and `NaN`. A pipe cannot be read a second time.
        Err(_) if path.is_file() => text::read_json(path).map(Some),
        Err(error) => Err(Error::file(path, format!("invalid JSON: {error}"))),
    }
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
            .optional::<String>(&Self::key_for_tools())?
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

    /// The text of a template in a Jinja file, or in JSON such as `tokenizer_config.json`, whatever the file's name.
    pub fn read(path: &Path) -> error::Result<String> {
        if path.metadata().is_ok_and(|file| file.len() > MAX_FILE_BYTES) {
            let most = text::size(MAX_FILE_BYTES);
            return Err(Error::file(path, format!("larger than the limit of {most}")));
        }
        let mut source = text::read(path)?;
        if let Some(json) = as_json(path, &source)? {
            source = Self::among(&json).ok_or_else(|| Error::file(path, "it is JSON with no chat_template"))?;
        }
        if source.trim().is_empty() {
            let message = diagnostic![
                "it is empty; to have no template, give ",
                Setting::RemoveKey,
                format!(" {}", Self::KEY)
            ];
            return Err(Error::refused(Refusal::BreaksTokenizer, path, message));
        }
        Self::new(&source).in_file(path).map(|_| source)
    }

    /// `json` is a tokenizer's settings, or only their `chat_template`: a string, or a list of named templates.
    fn among(json: &Json) -> Option<String> {
        let templates = json.get("chat_template").unwrap_or(json);
        let source = match templates {
            Json::Array(named) => &named.iter().find(|entry| entry["name"] == "default")?["template"],
            Json::Object(named) => named.get("default")?,
            only => only,
        };
        source.as_str().map(String::from)
    }

    pub fn key_for_tools() -> String {
        format!("{}.tool_use", Self::KEY)
    }

    /// Makes `source` serve conversations with tools too.
    pub fn replace_all(metadata: &mut Metadata, source: String) {
        metadata.remove(&Self::key_for_tools());
        metadata.replace(Self::KEY, source);
    }

    pub fn new(source: &str) -> Result<Self, String> {
        // `generation` blocks only mark the assistant's words for training.
        let marker = regex::Regex::new(r"(\{%-?\s*)(end)?generation(\s*-?%\})").expect("the pattern is valid");
        // Jinja reads every kind of line end as a line feed.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        let template = Self {
            source: marker.replace_all(&source, "${1}${2}with${3}").into(),
            variables: Map::new(),
        };
        sandbox::run(&template.source, None).map(|_| template)
    }

    /// With `open_reply`, the text ends where the assistant is to speak.
    pub fn render(&self, tokenizer: &Tokenizer, messages: &[Message], open_reply: bool) -> Result<String, String> {
        self.run(self.context(tokenizer, messages, open_reply))
    }

    fn context(&self, tokenizer: &Tokenizer, messages: &[Message], open_reply: bool) -> Map<String, Json> {
        let vocabulary = &tokenizer.vocabulary;
        let mut context = Map::from_iter(["tools", "documents"].map(|name| (name.into(), Json::Null)));
        context.extend(["bos_token", "eos_token"].map(|name| (name.into(), json!(""))));
        for &(role, token) in &vocabulary.roles {
            context.insert(variable_for(role), json!(vocabulary.text(token)));
        }
        context.extend(self.variables.clone());
        context.insert("messages".into(), json!(messages));
        context.insert("add_generation_prompt".into(), json!(open_reply));
        context
    }

    fn run(&self, context: Map<String, Json>) -> Result<String, String> {
        sandbox::run(&self.source, Some(Serde(&context).into()))
    }

    /// A conversation up to where the assistant replies, in which only the template's own words can be control tokens.
    pub fn shielded_text(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<String, String> {
        let mut context = self.context(tokenizer, messages, true);
        for name in ["messages", "tools", "documents"] {
            context[name] = shielded(tokenizer, context[name].take());
        }
        self.run(context)
    }

    /// The tokens of [`Self::shielded_text`].
    pub fn prompt(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<Token>, String> {
        Ok(tokenizer.encode_from_start(&self.shielded_text(tokenizer, messages)?, Controls::AsTokens))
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
