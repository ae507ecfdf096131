//! The `tojson` filter of transformers, which is Python's `json.dumps`.

use std::fmt::Write;

use minijinja::value::Kwargs;
use minijinja::{Error, Value};
use serde_json::Value as Json;

use super::python::failure;

/// Of an indentation or a separator, which the sandbox's measure of a value allows for.
const MAX_FILLER: usize = 16;

struct Style {
    indent: Option<String>,
    /// After an item, and after a key.
    separators: [String; 2],
    sort_keys: bool,
    ensure_ascii: bool,
}

pub(super) fn dumps(value: Value, options: Kwargs) -> Result<String, Error> {
    let given = |name| {
        options
            .get::<Option<Value>>(name)
            .map(|value| value.filter(|value| !value.is_none()))
    };
    let indent = given("indent")?.map(|indent| match indent.as_str() {
        Some(unit) => unit.into(),
        None => " ".repeat(indent.as_usize().unwrap_or(0).min(MAX_FILLER)),
    });
    let separators = match given("separators")? {
        Some(pair) => Vec::from_iter(pair.try_iter()?.take(3).map(|separator| separator.to_string()))
            .try_into()
            .map_err(|_| failure("tojson needs two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let is_set = |name| given(name).map(|flag| flag.is_some_and(|flag| flag.is_true()));
    let style = Style {
        indent,
        separators,
        sort_keys: is_set("sort_keys")?,
        ensure_ascii: is_set("ensure_ascii")?,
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
    let mut text = String::new();
    style.write(&serde_json::to_value(&value).map_err(failure)?, 0, &mut text);
    Ok(text)
}

/// Python writes an exponent with a sign and two digits, and only outside this range.
fn float(x: f64) -> String {
    if x == 0.0 || (1e-4..1e16).contains(&x.abs()) {
        return format!("{x:?}");
    }
    let scientific = format!("{x:e}");
    let (digits, exponent) = scientific.split_once('e').unwrap_or_default();
    format!("{digits}e{:+03}", exponent.parse::<i32>().unwrap_or(0))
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
