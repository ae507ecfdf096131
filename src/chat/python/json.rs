//! The `tojson` filter of transformers, which is Python's `json.dumps`.

use std::fmt::Write;

use minijinja::value::ValueKind;
use minijinja::{Error, State, Value};
use serde_json::Value as Json;

use super::call::{bind, flag, given};
use super::failure;
use super::print::float;

/// Of an indentation or a separator, which the sandbox's measure of a value allows for.
const MAX_FILLER: usize = 16;

struct Style {
    indent: Option<String>,
    /// After an item, and after a key.
    separators: [String; 2],
    sort_keys: bool,
    ensure_ascii: bool,
}

pub(super) fn dumps(_: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(arguments, ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = given(&indent).map(|indent| match indent.as_str() {
        Some(unit) => unit.into(),
        None => " ".repeat(indent.as_usize().unwrap_or(0).min(MAX_FILLER + 1)),
    });
    let separators = match given(&separators) {
        Some(pair) => {
            let pair: Vec<String> = pair.try_iter()?.take(3).map(|part| part.to_string()).collect();
            pair.try_into().map_err(|_| failure("tojson needs two separators"))?
        }
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let style = Style {
        indent,
        separators,
        sort_keys: flag(&sort_keys),
        ensure_ascii: flag(&ensure_ascii),
    };
    if style
        .indent
        .iter()
        .chain(&style.separators)
        .any(|filler| filler.len() > MAX_FILLER)
    {
        return Err(failure(format!(
            "tojson takes at most {MAX_FILLER} bytes as an indentation or a separator"
        )));
    }
    if value.kind() == ValueKind::Plain {
        return Err(failure("tojson cannot write a function or a method"));
    }
    let mut text = String::new();
    style.write(&serde_json::to_value(value).map_err(failure)?, 0, &mut text);
    Ok(text.into())
}

impl Style {
    fn write(&self, value: &Json, depth: usize, text: &mut String) {
        let (brackets, mut members) = match value {
            Json::Array(items) => (['[', ']'], Vec::from_iter(items.iter().map(|item| (None, item)))),
            Json::Object(map) => (
                ['{', '}'],
                Vec::from_iter(map.iter().map(|(key, item)| (Some(key), item))),
            ),
            Json::String(string) => return self.write_string(string, text),
            Json::Number(number) if number.is_f64() => return text.push_str(&float(number.as_f64().unwrap_or(0.0))),
            _ => return text.push_str(&value.to_string()),
        };
        if self.sort_keys {
            members.sort_by_key(|(key, _)| *key);
        }
        let new_line = |depth: usize| {
            self.indent
                .as_ref()
                .map_or(String::new(), |unit| format!("\n{}", unit.repeat(depth)))
        };
        text.push(brackets[0]);
        for (index, (key, item)) in members.iter().enumerate() {
            text.push_str(if index > 0 { &self.separators[0] } else { "" });
            text.push_str(&new_line(depth + 1));
            if let Some(key) = key {
                self.write_string(key, text);
                text.push_str(&self.separators[1]);
            }
            self.write(item, depth + 1, text);
        }
        text.extend((!members.is_empty()).then(|| new_line(depth)));
        text.push(brackets[1]);
    }

    fn write_string(&self, string: &str, text: &mut String) {
        for c in Json::from(string).to_string().chars() {
            if c <= '~' || !self.ensure_ascii {
                text.push(c);
                continue;
            }
            for unit in c.encode_utf16(&mut [0; 2]) {
                write!(text, "\\u{unit:04x}").expect("a string takes any text");
            }
        }
    }
}
