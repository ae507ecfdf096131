//! The parser and the grammar for Qwen3.5's tool calls, which have an XML-like tag for each argument.
//!
//! The text between `<tool_call>` and `</tool_call>` looks like this:
//!
//! ```text
//! <function=get_weather>
//! <parameter=city>
//! Oslo
//! </parameter>
//! </function>
//! ```
//!
//! A string is written without quotes and any other value as JSON, so only the tool's schema distinguishes `7` from
//! `"7"`.

use serde_json::{Map, Value as Json};

use super::schema::{enum_values, properties};
use super::{Call, Tool};
use crate::chat::grammar::{GrammarBuilder, literal};
use crate::common::text;

/// The tag that ends an argument's value, with the newlines that the model writes around it.
const VALUE_END: &str = "\n</parameter>\n";

/// Parses the text between the delimiters of one call. Returns `None` if it is malformed.
pub(super) fn parse_call(text: &str, tools: &[Tool]) -> Option<Call> {
    let inside = text.trim().strip_prefix("<function=")?.strip_suffix("</function>")?;
    let (name, mut rest) = inside.split_once('>')?;
    let tool = tools.iter().find(|tool| tool.name == name);
    let mut arguments = Map::new();
    while !rest.trim().is_empty() {
        let (key, after_tag) = rest.trim_start().strip_prefix("<parameter=")?.split_once('>')?;
        let (value, after_value) = split_at_value_end(after_tag)?;
        rest = after_value;
        // One newline on each side belongs to the tags.
        let value = value.strip_prefix('\n').unwrap_or(value);
        let value = value.strip_suffix('\n').unwrap_or(value);
        let alternatives = match tool {
            Some(tool) => tool.alternatives(&tool.parameters["properties"][key]),
            None => Vec::new(),
        };
        arguments.insert(key.into(), parse_value(value, &alternatives));
    }
    let name = name.into();
    Some(Call { name, arguments })
}

/// Splits `text` into an argument's value and the text after its closing tag. That tag may also occur inside the value,
/// so the real one is the first that is followed by another argument or by nothing.
fn split_at_value_end(text: &str) -> Option<(&str, &str)> {
    for (start, tag) in text.match_indices(VALUE_END.trim()) {
        let rest = text[start + tag.len()..].trim_start();
        if rest.is_empty() || rest.starts_with("<parameter=") {
            return Some((&text[..start], rest));
        }
    }
    None
}

/// Whether `schema` describes a string, either by its type or by listing only strings.
fn is_string_schema(schema: &Json) -> bool {
    schema["type"] == "string" || enum_values(schema).is_some_and(|values| values.iter().all(Json::is_string))
}

/// Converts the text of an argument to a value. It is read as JSON where the `alternatives` of the parameter's schema
/// permit that, and is otherwise a string.
fn parse_value(text: &str, alternatives: &[Json]) -> Json {
    // The chat template writes these constants as Python does, so the model may too.
    let json_text = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let Ok(value) = serde_json::from_str::<Json>(json_text) else {
        return text.into();
    };
    if !alternatives.iter().any(is_string_schema) {
        return value;
    }
    // The parameter may be a string, so the text is JSON only if the schema also allows the type that it parsed as.
    let allows = |type_name: &str| alternatives.iter().any(|schema| schema["type"] == type_name);
    let is_allowed = match &value {
        Json::Null => allows("null"),
        Json::Bool(_) => allows("boolean"),
        Json::Number(_) => allows("number") || allows("integer"),
        Json::Array(_) => allows("array"),
        Json::Object(_) => allows("object"),
        Json::String(_) => false,
    };
    if is_allowed { value } else { text.into() }
}

/// Returns a Lark expression for the text between the delimiters of a call of `tool`. The arguments must come in the
/// order of the tool's schema.
pub(super) fn call_expression(grammar: &mut GrammarBuilder, tool: &Tool) -> String {
    let mut parts = vec![literal(&format!("\n<function={}>\n", tool.name))];
    for parameter in properties(&tool.parameters) {
        let opening_tag = literal(&format!("<parameter={}>\n", parameter.name));
        let value = value_expression(grammar, tool, parameter.schema);
        let quantifier = if parameter.is_required { "" } else { "?" };
        parts.push(format!("({opening_tag} {value}){quantifier}"));
    }
    parts.push(literal("</function>\n"));
    parts.join(" ")
}

/// Returns a Lark expression for a value that fits a parameter's `schema`, followed by its closing tag.
fn value_expression(grammar: &mut GrammarBuilder, tool: &Tool, schema: &Json) -> String {
    let alternatives = tool.alternatives(schema);
    let allows_any_string = alternatives
        .iter()
        .any(|alternative| is_string_schema(alternative) && enum_values(alternative).is_none());
    if allows_any_string {
        return grammar.text_until(VALUE_END);
    }
    let mut choices = Vec::new();
    for alternative in &alternatives {
        match enum_values(alternative) {
            Some(values) => choices.extend(values.iter().map(|value| literal(&text::unquoted(value)))),
            None => choices.push(grammar.json(&tool.with_definitions(alternative))),
        }
    }
    format!("({}) {}", choices.join(" | "), literal(VALUE_END))
}
