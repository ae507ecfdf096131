//! The methods of Python's `str` for chat templates, as in `message.content.split('</think>')`.
//!
//! This file has the methods that minijinja's `pycompat` lacks, implements differently from Python, or runs without
//! charging fuel (the budget that limits a template's work). All others are passed on to `pycompat`.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use minijinja::value::{Tuple, ValueKind};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;
use regex::Regex;

use super::arguments::{bind, is_truthy, optional_integer, optional_string, required_string};
use super::fuel::{charge_fuel, require_fuel_for};
use super::{print, template_error};

/// Evaluates `text.method(arguments)`.
pub(super) fn call_method(state: &mut State, text: &str, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    match method {
        "strip" | "lstrip" | "rstrip" => strip(state, text, method, arguments),
        "split" | "rsplit" => split(state, text, method == "rsplit", arguments),
        "splitlines" => {
            let [keep_ends] = bind(arguments, ["keepends"])?;
            collect_parts(state, split_lines(text, is_truthy(&keep_ends))).map(Value::from)
        }
        "partition" | "rpartition" => partition(text, method == "rpartition", arguments),
        "removeprefix" => {
            let [prefix] = bind(arguments, ["prefix"])?;
            Ok(text.strip_prefix(required_string(&prefix)?).unwrap_or(text).into())
        }
        "removesuffix" => {
            let [suffix] = bind(arguments, ["suffix"])?;
            Ok(text.strip_suffix(required_string(&suffix)?).unwrap_or(text).into())
        }
        "find" | "rfind" | "index" | "rindex" | "count" | "startswith" | "endswith" => {
            search(state, text, method, arguments)
        }
        "ljust" | "rjust" | "center" | "zfill" => pad(state, text, method, arguments),
        "title" => Ok(title(text).into()),
        "istitle" => Ok((text.contains(char::is_uppercase) && title(text) == text).into()),
        "isspace" => Ok((!text.is_empty() && text.chars().all(is_space)).into()),
        "isdecimal" => {
            static DECIMAL: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^\d+$").expect("the pattern is valid"));
            Ok(DECIMAL.is_match(text).into())
        }
        "casefold" => {
            // Going through upper case expands letters such as `ß`, as case folding does.
            let folded: String = text.to_uppercase().chars().flat_map(char::to_lowercase).collect();
            Ok(folded.into())
        }
        "format" => format(state, text, arguments),
        _ => pycompat::unknown_method_callback(state, &text.into(), method, arguments),
    }
}

/// Whether Python counts `c` as white space. Unlike Rust, it includes ASCII's file, group, record and unit separators.
fn is_space(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\x1c'..='\x1f')
}

/// Collects the parts of a split string into a list. Fuel is charged before each part is created, since a short part
/// takes far more memory than its text.
fn collect_parts<'a>(state: &State, parts: impl Iterator<Item = &'a str>) -> Result<Vec<Value>, Error> {
    let mut list = Vec::new();
    for part in parts {
        charge_fuel(state, 1)?;
        list.push(part.into());
    }
    Ok(list)
}

/// Implements `strip`, `lstrip` and `rstrip`.
fn strip(state: &State, text: &str, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let [characters] = bind(arguments, ["chars"])?;
    let characters = optional_string(&characters)?;
    charge_fuel(state, characters.map_or(0, str::len))?;
    let characters: Option<BTreeSet<char>> = characters.map(|characters| characters.chars().collect());
    let is_stripped = |c: char| match &characters {
        Some(characters) => characters.contains(&c),
        None => is_space(c),
    };
    Ok(Value::from(match method {
        "lstrip" => text.trim_start_matches(is_stripped),
        "rstrip" => text.trim_end_matches(is_stripped),
        _ => text.trim_matches(is_stripped),
    }))
}

/// Implements `split`, or `rsplit` if `from_end` is set.
fn split(state: &State, text: &str, from_end: bool, arguments: &[Value]) -> Result<Value, Error> {
    let [separator, max_splits] = bind(arguments, ["sep", "maxsplit"])?;
    let max_parts = match optional_integer(&max_splits)? {
        Some(splits @ 0..) => (splits as usize).saturating_add(1),
        _ => usize::MAX,
    };
    let mut parts = match optional_string(&separator)? {
        Some("") => return Err(template_error("the separator is empty")),
        Some(separator) if from_end => collect_parts(state, text.rsplitn(max_parts, separator))?,
        Some(separator) => collect_parts(state, text.splitn(max_parts, separator))?,
        None => collect_parts(state, split_words(text, max_parts, from_end))?,
    };
    if from_end {
        parts.reverse();
    }
    Ok(parts.into())
}

/// Splits `text` at runs of white space, into at most `max_parts` parts. With `from_end`, the last word comes first.
/// If the limit is reached, the final part is all of the remaining text, including the white space at its far end.
fn split_words(text: &str, max_parts: usize, from_end: bool) -> impl Iterator<Item = &str> {
    let mut rest = text;
    let mut part_count = 0;
    std::iter::from_fn(move || {
        rest = if from_end {
            rest.trim_end_matches(is_space)
        } else {
            rest.trim_start_matches(is_space)
        };
        if rest.is_empty() {
            return None;
        }
        part_count += 1;
        let word_and_rest = if part_count == max_parts {
            None
        } else if from_end {
            rest.rsplit_once(is_space).map(|(before, word)| (word, before))
        } else {
            rest.split_once(is_space)
        };
        let (word, new_rest) = word_and_rest.unwrap_or((rest, ""));
        rest = new_rest;
        Some(word)
    })
}

