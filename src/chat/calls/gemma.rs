//! Gemma 4's tool calls: like JSON, but keys are bare, and a string stands unescaped between two special quotes.

use serde_json::{Map, Value as Json};

use super::{Call, Tool, listed_values, members};
use crate::chat::grammar::{Grammar, literal};
use crate::chat::markers::GEMMA_STRING;

const QUOTE: &str = GEMMA_STRING[0];
/// Of the values in a call.
const MAX_DEPTH: usize = 64;
/// Below this depth a grammar takes any value, since a schema may refer to itself.
const MAX_SCHEMA_DEPTH: usize = 6;

pub(super) fn parse(text: &str) -> Option<Call> {
    let call = text.trim().strip_prefix("call:")?;
    let (name, arguments) = call.split_at(call.find('{')?);
    let mut reader = Reader(arguments);
    let Json::Object(arguments) = reader.value(0)? else {
        return None;
    };
    let name = name.trim().into();
    reader.0.is_empty().then_some(Call { name, arguments })
}

/// The text that is left.
struct Reader<'a>(&'a str);

impl<'a> Reader<'a> {
    fn skip(&mut self, sign: &str) -> bool {
        let rest = self.0.trim_start().strip_prefix(sign);
        self.0 = rest.unwrap_or(self.0);
        rest.is_some()
    }

    /// Also passes `end`.
    fn until(&mut self, end: &str) -> Option<&'a str> {
        let before;
        (before, self.0) = self.0.split_once(end)?;
        Some(before)
    }

    fn list<T>(&mut self, end: &str, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.skip(end) {
            if !items.is_empty() && !self.skip(",") {
                return None;
            }
            items.push(item(self)?);
        }
        Some(items)
    }

    fn member(&mut self, depth: usize) -> Option<(String, Json)> {
        let key = match self.skip(QUOTE) {
            true => self.until(QUOTE).filter(|_| self.skip(":"))?,
            false => self.until(":")?.trim(),
        };
        Some((key.into(), self.value(depth)?))
    }

    fn value(&mut self, depth: usize) -> Option<Json> {
        if depth > MAX_DEPTH {
            None
        } else if self.skip(QUOTE) {
            self.until(QUOTE).map(Json::from)
        } else if self.skip("[") {
            self.list("]", |reader| reader.value(depth + 1)).map(Json::Array)
        } else if self.skip("{") {
            let members = self.list("}", |reader| reader.member(depth + 1))?;
            Some(Map::from_iter(members).into())
        } else {
            let word;
            (word, self.0) = self.0.split_at(self.0.find([',', ']', '}'])?);
            serde_json::from_str(word).ok()
        }
    }
}

pub(super) fn body(grammar: &mut Grammar, tool: &Tool) -> String {
    let string = format!("{} {}", literal(QUOTE), grammar.up_to(QUOTE));
    let scalar = grammar.json(&serde_json::json!({"type": ["number", "boolean", "null"]}));
    let any = grammar.recursive_rule(|any| {
        let member = format!(r#"/[^:,{{}}<\s]+/ ":" {any}"#);
        format!(
            "{string} | {scalar} | {} | {}",
            list("[", any, "]"),
            list("{", &member, "}")
        )
    });
    let mut writer = Writer {
        grammar,
        tool,
        string,
        any,
    };
    let arguments = writer.object(&tool.parameters, 0);
    format!("{} {arguments}", literal(&format!("call:{}", tool.name)))
}

fn list(opening: &str, item: &str, closing: &str) -> String {
    format!(r#""{opening}" ({item} ("," {item})*)? "{closing}""#)
}

/// Turns schemas into rules.
struct Writer<'a> {
    grammar: &'a mut Grammar,
    tool: &'a Tool,
    string: String,
    any: String,
}

impl Writer<'_> {
    fn value(&mut self, schema: &Json, depth: usize) -> String {
        if depth > MAX_SCHEMA_DEPTH || self.grammar.is_too_large() {
            return self.any.clone();
        }
        let variants = self.tool.variants(schema);
        let options = Vec::from_iter(variants.iter().map(|variant| self.variant(variant, depth)));
        self.grammar.rule(&options.join(" | "))
    }

    fn variant(&mut self, schema: &Json, depth: usize) -> String {
        let written = |value: &Json| match value.as_str() {
            Some(text) => literal(&format!("{QUOTE}{text}{QUOTE}")),
            None => literal(&value.to_string()),
        };
        match (listed_values(schema), schema["type"].as_str()) {
            (Some(values), _) => Vec::from_iter(values.iter().map(written)).join(" | "),
            (_, Some("string")) => self.string.clone(),
            (_, Some("array")) => list("[", &self.value(&schema["items"], depth + 1), "]"),
            (_, Some("object")) => self.object(schema, depth),
            (_, Some(_)) => self.grammar.json(&self.tool.standalone(schema)),
            _ => self.any.clone(),
        }
    }

    /// With its keys in alphabetical order, as the template writes them.
    fn object(&mut self, schema: &Json, depth: usize) -> String {
        if !schema["properties"].is_object() {
            return list("{", &format!(r#"/[^:,{{}}<\s]+/ ":" {}"#, self.any), "}");
        }
        let mut members = members(schema);
        members.sort_by_key(|&(name, ..)| name);
        // The rest of the object, built from its end: once after another member, and once with none before it.
        let [mut following, mut leading] = [(); 2].map(|()| literal("}"));
        for (name, schema, is_required) in members.into_iter().rev() {
            let member = format!(
                "{} {} {following}",
                literal(&format!("{name}:")),
                self.value(schema, depth + 1)
            );
            let or_else = |without: &str| {
                if is_required {
                    String::new()
                } else {
                    format!(" | {without}")
                }
            };
            leading = self.grammar.rule(&format!("{member}{}", or_else(&leading)));
            following = self.grammar.rule(&format!(r#""," {member}{}"#, or_else(&following)));
        }
        format!(r#""{{" {leading}"#)
    }
}
