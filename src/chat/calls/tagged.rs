//! Qwen3.5's tool calls, with a tag for each argument. A string is bare and any other value is JSON, so only the tool's
//! schema tells `7` from `"7"`.

use serde_json::{Map, Value as Json};

use super::{Call, Tool, listed_values};
use crate::chat::grammar::{Grammar, literal};
use crate::common::text;

const VALUE_END: &str = "\n</parameter>\n";

pub(super) fn parse(text: &str, tools: &[Tool]) -> Option<Call> {
    let inside = text.trim().strip_prefix("<function=")?.strip_suffix("</function>")?;
    let (name, mut rest) = inside.split_once('>')?;
    let tool = tools.iter().find(|tool| tool.name == name);
    let mut arguments = Map::new();
    while !rest.trim().is_empty() {
        let (key, after) = rest.trim_start().strip_prefix("<parameter=")?.split_once('>')?;
        let value;
        (value, rest) = split_value(after)?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        let value = value.strip_suffix('\n').unwrap_or(value);
        let variants = tool.map(|tool| tool.variants(&tool.parameters["properties"][key]));
        arguments.insert(key.into(), typed(value, &variants.unwrap_or_default()));
    }
    let name = name.into();
    Some(Call { name, arguments })
}

/// The closing tag may also stand inside a value. The true one has only more arguments after it.
fn split_value(text: &str) -> Option<(&str, &str)> {
    let closings = text.match_indices(VALUE_END.trim());
    let mut splits = closings.map(|(at, tag)| (&text[..at], text[at + tag.len()..].trim_start()));
    splits.find(|(_, rest)| rest.is_empty() || rest.starts_with("<parameter="))
}

fn is_text(schema: &Json) -> bool {
    schema["type"] == "string" || listed_values(schema).is_some_and(|values| values.iter().all(Json::is_string))
}

fn typed(text: &str, variants: &[Json]) -> Json {
    // The template writes these as Python does.
    let as_json = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let allows = |name: &str| variants.iter().any(|variant| variant["type"] == name);
    let fits = |value: &Json| match value {
        _ if !variants.iter().any(is_text) => true,
        Json::Null => allows("null"),
        Json::Bool(_) => allows("boolean"),
        Json::Number(_) => allows("number") || allows("integer"),
        Json::Array(_) => allows("array"),
        Json::Object(_) => allows("object"),
        Json::String(_) => false,
    };
    let parsed = serde_json::from_str(as_json).ok().filter(fits);
    parsed.unwrap_or_else(|| text.into())
}

pub(super) fn body(grammar: &mut Grammar, tool: &Tool) -> String {
    let mut parts = vec![literal(&format!("\n<function={}>\n", tool.name))];
    for (name, schema, is_required) in tool.arguments() {
        let variants = tool.variants(schema);
        let is_free_text = |variant: &Json| is_text(variant) && listed_values(variant).is_none();
        let value = if variants.iter().any(is_free_text) {
            grammar.up_to(VALUE_END)
        } else {
            let values = variants.iter().flat_map(|variant| match listed_values(variant) {
                Some(values) => values.iter().map(|value| literal(&text::unquoted(value))).collect(),
                None => vec![grammar.json(&tool.standalone(variant))],
            });
            format!("({}) {}", Vec::from_iter(values).join(" | "), literal(VALUE_END))
        };
        let opening = literal(&format!("<parameter={name}>\n"));
        parts.push(format!("({opening} {value}){}", if is_required { "" } else { "?" }));
    }
    parts.push(literal("</function>\n"));
    parts.join(" ")
}