/// Splits `text` as `splitlines` does, at all of Unicode's line boundaries, with `\r\n` counted as one.
pub(super) fn split_lines(text: &str, keep_ends: bool) -> impl Iterator<Item = &str> {
    let is_line_break = |c| matches!(c, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut rest = text;
    std::iter::from_fn(move || {
        let mut line_len = rest.split_inclusive(is_line_break).next()?.len();
        if rest[..line_len].ends_with('\r') && rest[line_len..].starts_with('\n') {
            line_len += 1;
        }
        let line = &rest[..line_len];
        rest = &rest[line_len..];
        if keep_ends {
            Some(line)
        } else {
            Some(line.trim_end_matches(is_line_break))
        }
    })
}

/// Implements `partition`, or `rpartition` if `from_end` is set.
fn partition(text: &str, from_end: bool, arguments: &[Value]) -> Result<Value, Error> {
    let [separator] = bind(arguments, ["sep"])?;
    let separator = required_string(&separator)?;
    let halves = if from_end {
        text.rsplit_once(separator)
    } else {
        text.split_once(separator)
    };
    let parts = match halves {
        Some((before, after)) => [before, separator, after],
        None if from_end => ["", "", text],
        None => [text, "", ""],
    };
    Ok(Tuple::from(parts.map(Value::from)).into())
}

/// Implements the methods that look for a substring within `text[start:end]`: `find`, `rfind`, `index`, `rindex`,
/// `count`, `startswith` and `endswith`. The slice is taken here, and `pycompat` does the search in it.
fn search(state: &mut State, text: &str, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let [substring, start, end] = bind(arguments, ["sub", "start", "end"])?;
    // As in any Python slice, the bounds count characters, and a negative one counts from the end.
    let len = text.chars().count() as i64;
    let to_absolute = |index: i64| if index < 0 { (index + len).max(0) } else { index };
    let start = optional_integer(&start)?.map_or(0, to_absolute);
    let end = optional_integer(&end)?.map_or(len, to_absolute).min(len);
    let slice: String = text.chars().take(end as usize).skip(start as usize).collect();

    // `index` and `rindex` are `find` and `rfind`, except that they fail instead of returning -1.
    let pycompat_method = method.replace("index", "find");
    let result = pycompat::unknown_method_callback(state, &slice.into(), &pycompat_method, substring.as_slice())?;
    let returns_position = pycompat_method.ends_with("find");
    if !returns_position {
        return Ok(result);
    }
    match result.as_i64() {
        Some(index @ 0..) if start <= end => Ok((start + index).into()),
        _ if method.ends_with("index") => Err(template_error("the substring is not found")),
        _ => Ok((-1).into()),
    }
}

/// Implements `ljust`, `rjust`, `center` and `zfill`.
fn pad(state: &State, text: &str, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let [width, fill] = bind(arguments, ["width", "fillchar"])?;
    let width = optional_integer(&width)?.unwrap_or(0).max(0) as usize;
    let fill = optional_string(&fill)?.unwrap_or(" ");
    let padding = width.saturating_sub(text.chars().count());
    require_fuel_for(state, padding.saturating_mul(fill.len()))?;
    let left_padding = match method {
        "ljust" => 0,
        "rjust" => padding,
        // If the padding is odd, Python puts the extra character on the left only if the width is odd too.
        "center" => padding / 2 + (padding & width & 1),
        // `zfill` puts its zeros after any sign.
        _ => {
            let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
            return Ok([sign, &"0".repeat(padding), digits].concat().into());
        }
    };
    let padded = [&fill.repeat(left_padding), text, &fill.repeat(padding - left_padding)].concat();
    Ok(padded.into())
}

/// Implements `title`. A word starts after any character that has no case, so `it's` becomes `It'S`.
fn title(text: &str) -> String {
    let mut titled = String::new();
    let mut is_in_word = false;
    for c in text.chars() {
        if is_in_word {
            titled.extend(c.to_lowercase());
        } else {
            titled.extend(c.to_uppercase());
        }
        is_in_word = c.is_lowercase() || c.is_uppercase();
    }
    titled
}

/// Implements `format`. `pycompat` does the formatting but charges no fuel, so an upper bound on the size of the result
/// is charged first.
fn format(state: &mut State, text: &str, arguments: &[Value]) -> Result<Value, Error> {
    /// A number counts as at least this long, because a format can write it with hundreds of digits.
    const NUMBER_BYTES: usize = 512;
    /// This pattern captures the width and the precision at the end of a field, as in `{:10.3f}`.
    static WIDTH_AND_PRECISION: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"([0-9]+)[,_]?(?:\.([0-9]+))?[a-zA-Z%]?\}").expect("the pattern is valid"));

    let mut longest_argument = 0;
    for argument in arguments {
        longest_argument = longest_argument.max(print::python_str(state, argument)?.len());
        if argument.kind() == ValueKind::Number {
            longest_argument = longest_argument.max(NUMBER_BYTES);
        }
    }
    let mut max_bytes = longest_argument.saturating_mul(text.matches('{').count());
    for field in WIDTH_AND_PRECISION.captures_iter(text) {
        for digits in field.iter().skip(1).flatten() {
            let characters: usize = digits.as_str().parse().unwrap_or(usize::MAX);
            max_bytes = max_bytes.saturating_add(characters.saturating_mul(char::MAX.len_utf8()));
        }
    }
    charge_fuel(state, max_bytes)?;
    pycompat::unknown_method_callback(state, &text.into(), "format", arguments)
}
