//! Tool calls (function calling), in the syntaxes that different model families write them in.
//!
//! The server detects a model's [`Syntax`] from its chat template. For each syntax, this module can parse the text of
//! one call, and can write the grammar that constrains decoding to a valid call. [`CallParser`] finds the calls in an
//! answer while it is streamed.

mod gemma;
mod parser;
mod schema;
mod tagged;
#[cfg(test)]
mod tests;

use serde_json::{Map, Value as Json};

use super::ChatTemplate;
use super::grammar::{GrammarBuilder, literal};
use super::markers::{Delimiters, GEMMA_TOOL_CALL, TOOL_CALL};
pub(crate) use parser::CallParser;

/// A function that a request offers to the model.
#[derive(Clone)]
pub(crate) struct Tool {
    pub name: String,
    /// The JSON schema of the arguments. It describes an object with one property for each parameter.
    pub parameters: Json,
}

/// A tool call that was parsed from the model's output.
#[derive(Debug, PartialEq)]
pub(crate) struct Call {
    /// The name of the tool, as the model wrote it.
    pub name: String,
    pub arguments: Map<String, Json>,
}

/// The way in which a model was trained to write a tool call. Each example below is the call `f(n=2)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Syntax {
    /// Qwen up to version 3, Granite and SmolLM3 write `<tool_call>{"name": "f", "arguments": {"n": 2}}</tool_call>`.
    Json,
    /// Qwen3.5 writes `<tool_call><function=f><parameter=n>2</parameter></function></tool_call>`.
    Tagged,
    /// Llama 3 writes `{"name": "f", "parameters": {"n": 2}}` as its whole answer, with no delimiters.
    Llama3,
    /// Gemma 4 writes `<|tool_call>call:f{n:2}<tool_call|>`.
    Gemma4,
}

impl Syntax {
    /// Detects the syntax from characteristic strings in a chat template. Returns `None` if the template has none.
    pub fn of(template: &ChatTemplate) -> Option<Self> {
        let source = &template.source;
        // The order matters, because a template with `<function=` also contains `<tool_call>`.
        if source.contains(GEMMA_TOOL_CALL.opening) {
            Some(Self::Gemma4)
        } else if source.contains("<function=") {
            Some(Self::Tagged)
        } else if source.contains(TOOL_CALL.opening) {
            Some(Self::Json)
        } else if source.contains("ipython") {
            // Llama 3 gives this role to the results of tools.
            Some(Self::Llama3)
        } else {
            None
        }
    }

    /// Returns the markers that enclose a call, if the syntax has any.
    pub(super) fn delimiters(self) -> Option<Delimiters> {
        match self {
            Self::Json | Self::Tagged => Some(TOOL_CALL),
            Self::Gemma4 => Some(GEMMA_TOOL_CALL),
            Self::Llama3 => None,
        }
    }

    /// Parses the text between the delimiters of one call. Returns `None` if it is not a well-formed call.
    fn parse_call(self, text: &str, tools: &[Tool]) -> Option<Call> {
        match self {
            Self::Json => parse_json_call(text),
            Self::Tagged => tagged::parse_call(text, tools),
            Self::Gemma4 => gemma::parse_call(text),
            // With no delimiters, only the name of a known tool distinguishes a call from an ordinary answer in JSON.
            Self::Llama3 => parse_json_call(text).filter(|call| tools.iter().any(|tool| tool.name == call.name)),
        }
    }

    /// Returns a Lark expression for the text between the delimiters of a call of `tool`, and adds the rules that it
    /// needs to `grammar`.
    pub(super) fn call_expression(self, grammar: &mut GrammarBuilder, tool: &Tool) -> String {
        match self {
            Self::Json => json_call_expression(grammar, tool, "arguments", "\n"),
            Self::Llama3 => json_call_expression(grammar, tool, "parameters", ""),
            Self::Tagged => tagged::call_expression(grammar, tool),
            Self::Gemma4 => gemma::call_expression(grammar, tool),
        }
    }
}

/// Parses a call that is a JSON object with a `name`, and with either `arguments` or `parameters`. The arguments may be
/// an object, a string that encodes an object, or absent.
fn parse_json_call(text: &str) -> Option<Call> {
    let mut call: Map<String, Json> = serde_json::from_str(text).ok()?;
    let arguments = match call.remove("arguments").or(call.remove("parameters")) {
        Some(Json::Object(arguments)) => arguments,
        Some(Json::String(encoded)) => serde_json::from_str(&encoded).ok()?,
        None | Some(Json::Null) => Map::new(),
        Some(_) => return None,
    };
    let name = call.get("name")?.as_str()?.into();
    Some(Call { name, arguments })
}

/// Returns a Lark expression for `{"name": NAME, "<arguments_key>": ARGUMENTS}`, with `padding` on both sides.
fn json_call_expression(grammar: &mut GrammarBuilder, tool: &Tool, arguments_key: &str, padding: &str) -> String {
    let quoted_name = literal(&tool.name);
    let prefix = literal(&format!("{padding}{{\"name\": {quoted_name}, \"{arguments_key}\": "));
    let arguments = grammar.json(&tool.parameters);
    let suffix = literal(&format!("}}{padding}"));
    format!("{prefix} {arguments} {suffix}")
}
