//! Tool calls: which syntax a template teaches, and finding the calls in an answer as it arrives.

mod gemma;
mod tagged;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde_json::{Map, Value as Json};

use super::ChatTemplate;
use super::grammar::{Grammar, literal};
use super::markers::{CALL, GEMMA_CALL};
use crate::common::text;

#[derive(Clone)]
pub(crate) struct Tool {
    pub name: String,
    /// A JSON schema of an object.
    pub parameters: Json,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Call {
    pub name: String,
    pub arguments: Map<String, Json>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Syntax {
    /// `<tool_call>{"name": "f", "arguments": {"n": 2}}</tool_call>`, as in Qwen up to 3, Granite and SmolLM3.
    Json,
    /// `<tool_call><function=f><parameter=n>2</parameter></function></tool_call>`, as in Qwen3.5.
    Tagged,
    /// `{"name": "f", "parameters": {"n": 2}}`, as the whole answer.
    Llama3,
    /// `<|tool_call>call:f{n:2}<tool_call|>`
    Gemma4,
}

impl Tool {
    /// Each argument's name and schema, and whether it is required.
    fn arguments(&self) -> Vec<(&str, &Json, bool)> {
        members(&self.parameters)
    }

    /// `schema`, with the definitions that it may refer to.
    fn standalone(&self, schema: &Json) -> Json {
        let mut schema = Json::Object(schema.as_object().cloned().unwrap_or_default());
        for key in ["$defs", "definitions"] {
            if let Some(definitions) = self.parameters.get(key) {
                schema[key] = definitions.clone();
            }
        }
        schema
    }

    /// `schema`, or the definition that it only refers to.
    fn resolved<'a>(&'a self, schema: &'a Json) -> &'a Json {
        let pointer = schema["$ref"].as_str().and_then(|name| name.strip_prefix('#'));
        pointer
            .and_then(|pointer| self.parameters.pointer(pointer))
            .unwrap_or(schema)
    }

    /// The schemas of which a value of `schema` fits one, each of a single type.
    fn variants(&self, schema: &Json) -> Vec<Json> {
        let schema = self.resolved(schema);
        let of_type = |name: &Json| {
            let mut variant = schema.clone();
            variant["type"] = name.clone();
            variant
        };
        let options = schema["anyOf"].as_array().or(schema["oneOf"].as_array());
        match (options, schema["type"].as_array()) {
            (Some(options), _) => options.iter().map(|option| self.resolved(option).clone()).collect(),
            (_, Some(types)) => types.iter().map(of_type).collect(),
            _ => vec![schema.clone()],
        }
    }
}

fn members(schema: &Json) -> Vec<(&str, &Json, bool)> {
    let required = schema["required"].as_array().map_or(&[][..], Vec::as_slice);
    let properties = schema["properties"].as_object().into_iter().flatten();
    properties
        .map(|(name, schema)| (name.as_str(), schema, required.iter().any(|listed| listed == name)))
        .collect()
}

/// The only values that `schema` allows, if it lists them.
fn listed_values(schema: &Json) -> Option<&[Json]> {
    let only = schema.get("const").map(std::slice::from_ref);
    only.or(schema["enum"].as_array().map(Vec::as_slice))
}

impl Call {
    fn from_json(text: &str) -> Option<Self> {
        let mut call: Map<String, Json> = serde_json::from_str(text).ok()?;
        let arguments = match call.remove("arguments").or(call.remove("parameters")) {
            Some(Json::Object(arguments)) => arguments,
            Some(Json::String(encoded)) => serde_json::from_str(&encoded).ok()?,
            None | Some(Json::Null) => Map::new(),
            Some(_) => return None,
        };
        let name = call.get("name")?.as_str()?.into();
        Some(Self { name, arguments })
    }
}

impl Syntax {
    pub fn of(template: &ChatTemplate) -> Option<Self> {
        let signs = [
            (GEMMA_CALL[0], Self::Gemma4),
            ("<function=", Self::Tagged),
            (CALL[0], Self::Json),
            ("ipython", Self::Llama3),
        ];
        let found = signs.into_iter().find(|(sign, _)| template.source.contains(sign));
        found.map(|(_, syntax)| syntax)
    }

    /// What opens and what closes a call.
    pub(super) fn markers(self) -> Option<[&'static str; 2]> {
        match self {
            Self::Json | Self::Tagged => Some(CALL),
            Self::Gemma4 => Some(GEMMA_CALL),
            Self::Llama3 => None,
        }
    }

    /// From the text between the markers.
    fn parse(self, text: &str, tools: &[Tool]) -> Option<Call> {
        match self {
            Self::Json => Call::from_json(text),
            Self::Tagged => tagged::parse(text, tools),
            Self::Gemma4 => gemma::parse(text),
            // With no markers, only the name tells a call from an answer in JSON.
            Self::Llama3 => Call::from_json(text).filter(|call| tools.iter().any(|tool| tool.name == call.name)),
        }
    }

    /// An expression for the text between the markers of a call of `tool`.
    pub(super) fn body(self, grammar: &mut Grammar, tool: &Tool) -> String {
        let mut in_json = |before: &str, key: &str, after: &str| {
            let head = format!("{before}{{\"name\": {}, \"{key}\": ", literal(&tool.name));
            format!(
                "{} {} {}",
                literal(&head),
                grammar.json(&tool.parameters),
                literal(after)
            )
        };
        match self {
            Self::Json => in_json("\n", "arguments", "}\n"),
            Self::Llama3 => in_json("", "parameters", "}"),
            Self::Tagged => tagged::body(grammar, tool),
            Self::Gemma4 => gemma::body(grammar, tool),
        }
    }
}

/// Takes the calls out of an answer. What only looks like a call stays text.
#[derive(Clone)]
pub(crate) struct CallParser {
    syntax: Syntax,
    tools: Arc<[Tool]>,
    /// A call that is not whole yet, what may be the start of one, or white space that would belong to one.
    held: String,
    /// Up to here, no closing marker in `held` ends a call.
    searched: usize,
    has_told_text: bool,
    is_after_call: bool,
}

impl CallParser {
    pub fn new(syntax: Syntax, tools: Arc<[Tool]>) -> Self {
        Self {
            syntax,
            tools,
            held: String::new(),
            searched: 0,
            has_told_text: false,
            is_after_call: false,
        }
    }

    /// The text that has become certain, and the calls that have become whole.
    pub fn push(&mut self, piece: &str, is_last: bool) -> (String, Vec<Call>) {
        self.held.push_str(piece);
        let Some([opening, closing]) = self.syntax.markers() else {
            return self.take_unmarked(is_last);
        };
        let mut text = String::new();
        let mut calls = Vec::new();
        self.take_marked([opening, closing], &mut text, &mut calls);
        if is_last {
            // Only now is it certain that a call is broken. It must not take later ones with it.
            for part in std::mem::take(&mut self.held).split_inclusive(closing) {
                (self.held, self.searched) = (part.into(), 0);
                self.take_marked([opening, closing], &mut text, &mut calls);
                text += &self.release(self.held.len());
            }
        }
        (text, calls)
    }

    fn take_marked(&mut self, [opening, closing]: [&str; 2], text: &mut String, calls: &mut Vec<Call>) {
        loop {
            let start = self.held.find(opening);
            let before = start.unwrap_or_else(|| text::possible_start(&self.held, opening));
            *text += &self.release(self.held[..before].trim_end().len());
            match start.and_then(|_| self.take_call(opening, closing)) {
                Some(call) => calls.push(call),
                None => break,
            }
        }
    }

    /// A closing marker may also stand inside an argument, so each is tried.
    fn take_call(&mut self, opening: &str, closing: &str) -> Option<Call> {
        let body = self.held.find(opening)? + opening.len();
        loop {
            let from = self.searched.max(body);
            let end = from + self.held[from..].find(closing)?;
            self.searched = end + closing.len();
            if let Some(call) = self.syntax.parse(&self.held[body..end], &self.tools) {
                self.held.drain(..std::mem::take(&mut self.searched));
                self.is_after_call = true;
                return Some(call);
            }
        }
    }

    fn take_unmarked(&mut self, is_last: bool) -> (String, Vec<Call>) {
        let may_be_call = !self.has_told_text && self.held.trim_start().chars().next().is_none_or(|first| first == '{');
        if may_be_call && !is_last {
            return Default::default();
        }
        match self.syntax.parse(&self.held, &self.tools).filter(|_| may_be_call) {
            Some(call) => (String::new(), vec![call]),
            None => (self.release(self.held.len()), Vec::new()),
        }
    }

    fn release(&mut self, len: usize) -> String {
        let released = text::take_start(&mut self.held, len);
        if released.trim().is_empty() && self.is_after_call {
            return String::new();
        }
        self.has_told_text |= !released.is_empty();
        self.is_after_call = false;
        released
    }
}
