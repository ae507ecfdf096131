//! The methods of Python's `str`, where the engine lacks them or has them otherwise.

use std::sync::LazyLock;

use minijinja::value::{Tuple, ValueKind};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;
use regex::Regex;

use super::call::{bind, check_room, flag, integer, optional_string, pay, string};
use super::{failure, print};

pub(super) fn call(state: &mut State, text: &str, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    match method {
        "strip" | "lstrip" | "rstrip" => strip(state, text, method, arguments),
        "split" | "rsplit" => split(state, text, method == "rsplit", arguments),
        "splitlines" => {
            let [keep_ends] = bind(arguments, ["keepends"])?;
            list(state, lines(text, flag(&keep_ends))).map(Value::from)
        }
        "partition" | "rpartition" => {
            let [separator] = bind(arguments, ["sep"])?;
            let separator = string(&separator)?;
            let (found, otherwise) = if method == "partition" {
                (text.split_once(separator), [text, "", ""])
            } else {
                (text.rsplit_once(separator), ["", "", text])
            };
            let parts = found.map_or(otherwise, |(before, after)| [before, separator, after]);
            Ok(Tuple::from(parts.map(Value::from)).into())
        }
        "removeprefix" => {
            let [prefix] = bind(arguments, ["prefix"])?;
            Ok(text.strip_prefix(string(&prefix)?).unwrap_or(text).into())
        }
        "removesuffix" => {
            let [suffix] = bind(arguments, ["suffix"])?;
            Ok(text.strip_suffix(string(&suffix)?).unwrap_or(text).into())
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
        "casefold" => Ok(text
            .to_uppercase()
            .chars()
            .flat_map(char::to_lowercase)
            .collect::<String>()
            .into()),
        "format" => format(state, text, arguments),
        _ => pycompat::unknown_method_callback(state, &text.into(), method, arguments),
    }
}

/// Python counts the four separators of ASCII as white space too.
fn is_space(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\x1c'..='\x1f')
}

/// Pays for each part before it is made, since a short part takes far more memory than its text.
fn list<'a>(state: &State, parts: impl Iterator<Item = &'a str>) -> Result<Vec<Value>, Error> {
    let mut list = Vec::new();
    for part in parts {
        pay(state, 1)?;
        list.push(part.into());
    }
    Ok(list)
}

fn strip(state: &State, text: &str, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let [characters] = bind(arguments, ["chars"])?;
    let characters = optional_string(&characters)?;
    pay(state, characters.map_or(0, str::len))?;
    let characters: Option<std::collections::BTreeSet<char>> = characters.map(|set| set.chars().collect());
    let is_stripped = |c: char| characters.as_ref().map_or(is_space(c), |set| set.contains(&c));
    Ok(Value::from(match method {
        "lstrip" => text.trim_start_matches(is_stripped),
        "rstrip" => text.trim_end_matches(is_stripped),
        _ => text.trim_matches(is_stripped),
    }))
}

fn split(state: &State, text: &str, from_end: bool, arguments: &[Value]) -> Result<Value, Error> {
    let [separator, max_splits] = bind(arguments, ["sep", "maxsplit"])?;
    let max_parts = match integer(&max_splits)? {
        Some(splits @ 0..) => (splits as usize).saturating_add(1),
        _ => usize::MAX,
    };
    let mut parts = match optional_string(&separator)? {
        Some("") => return Err(failure("the separator is empty")),
        Some(separator) if from_end => list(state, text.rsplitn(max_parts, separator))?,
        Some(separator) => list(state, text.splitn(max_parts, separator))?,
        None => list(state, words(text, max_parts, from_end))?,
    };
    if from_end {
        parts.reverse();
    }
    Ok(parts.into())
}

