//! The `tojson` filter, with which chat templates write tool definitions and the arguments of calls into a prompt.
//!
//! transformers replaces Jinja's own filter by a call of Python's `json.dumps`. This file reproduces that output byte
//! for byte, since other spacing or escaping would give other tokens than the model saw in training.

use std::fmt::Write;

use minijinja::value::ValueKind;
use minijinja::{Error, State, Value};
use serde_json::Value as Json;

use super::arguments::{bind, is_truthy, optional_value};
use super::print::format_float;
use super::template_error;

/// The limit on the length of an indentation unit or a separator. The sandbox's estimate of a value's size allows for
/// this much, which is why `tojson` needs no size check of its own.
const MAX_SPACING_BYTES: usize = 16;

/// Implements `value | tojson(ensure_ascii=False, indent=None, separators=None, sort_keys=False)`.
pub(super) fn tojson(_: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let style = Style::from_arguments(arguments)?;
    if value.kind() == ValueKind::Plain {
        return Err(template_error("tojson cannot write a function or a method"));
    }
    let json = serde_json::to_value(value).map_err(template_error)?;
    let mut output = String::new();
    style.write_value(&json, 0, &mut output);
    Ok(output.into())
}

/// The formatting options of `json.dumps`.
struct Style {
    /// The indentation for one level of nesting. Without it, all output is on one line.
    indent: Option<String>,
    /// The text between two items of an array or an object.
    item_separator: String,
    /// The text between a key and its value.
    key_separator: String,
    sort_keys: bool,
    /// Whether characters outside ASCII are written as `\uXXXX`.
    ensure_ascii: bool,
}

impl Style {
    fn from_arguments(arguments: &[Value]) -> Result<Self, Error> {
        let [ensure_ascii, indent, separators, sort_keys] =
            bind(arguments, ["ensure_ascii", "indent", "separators", "sort_keys"])?;
        let indent = optional_value(&indent).map(indentation_unit);
        let [item_separator, key_separator]: [String; 2] = match optional_value(&separators) {
            Some(pair) => {
                // Three items are enough to see that there are too many.
                let items: Vec<String> = pair.try_iter()?.take(3).map(|item| item.to_string()).collect();
                items
                    .try_into()
                    .map_err(|_| template_error("tojson needs two separators"))?
            }
            None if indent.is_some() => [",".into(), ": ".into()],
            None => [", ".into(), ": ".into()],
        };
        let indent_len = indent.as_ref().map_or(0, String::len);
        if indent_len.max(item_separator.len()).max(key_separator.len()) > MAX_SPACING_BYTES {
            return Err(template_error(format!(
                "tojson takes at most {MAX_SPACING_BYTES} bytes as an indentation or a separator"
            )));
        }
        Ok(Self {
            indent,
            item_separator,
            key_separator,
            sort_keys: is_truthy(&sort_keys),
            ensure_ascii: is_truthy(&ensure_ascii),
        })
    }

    /// Appends `value`, which is nested `depth` levels deep, to `output`.
    fn write_value(&self, value: &Json, depth: usize, output: &mut String) {
        match value {
            Json::Array(items) => {
                output.push('[');
                for (index, item) in items.iter().enumerate() {
                    self.start_item(index, depth + 1, output);
                    self.write_value(item, depth + 1, output);
                }
                if !items.is_empty() {
                    self.start_line(depth, output);
                }
                output.push(']');
            }
            Json::Object(object) => {
                let mut members: Vec<(&String, &Json)> = object.iter().collect();
                if self.sort_keys {
                    members.sort_by_key(|&(key, _)| key);
                }
                output.push('{');
                for (index, (key, item)) in members.into_iter().enumerate() {
                    self.start_item(index, depth + 1, output);
                    self.write_string(key, output);
                    output.push_str(&self.key_separator);
                    self.write_value(item, depth + 1, output);
                }
                if !object.is_empty() {
                    self.start_line(depth, output);
                }
                output.push('}');
            }
            Json::String(string) => self.write_string(string, output),
            Json::Number(number) if number.is_f64() => output.push_str(&format_float(number.as_f64().unwrap_or(0.0))),
            _ => output.push_str(&value.to_string()),
        }
    }

    /// Appends the separator and the indentation that come before the item at `index` of an array or an object.
    fn start_item(&self, index: usize, depth: usize, output: &mut String) {
        if index > 0 {
            output.push_str(&self.item_separator);
        }
        self.start_line(depth, output);
    }

    /// Starts a new line that is indented `depth` times, if the style has any indentation.
    fn start_line(&self, depth: usize, output: &mut String) {
        if let Some(indent) = &self.indent {
            output.push('\n');
            output.push_str(&indent.repeat(depth));
        }
    }

    /// Appends `string` with its quotes and escapes.
    fn write_string(&self, string: &str, output: &mut String) {
        for c in Json::from(string).to_string().chars() {
            if c <= '~' || !self.ensure_ascii {
                output.push(c);
                continue;
            }
            for unit in c.encode_utf16(&mut [0; 2]) {
                write!(output, "\\u{unit:04x}").expect("a string takes any text");
            }
        }
    }
}

/// Converts the `indent` argument, which is a string or a number of spaces, to the indentation for one level.
fn indentation_unit(indent: &Value) -> String {
    match indent.as_str() {
        Some(unit) => unit.into(),
        // A huge number is capped just above the limit, so that it is rejected without being allocated.
        None => " ".repeat(indent.as_usize().unwrap_or(0).min(MAX_SPACING_BYTES + 1)),
    }
}
