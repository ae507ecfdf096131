//! The parser and the grammar for Gemma 4's tool calls.
//!
//! The text between the delimiters looks like `call:get_weather{city:<|"|>Oslo<|"|>,days:2}`. The arguments resemble
//! JSON, but keys have no quotes, and a string stands unescaped between two `<|"|>` tokens. Neither a JSON parser nor
//! llguidance's schema compiler handles that, so this file has a small version of each.

use serde_json::{Map, Value as Json};

use super::schema::{enum_values, properties};
use super::{Call, Tool};
use crate::chat::grammar::{GrammarBuilder, literal};
use crate::chat::markers::GEMMA_QUOTE as QUOTE;

/// The parser's limit on the nesting of arrays and objects in a call, which bounds its recursion.
const MAX_VALUE_DEPTH: usize = 64;
/// The grammar follows a schema only to this depth and accepts any value below it, since a schema may be recursive.
const MAX_SCHEMA_DEPTH: usize = 6;
/// This Lark expression matches any unquoted key, and the colon after it.
const ANY_KEY: &str = r#"/[^:,{}<\s]+/ ":""#;

/// Parses the text between the delimiters of one call. Returns `None` if it is malformed.
pub(super) fn parse_call(text: &str) -> Option<Call> {
    let call = text.trim().strip_prefix("call:")?;
    let (name, arguments) = call.split_at(call.find('{')?);
    let mut parser = ValueParser { rest: arguments };
    let Json::Object(arguments) = parser.parse_value(0)? else {
        return None;
    };
    if !parser.rest.is_empty() {
        return None;
    }
    let name = name.trim().into();
    Some(Call { name, arguments })
}

/// A recursive-descent parser for Gemma 4's notation of values. Its methods return `None` on a syntax error.
struct ValueParser<'a> {
    /// The text that has not been parsed yet.
    rest: &'a str,
}

impl<'a> ValueParser<'a> {
    /// Consumes `expected` and any white space before it, if it comes next. Returns whether it did.
    fn consume(&mut self, expected: &str) -> bool {
        let Some(rest) = self.rest.trim_start().strip_prefix(expected) else {
            return false;
        };
        self.rest = rest;
        true
    }

    /// Consumes everything up to and including the first `end`, and returns the text before it.
    fn take_until(&mut self, end: &str) -> Option<&'a str> {
        let (before, rest) = self.rest.split_once(end)?;
        self.rest = rest;
        Some(before)
    }

    /// Parses comma-separated items up to and including the `closing` bracket.
    fn parse_list<T>(&mut self, closing: &str, parse_item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.consume(closing) {
            if !items.is_empty() && !self.consume(",") {
                return None;
            }
            items.push(parse_item(self)?);
        }
        Some(items)
    }

    /// Parses one `key:value` member of an object. The key may be quoted.
    fn parse_member(&mut self, depth: usize) -> Option<(String, Json)> {
        let key = if self.consume(QUOTE) {
            let key = self.take_until(QUOTE)?;
            if !self.consume(":") {
                return None;
            }
            key
        } else {
            self.take_until(":")?.trim()
        };
        Some((key.into(), self.parse_value(depth)?))
    }

    /// Parses one value that is nested in `depth` arrays and objects.
    fn parse_value(&mut self, depth: usize) -> Option<Json> {
        if depth > MAX_VALUE_DEPTH {
            return None;
        }
        if self.consume(QUOTE) {
            self.take_until(QUOTE).map(Json::from)
        } else if self.consume("[") {
            let items = self.parse_list("]", |parser| parser.parse_value(depth + 1))?;
            Some(Json::Array(items))
        } else if self.consume("{") {
            let members = self.parse_list("}", |parser| parser.parse_member(depth + 1))?;
            Some(Json::Object(members.into_iter().collect::<Map<_, _>>()))
        } else {
            // Numbers, booleans and null are written as in JSON.
            let (scalar, rest) = self.rest.split_at(self.rest.find([',', ']', '}'])?);
            self.rest = rest;
            serde_json::from_str(scalar).ok()
        }
    }
}

/// Returns a Lark expression for the text between the delimiters of a call of `tool`.
pub(super) fn call_expression(grammar: &mut GrammarBuilder, tool: &Tool) -> String {
    let arguments = SchemaCompiler::new(grammar, tool).object_expression(&tool.parameters, 0);
    format!("{} {arguments}", literal(&format!("call:{}", tool.name)))
}

