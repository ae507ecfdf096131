//! The grammar of a reply that must be JSON or call a tool, in the Lark dialect of llguidance.

use std::time::{Duration, Instant};

use serde_json::Value as Json;

use super::ChatTemplate;
use super::calls::{Syntax, Tool};
use super::schema_limits::{SchemaLimits, plain_size};
use super::thought::{self, MARKERS, Splitter};
use crate::common::text;
use crate::tokenizer::{Token, Tokenizer};

const MAX_BYTES: usize = 1 << 20;
/// Gemma 4's syntax unrolls a schema that refers to itself, which the limits on schemas do not foresee.
const MAX_TIME: Duration = Duration::from_secs(2);
/// Values that may be copied when each argument of a tool gets its own copy of the tool's definitions.
const MAX_COPIED: usize = 1 << 20;
const ANY_TEXT: &str = r"(.|\n)*";
/// Bounded, so that a model cannot lose itself in white space.
const LINE_ENDS: &str = r"/\n{1,2}/?";

/// What an answer may be.
pub(crate) struct Demand {
    pub schema: Option<Json>,
    pub calls: Option<Calls>,
}

pub(crate) struct Calls {
    pub syntax: Syntax,
    pub tools: Vec<Tool>,
    pub is_required: bool,
    pub may_be_several: bool,
}

/// The rules so far.
pub(super) struct Grammar {
    text: String,
    count: usize,
    /// An argument's schema is compiled apart from its tool's, so its references may lead elsewhere.
    limits: SchemaLimits,
    /// The first limit that a schema was over.
    problem: Option<String>,
    deadline: Instant,
}

pub(super) fn literal(text: &str) -> String {
    Json::from(text).to_string()
}

fn in_regex(text: &str) -> String {
    regex::escape(text).replace('/', r"\/").replace('\n', r"\n")
}

/// Refuses tools whose definitions would be copied too often, in a syntax that compiles each argument by itself.
fn check_copies(tools: &[Tool]) -> Result<(), String> {
    let mut copied = 0;
    for Tool { parameters, .. } in tools {
        let definitions = plain_size(&parameters["$defs"]) + plain_size(&parameters["definitions"]);
        for argument in parameters["properties"]
            .as_object()
            .into_iter()
            .flat_map(|all| all.values())
        {
            let pointer = argument["$ref"].as_str().and_then(|uri| uri.strip_prefix('#'));
            let argument = pointer
                .and_then(|pointer| parameters.pointer(pointer))
                .unwrap_or(argument);
            let options = ["anyOf", "oneOf", "type"].map(|keyword| argument[keyword].as_array().map_or(1, Vec::len));
            copied += definitions * options.into_iter().fold(1, usize::max);
        }
    }
    if copied > MAX_COPIED {
        return Err(format!(
            "its definitions, once for each argument, are over the limit of {MAX_COPIED} values"
        ));
    }
    Ok(())
}

impl Grammar {
    fn new() -> Self {
        Self {
            text: String::new(),
            count: 0,
            limits: SchemaLimits::default(),
            problem: None,
            deadline: Instant::now() + MAX_TIME,
        }
    }

    fn define(&mut self, attributes: &str, body: impl FnOnce(&str) -> String) -> String {
        self.count += 1;
        let name = format!("r{}", self.count);
        self.text += &format!("{name}{attributes}: {}\n", body(&name));
        name
    }

    /// Returns its name.
    pub fn rule(&mut self, body: &str) -> String {
        self.define("", |_| body.into())
    }

    /// `body` gets the rule's own name.
    pub fn recursive_rule(&mut self, body: impl FnOnce(&str) -> String) -> String {
        self.define("", body)
    }

    /// Any text, up to and with the first `end`.
    pub fn up_to(&mut self, end: &str) -> String {
        self.define("[lazy]", |_| format!("/{ANY_TEXT}{}/", in_regex(end)))
    }