/// The runs between white space. The last of `max_parts` is all that is left, with the white space at its far end.
fn words(text: &str, max_parts: usize, from_end: bool) -> impl Iterator<Item = &str> {
    let mut rest = text;
    (1..=max_parts).map_while(move |number| {
        let (trimmed, cut);
        if from_end {
            trimmed = rest.trim_end_matches(is_space);
            cut = trimmed.rsplit_once(is_space).map(|(rest, word)| (word, rest));
        } else {
            trimmed = rest.trim_start_matches(is_space);
            cut = trimmed.split_once(is_space);
        }
        let word;
        (word, rest) = match cut {
            Some(cut) if number < max_parts => cut,
            _ => (trimmed, ""),
        };
        (!word.is_empty()).then_some(word)
    })
}

pub(super) fn lines(text: &str, keep_ends: bool) -> impl Iterator<Item = &str> {
    let is_break = |c| matches!(c, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut rest = text;
    std::iter::from_fn(move || {
        let mut len = rest.split_inclusive(is_break).next()?.len();
        if rest[..len].ends_with('\r') && rest[len..].starts_with('\n') {
            len += 1;
        }
        let line;
        (line, rest) = rest.split_at(len);
        Some(if keep_ends {
            line
        } else {
            line.trim_end_matches(is_break)
        })
    })
}

/// The methods that take a `start` and an `end`, which count characters as in a slice.
fn search(state: &mut State, text: &str, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let [wanted, start, end] = bind(arguments, ["sub", "start", "end"])?;
    let len = text.chars().count() as i64;
    let from_start = |index: i64| if index < 0 { (index + len).max(0) } else { index };
    let start = integer(&start)?.map_or(0, from_start);
    let end = integer(&end)?.map_or(len, from_start).min(len);
    let part: String = text.chars().take(end as usize).skip(start as usize).collect();
    let engines_method = method.replace("index", "find");
    let result = pycompat::unknown_method_callback(state, &part.into(), &engines_method, wanted.as_slice())?;
    if !engines_method.ends_with("find") {
        return Ok(result);
    }
    match result.as_i64() {
        Some(index @ 0..) if start <= end => Ok((start + index).into()),
        _ if method.ends_with("index") => Err(failure("the substring is not found")),
        _ => Ok((-1).into()),
    }
}

fn pad(state: &State, text: &str, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let [width, fill] = bind(arguments, ["width", "fillchar"])?;
    let width = integer(&width)?.unwrap_or(0).max(0) as usize;
    let fill = optional_string(&fill)?.unwrap_or(" ");
    let missing = width.saturating_sub(text.chars().count());
    check_room(state, missing.saturating_mul(fill.len()))?;
    let before = match method {
        "ljust" => 0,
        "rjust" => missing,
        // The odd character goes in front only if the width is odd.
        "center" => missing / 2 + (missing & width & 1),
        _ => {
            let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
            return Ok([sign, &"0".repeat(missing), digits].concat().into());
        }
    };
    Ok([&fill.repeat(before), text, &fill.repeat(missing - before)]
        .concat()
        .into())
}

/// A word starts after any character that has no case, so `it's` becomes `It'S`.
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

/// The engine's `str.format` takes no fuel, so the most that it could write is checked first.
fn format(state: &mut State, text: &str, arguments: &[Value]) -> Result<Value, Error> {
    let mut longest = 0;
    for argument in arguments {
        // A number can be written with hundreds of digits.
        let least = if argument.kind() == ValueKind::Number { 512 } else { 0 };
        longest = longest.max(print::str(state, argument)?.len()).max(least);
    }
    // This finds the width and the precision with which a field may end.
    static SIZES: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"([0-9]+)[,_]?(?:\.([0-9]+))?[a-zA-Z%]?\}").expect("the pattern is valid"));
    let mut most = longest.saturating_mul(text.matches('{').count());
    for field in SIZES.captures_iter(text) {
        for digits in field.iter().skip(1).flatten() {
            let characters: usize = digits.as_str().parse().unwrap_or(usize::MAX);
            most = most.saturating_add(characters.saturating_mul(char::MAX.len_utf8()));
        }
    }
    pay(state, most)?;
    pycompat::unknown_method_callback(state, &text.into(), "format", arguments)
}