/// Returns a Lark expression for any number of comma-separated `item`s between two brackets.
fn list_expression(opening: &str, item: &str, closing: &str) -> String {
    format!(r#""{opening}" ({item} ("," {item})*)? "{closing}""#)
}

/// Returns a Lark expression for an object with any keys, whose values match the expression `value`.
fn any_object_expression(value: &str) -> String {
    list_expression("{", &format!("{ANY_KEY} {value}"), "}")
}

/// Translates the JSON schemas of one tool into Lark rules for Gemma 4's notation.
struct SchemaCompiler<'a> {
    grammar: &'a mut GrammarBuilder,
    tool: &'a Tool,
    /// The expression that matches any quoted string.
    any_string: String,
    /// The name of the rule that matches any value.
    any_value: String,
}

impl<'a> SchemaCompiler<'a> {
    /// Adds the rules for unconstrained strings and values to `grammar`.
    fn new(grammar: &'a mut GrammarBuilder, tool: &'a Tool) -> Self {
        let any_string = format!("{} {}", literal(QUOTE), grammar.text_until(QUOTE));
        let any_scalar = grammar.json(&serde_json::json!({"type": ["number", "boolean", "null"]}));
        let any_value = grammar.new_rule_name();
        let any_array = list_expression("[", &any_value, "]");
        let any_object = any_object_expression(&any_value);
        grammar.define(
            &any_value,
            &format!("{any_string} | {any_scalar} | {any_array} | {any_object}"),
        );
        Self {
            grammar,
            tool,
            any_string,
            any_value,
        }
    }

    /// Returns the name of a rule for the values that fit `schema`, which is nested `depth` levels deep.
    fn value_rule(&mut self, schema: &Json, depth: usize) -> String {
        if depth > MAX_SCHEMA_DEPTH || self.grammar.is_over_limit() {
            return self.any_value.clone();
        }
        let mut choices = Vec::new();
        for alternative in self.tool.alternatives(schema) {
            choices.push(self.alternative_expression(&alternative, depth));
        }
        self.grammar.rule(&choices.join(" | "))
    }

    /// Returns an expression for one alternative of a schema, which has a single type or lists its values.
    fn alternative_expression(&mut self, schema: &Json, depth: usize) -> String {
        if let Some(values) = enum_values(schema) {
            let choices: Vec<String> = values.iter().map(constant_expression).collect();
            return choices.join(" | ");
        }
        match schema["type"].as_str() {
            Some("string") => self.any_string.clone(),
            Some("array") => list_expression("[", &self.value_rule(&schema["items"], depth + 1), "]"),
            Some("object") => self.object_expression(schema, depth),
            // Numbers, booleans and null are written as in JSON, so llguidance can compile their schemas.
            Some(_) => self.grammar.json(&self.tool.with_definitions(schema)),
            None => self.any_value.clone(),
        }
    }

    /// Returns an expression for an object that fits `schema`. Its keys must come in alphabetical order, which is how
    /// Gemma 4's chat template writes them.
    fn object_expression(&mut self, schema: &Json, depth: usize) -> String {
        if !schema["properties"].is_object() {
            return any_object_expression(&self.any_value);
        }
        let mut properties = properties(schema);
        properties.sort_by_key(|property| property.name);

        // The rules are built backwards from the closing brace. Any optional member may be left out, so the rest of the
        // object needs two forms: one for when no member has been written yet, and one that starts with a comma.
        let mut rest_without_comma = literal("}");
        let mut rest_with_comma = literal("}");
        for property in properties.iter().rev() {
            let key = literal(&format!("{}:", property.name));
            let value = self.value_rule(property.schema, depth + 1);
            let mut without_comma = format!("{key} {value} {rest_with_comma}");
            let mut with_comma = format!(r#""," {without_comma}"#);
            if !property.is_required {
                without_comma += &format!(" | {rest_without_comma}");
                with_comma += &format!(" | {rest_with_comma}");
            }
            rest_without_comma = self.grammar.rule(&without_comma);
            rest_with_comma = self.grammar.rule(&with_comma);
        }
        format!(r#""{{" {rest_without_comma}"#)
    }
}

/// Returns a Lark expression that matches exactly one value of an `enum` or a `const`.
fn constant_expression(value: &Json) -> String {
    match value.as_str() {
        Some(text) => literal(&format!("{QUOTE}{text}{QUOTE}")),
        None => literal(&value.to_string()),
    }
}