    pub fn json(&mut self, schema: &Json) -> String {
        if self.is_too_large() {
            return String::new();
        }
        if let Err(problem) = self.limits.check(schema) {
            self.problem = Some(problem);
            return String::new();
        }
        let mut schema = Json::Object(schema.as_object().cloned().unwrap_or_default());
        // Room for indentation, but not for white space without end.
        schema["x-guidance"] = serde_json::json!({"whitespace_pattern": r" |\n[ \t]{0,20}"});
        self.rule(&format!("%json {schema}"))
    }

    pub fn is_too_large(&self) -> bool {
        self.problem.is_some() || self.text.len() > MAX_BYTES || Instant::now() > self.deadline
    }

    /// What may come before the answer. `prompt_end` says whether the template has opened a thought, or closed one.
    fn thought(&mut self, template: &ChatTemplate, prompt_end: &str) -> String {
        if let Some(markers) = Splitter::after_text(prompt_end).open_thought() {
            return format!("{} {LINE_ENDS}", self.up_to(markers.closing));
        }
        let known = MARKERS.iter().find(|markers| template.source.contains(markers.opening));
        let Some(markers) = known.filter(|markers| !prompt_end.ends_with(markers.closing)) else {
            return String::new();
        };
        let thought = format!(
            "{} {} {LINE_ENDS}",
            literal(markers.opening),
            self.up_to(markers.closing)
        );
        match markers.bare_answer {
            Some(marker) => format!("({thought} | {})", literal(marker)),
            None => format!("({thought})?"),
        }
    }

    /// `or_text` lets the model say what it likes in place of the calls, or before them.
    fn calls(&mut self, calls: &Calls, or_text: bool) -> String {
        let bodies = Vec::from_iter(calls.tools.iter().map(|tool| calls.syntax.body(self, tool)));
        let body = self.rule(&bodies.join(" | "));
        let Some([opening, closing]) = calls.syntax.markers() else {
            return match or_text {
                true => format!(r"{body} | /[^{{\s]{ANY_TEXT}/"),
                false => body,
            };
        };
        let rest = self.rule(&format!("{body} {}", literal(closing)));
        let more = match calls.may_be_several {
            true => format!("({LINE_ENDS} {} {rest})*", literal(opening)),
            false => String::new(),
        };
        match or_text {
            true => format!("{} {rest} {more} | /{ANY_TEXT}/", self.up_to(opening)),
            false => format!("{} {rest} {more}", literal(opening)),
        }
    }
}

impl Demand {
    pub fn schemas(&self) -> impl Iterator<Item = &Json> {
        let tools = self.calls.iter().flat_map(|calls| &calls.tools);
        self.schema.iter().chain(tools.map(|tool| &tool.parameters))
    }

    /// For the reply to `prompt`. Without a template, there is no thought.
    pub fn grammar(
        &self,
        tokenizer: &Tokenizer,
        template: Option<&ChatTemplate>,
        prompt: &[Token],
    ) -> Result<String, String> {
        let mut grammar = Grammar::new();
        let thought = template.map(|template| grammar.thought(template, &thought::end_of(tokenizer, prompt)));
        let must_call = self.calls.as_ref().is_some_and(|calls| calls.is_required);
        let mut answers = Vec::new();
        if let Some(schema) = self.schema.as_ref().filter(|_| !must_call) {
            answers.push(grammar.json(schema));
        }
        if let Some(calls) = &self.calls {
            if calls.syntax == Syntax::Tagged {
                check_copies(&calls.tools)?;
            }
            answers.push(grammar.calls(calls, !must_call && self.schema.is_none()));
        }
        if grammar.is_too_large() {
            let (size, seconds) = (text::size(MAX_BYTES as u64), MAX_TIME.as_secs());
            let too_large = format!("its grammar is over the limit of {size}, or of {seconds} s to write");
            return Err(grammar.problem.unwrap_or(too_large));
        }
        let thought = thought.unwrap_or_default();
        Ok(format!("start: {thought} ({})\n{}", answers.join(" | "), grammar.text))
    }
}
