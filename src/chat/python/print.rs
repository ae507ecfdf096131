//! Converts template values to text as Python's `str` and `repr` do, and escapes HTML as MarkupSafe does.
//!
//! Every `{{ value }}` in a chat template is printed through [`python_str`], and so are the operands of `~` and of the
//! string filters. A list thus appears in the prompt as `['a', 1.0]`, exactly as it does under transformers.

use std::borrow::Cow;
use std::sync::LazyLock;

use minijinja::value::ValueKind;
use minijinja::{Error, State, Value};
use regex::Regex;

use super::fuel::{charge_fuel, require_fuel_for};
use super::is_dict;

/// Formats a float as Python does. It uses an exponent only for magnitudes below 1e-4 or from 1e16 on, and writes that
/// exponent with a sign and at least two digits.
pub(super) fn format_float(x: f64) -> String {
    if !x.is_finite() {
        return x.to_string().to_lowercase();
    }
    if x == 0.0 || (1e-4..1e16).contains(&x.abs()) {
        return format!("{x:?}");
    }
    let scientific = format!("{x:e}");
    let (mantissa, exponent) = scientific.split_once('e').unwrap_or_default();
    format!("{mantissa}e{:+03}", exponent.parse::<i32>().unwrap_or(0))
}

/// Returns Python's `str(value)`: a string as it is, nothing for an undefined value, and the `repr` of anything else.
pub(super) fn python_str<'a>(state: &State, value: &'a Value) -> Result<Cow<'a, str>, Error> {
    if let Some(string) = value.as_str() {
        return Ok(string.into());
    }
    let mut output = String::new();
    if !value.is_undefined() {
        write_repr(state, value, &mut output)?;
    }
    Ok(output.into())
}

/// Appends Python's `repr(value)` to `output`.
fn write_repr(state: &State, value: &Value, output: &mut String) -> Result<(), Error> {
    charge_fuel(state, 1)?;
    match value.kind() {
        ValueKind::Undefined => output.push_str("Undefined"),
        ValueKind::String => write_string_repr(state, value.as_str().unwrap_or_default(), output)?,
        ValueKind::Number if !value.is_integer() => output.push_str(&format_float(value.clone().try_into()?)),
        ValueKind::Seq | ValueKind::Iterable => write_sequence_repr(state, value, output)?,
        ValueKind::Map => write_map_repr(state, value, output)?,
        _ => output.push_str(&value.to_string()),
    }
    Ok(())
}

/// Appends a list as `[1, 2]`, or a tuple as `(1, 2)` or `(1,)`.
fn write_sequence_repr(state: &State, sequence: &Value, output: &mut String) -> Result<(), Error> {
    let (opening, closing) = if sequence.is_tuple() { ('(', ')') } else { ('[', ']') };
    output.push(opening);
    for (index, item) in sequence.try_iter()?.enumerate() {
        if index > 0 {
            output.push_str(", ");
        }
        write_repr(state, &item, output)?;
    }
    if sequence.is_tuple() && sequence.len() == Some(1) {
        output.push(',');
    }
    output.push(closing);
    Ok(())
}

/// Appends a dict as `{'a': 1}`, or any other map as `<Namespace {'a': 1}>`.
fn write_map_repr(state: &State, map: &Value, output: &mut String) -> Result<(), Error> {
    let (opening, closing) = if is_dict(map) {
        ("{", "}")
    } else {
        ("<Namespace {", "}>")
    };
    output.push_str(opening);
    for (index, key) in map.try_iter()?.enumerate() {
        if index > 0 {
            output.push_str(", ");
        }
        write_repr(state, &key, output)?;
        output.push_str(": ");
        write_repr(state, &map.get_item(&key)?, output)?;
    }
    output.push_str(closing);
    Ok(())
}

/// Whether `repr` writes `c` as it is. Unlike in Python, unassigned code points count as printable, because the
/// tokenizer uses one to escape the control tokens in a user's text, and that escape must survive.
fn is_printable(c: char) -> bool {
    /// This pattern matches control, format, private-use and separator characters.
    static UNPRINTABLE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[\p{Cc}\p{Cf}\p{Co}\p{Z}]").expect("the pattern is valid"));
    matches!(c, ' '..='~') || !UNPRINTABLE.is_match(c.encode_utf8(&mut [0; 4]))
}

/// Appends `string` with the quotes and the escapes that Python chooses.
fn write_string_repr(state: &State, string: &str, output: &mut String) -> Result<(), Error> {
    /// Each byte is charged this many times, because an escape has up to four times the bytes of its character, and
    /// because `is_printable` is slow.
    const COST_PER_BYTE: usize = 16;
    charge_fuel(state, string.len().saturating_mul(COST_PER_BYTE))?;
    let quote = if string.contains('\'') && !string.contains('"') {
        '"'
    } else {
        '\''
    };
    output.push(quote);
    for c in string.chars() {
        match c {
            '\\' | '\n' | '\r' | '\t' => output.extend(c.escape_default()),
            _ if c == quote => output.extend(['\\', c]),
            _ if is_printable(c) => output.push(c),
            ..='\u{ff}' => output.push_str(&format!("\\x{:02x}", c as u32)),
            '\u{100}'..='\u{ffff}' => output.push_str(&format!("\\u{:04x}", c as u32)),
            _ => output.push_str(&format!("\\U{:08x}", c as u32)),
        }
    }
    output.push(quote);
    Ok(())
}

/// Converts `value` to text and escapes it for HTML, as MarkupSafe does. A string that is marked as safe is not
/// escaped.
pub(super) fn escape_html(state: &State, value: &Value) -> Result<String, Error> {
    /// The ampersand comes first, so that the entities of the other characters are not escaped again.
    const ENTITIES: [(char, &str); 5] = [
        ('&', "&amp;"),
        ('<', "&lt;"),
        ('>', "&gt;"),
        ('"', "&#34;"),
        ('\'', "&#39;"),
    ];
    const LONGEST_ENTITY_BYTES: usize = 5;
    let mut text = python_str(state, value)?.into_owned();
    if !value.is_safe() {
        require_fuel_for(state, text.len().saturating_mul(LONGEST_ENTITY_BYTES))?;
        for (character, entity) in ENTITIES {
            text = text.replace(character, entity);
        }
    }
    Ok(text)
}
