//! A model's Jinja chat template, rendered as the transformers library renders it.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, ErrorKind, Template, Value};
use serde::Serialize;
use serde_json::{Map, Value as Json, json};

use super::{Controls, Kind, Token, Tokenizer};
use crate::gguf::Metadata;
use crate::isolate::{self, Limits};
use crate::text;

/// Steps that one rendering may take; making 64 bytes is a step too. Real templates need a few hundred for each message.
const FUEL: u64 = 2_000_000;
/// For what the engine does not count, such as printing a list that holds itself.
const LIMITS: Limits = Limits { cpu_seconds: 3, bytes: 512 << 20 };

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
    source: String,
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
        // `generation` blocks only mark the assistant's words for training.
        let marker = regex::Regex::new(r"(\{%-?\s*)(end)?generation(\s*-?%\})").expect("the pattern is valid");
        let template = Self { source: marker.replace_all(source, "${1}${2}with${3}").into(), variables: Map::new() };
        template.compile_and(|_| Ok(String::new())).map(|_| template)
    }

    /// A template is a program from an untrusted file, so it is compiled and run in a process of its own.
    fn compile_and(&self, job: impl FnOnce(Template) -> Result<String, minijinja::Error>) -> Result<String, String> {
        let now = jiff::ZonedDateTime::now();
        let work = || environment(now).and_then(|engine| job(engine.template_from_named_str("chat", &self.source)?));
        let answer = isolate::run(LIMITS, || work().map_err(describe));
        answer.map_err(|error| format!("cannot start a process for the chat template: {error}"))?.unwrap_or_else(|| {
            let (seconds, memory) = (LIMITS.cpu_seconds, text::size(LIMITS.bytes));
            Err(format!("the chat template nests without end, or needs more than {seconds} seconds or {memory}"))
        })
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
        self.compile_and(|template| template.render(Serde(&context)))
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

/// The engine, with what transformers adds to Jinja.
fn environment<'source>(now: jiff::ZonedDateTime) -> Result<Environment<'source>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(failure(message)));
    environment
        .add_function("strftime_now", move |format: String| jiff::fmt::strtime::format(format, &now).map_err(failure));
    environment.add_filter("tojson", to_json);
    Ok(environment)
}

fn failure(reason: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

fn describe(error: minijinja::Error) -> String {
    match error.kind() {
        ErrorKind::OutOfFuel => format!("the chat template does not finish within {FUEL} steps"),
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
