//! A model's Jinja chat template, rendered as the transformers library renders it.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, ErrorKind, Value};
use serde::Serialize;
use serde_json::{Map, Value as Json, json};

use super::{Controls, Kind, Token, Tokenizer};
use crate::gguf::Metadata;

/// Instructions that one rendering may run. Real templates need a few hundred for each message.
const FUEL: u64 = 2_000_000;
/// Bytes that one rendering may write.
const MAX_OUTPUT: usize = 64 << 20;

#[derive(Clone, Serialize)]
pub(crate) struct Message {
    pub role: &'static str,
    pub content: String,
}

impl Message {
    pub fn new(role: &'static str, content: impl Into<String>) -> Self {
        Self { role, content: content.into() }
    }
}

pub(crate) struct ChatTemplate {
    environment: Environment<'static>,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Json>,
}

impl ChatTemplate {
    pub const KEY: &str = "tokenizer.chat_template";

    /// `None` if the model has no template.
    pub fn of(metadata: &Metadata) -> Result<Option<Self>, String> {
        metadata.optional::<String>(Self::KEY)?.map(|source| Self::new(&source)).transpose()
    }

    pub fn new(source: &str) -> Result<Self, String> {
        let mut environment = Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(describe)?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| Err::<Value, _>(failure(message)));
        environment.add_function("strftime_now", |format: String| {
            jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
        });
        environment.add_filter("tojson", to_json);
        // `generation` blocks only mark the assistant's words for training.
        let marker = regex::Regex::new(r"(\{%-?\s*)(end)?generation(\s*-?%\})").expect("the pattern is valid");
        let source = marker.replace_all(source, "${1}${2}with${3}").into_owned();
        environment.add_template_owned("chat", source).map_err(describe)?;
        Ok(Self { environment, variables: Map::new() })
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
        let template = self.environment.get_template("chat").map_err(describe)?;
        let mut output = Limited(Vec::new());
        template.render_captured_to(Serde(&context), &mut output).map_err(describe)?;
        Ok(String::from_utf8_lossy(&output.0).into_owned())
    }

    /// The tokens of a conversation, up to where the assistant replies. What the messages say is never a control token.
    pub fn prompt(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<Token>, String> {
        let shielded: Vec<_> =
            messages.iter().map(|message| Message::new(message.role, tokenizer.shield(&message.content))).collect();
        Ok(tokenizer.encode_from_start(&self.render(tokenizer, &shielded, true)?, Controls::AsTokens))
    }

    /// The control token that the template puts right after the assistant's words.
    pub fn end_of_turn(&self, tokenizer: &Tokenizer) -> Option<Token> {
        const REPLY: &str = "Zebra";
        let text =
            self.render(tokenizer, &[Message::new("user", "Hello"), Message::new("assistant", REPLY)], false).ok()?;
        let after = tokenizer.encode(text.rsplit_once(REPLY)?.1.trim_start(), Controls::AsTokens);
        after.first().copied().filter(|&id| tokenizer.vocabulary.kind(id) == Kind::Control)
    }
}

struct Limited(Vec<u8>);

impl std::io::Write for Limited {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_OUTPUT {
            return Err(std::io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn failure(reason: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

fn describe(error: minijinja::Error) -> String {
    match error.kind() {
        ErrorKind::OutOfFuel => format!("the chat template does not finish within {FUEL} steps"),
        ErrorKind::WriteFailure => format!("the chat template writes more than {MAX_OUTPUT} bytes"),
        _ => format!("the chat template fails: {error}"),
    }
}

/// Python's `json.dumps`: a space after each separator, and HTML left alone.
fn to_json(value: Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let indent = options.get::<Option<usize>>("indent")?;
    let unit = " ".repeat(indent.unwrap_or(0).min(16));
    let mut text = Vec::new();
    let formatter = serde_json::ser::PrettyFormatter::with_indent(unit.as_bytes());
    value.serialize(&mut serde_json::Serializer::with_formatter(&mut text, formatter)).map_err(failure)?;
    let text = String::from_utf8_lossy(&text);
    // A line end inside a JSON string is escaped, so each one here is the formatter's.
    Ok(if indent.is_some() { text.into_owned() } else { text.replace(",\n", ", ").replace('\n', "") })
}
