//! Values as text: Python's `str` and `repr`, and the escaping of HTML.

use std::borrow::Cow;
use std::sync::LazyLock;

use minijinja::value::ValueKind;
use minijinja::{Error, State, Value};
use regex::Regex;

use super::call::{check_room, pay};
use super::is_dict;

/// Python writes an exponent with a sign and two digits, and only outside this range.
pub(super) fn float(x: f64) -> String {
    if !x.is_finite() {
        return x.to_string().to_lowercase();
    }
    if x == 0.0 || (1e-4..1e16).contains(&x.abs()) {
        return format!("{x:?}");
    }
    let scientific = format!("{x:e}");
    let (digits, exponent) = scientific.split_once('e').unwrap_or_default();
    format!("{digits}e{:+03}", exponent.parse::<i32>().unwrap_or(0))
}

pub(super) fn str<'a>(state: &State, value: &'a Value) -> Result<Cow<'a, str>, Error> {
    if let Some(string) = value.as_str() {
        return Ok(string.into());
    }
    let mut text = String::new();
    if !value.is_undefined() {
        write_repr(state, value, &mut text)?;
    }
    Ok(text.into())
}

fn write_repr(state: &State, value: &Value, text: &mut String) -> Result<(), Error> {
    pay(state, 1)?;
    match value.kind() {
        ValueKind::Undefined => text.push_str("Undefined"),
        ValueKind::String => write_quoted(state, value.as_str().unwrap_or_default(), text)?,
        ValueKind::Number if !value.is_integer() => text.push_str(&float(value.clone().try_into()?)),
        ValueKind::Seq | ValueKind::Iterable => {
            text.push(if value.is_tuple() { '(' } else { '[' });
            for (index, item) in value.try_iter()?.enumerate() {
                text.push_str(if index > 0 { ", " } else { "" });
                write_repr(state, &item, text)?;
            }
            if value.is_tuple() && value.len() == Some(1) {
                text.push(',');
            }
            text.push(if value.is_tuple() { ')' } else { ']' });
        }
        ValueKind::Map => {
            text.push_str(if is_dict(value) { "{" } else { "<Namespace {" });
            for (index, key) in value.try_iter()?.enumerate() {
                text.push_str(if index > 0 { ", " } else { "" });
                write_repr(state, &key, text)?;
                text.push_str(": ");
                write_repr(state, &value.get_item(&key)?, text)?;
            }
            text.push_str(if is_dict(value) { "}" } else { "}>" });
        }
        _ => text.push_str(&value.to_string()),
    }
    Ok(())
}

/// Unassigned characters pass, unlike in Python, since the tokenizer marks a user's control tokens with one.
fn is_printable(c: char) -> bool {
    static HIDDEN: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[\p{Cc}\p{Cf}\p{Co}\p{Z}]").expect("the pattern is valid"));
    matches!(c, ' '..='~') || !HIDDEN.is_match(c.encode_utf8(&mut [0; 4]))
}

fn write_quoted(state: &State, string: &str, text: &mut String) -> Result<(), Error> {
    // An escape has up to four times the bytes of its character, and is slow to find.
    pay(state, string.len().saturating_mul(16))?;
    let quote = if string.contains('\'') && !string.contains('"') {
        '"'
    } else {
        '\''
    };
    text.push(quote);
    for c in string.chars() {
        match c {
            '\\' | '\n' | '\r' | '\t' => text.extend(c.escape_default()),
            _ if c == quote => text.extend(['\\', c]),
            _ if is_printable(c) => text.push(c),
            ..='\u{ff}' => text.push_str(&format!("\\x{:02x}", c as u32)),
            '\u{100}'..='\u{ffff}' => text.push_str(&format!("\\u{:04x}", c as u32)),
            _ => text.push_str(&format!("\\U{:08x}", c as u32)),
        }
    }
    text.push(quote);
    Ok(())
}

/// As MarkupSafe escapes a value. What is marked as safe stays as it is.
pub(super) fn escaped(state: &State, value: &Value) -> Result<String, Error> {
    let mut text = str(state, value)?.into_owned();
    if !value.is_safe() {
        check_room(state, text.len().saturating_mul(5))?;
        for (sign, entity) in [
            ('&', "&amp;"),
            ('<', "&lt;"),
            ('>', "&gt;"),
            ('"', "&#34;"),
            ('\'', "&#39;"),
        ] {
            text = text.replace(sign, entity);
        }
    }
    Ok(text)
}
