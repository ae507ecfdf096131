//! Text and JSON files in, and quantities out, as people write them.

use std::path::Path;

use serde::de::DeserializeOwned;

use crate::common::error::{Error, InFile, IoContext, Result};

/// A parsed JSON value takes up to a hundred times the memory of its text, so a limit on bytes is not enough.
/// Gemma 3's tokenizer_config.json, which is among the largest, has about 50,000 values.
pub(crate) const MAX_JSON_VALUES: usize = 2_000_000;

/// Reads a UTF-8 file. A byte-order mark and Windows line ends are not part of the text.
pub(crate) fn read(path: &Path) -> Result<String> {
    read_from(
        std::fs::File::open(path).io_context("read it as UTF-8 text", path)?,
        path,
    )
}

pub(crate) fn read_from(input: impl std::io::Read, name: &Path) -> Result<String> {
    let text = std::io::read_to_string(input).io_context("read it as text, which must be saved as UTF-8", name)?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

/// Reads JSON as Python writes it, which may have `Infinity` and `NaN`.
pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = read(path)?;
    check_json_values(text.as_bytes(), MAX_JSON_VALUES).in_file(path)?;
    let parsed = serde_json::from_str(&text).or_else(|_| serde_json::from_str(&with_finite_numbers(&text)));
    parsed.map_err(|error| Error::file(path, format!("invalid JSON: {error}")))
}

/// Refuses JSON with more than `limit` values, without parsing it. Every value in a list or an object follows a comma or
/// an opening bracket, so those are counted, even inside strings.
pub(crate) fn check_json_values(json: &[u8], limit: usize) -> Result<(), String> {
    if json.len() > limit && json.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count() > limit {
        return Err(too_many_values(limit));
    }
    Ok(())
}

pub(crate) fn too_many_values(limit: usize) -> String {
    format!("it has more than the limit of {limit} values")
}

/// Infinity becomes a number that is too large for any setting, and NaN a string: an error wherever either is used.
fn with_finite_numbers(json: &str) -> std::borrow::Cow<'_, str> {
    let words = regex::Regex::new(r#""(?:[^"\\]|\\.)*"|Infinity|NaN"#).expect("the pattern is valid");
    words.replace_all(json, |found: &regex::Captures| match &found[0] {
        "Infinity" => "1e308".to_owned(),
        "NaN" => "\"NaN\"".to_owned(),
        string => string.to_owned(),
    })
}

/// A byte count in binary units, such as "87.48 MiB".
pub fn size(bytes: u64) -> String {
    indicatif::BinaryBytes(bytes).to_string()
}

/// The first few of `items`, and how many more there are.
pub(crate) fn some_of<T: std::fmt::Display>(items: &[T]) -> String {
    const SHOWN: usize = 6;
    let shown: Vec<_> = items.iter().take(SHOWN).map(T::to_string).collect();
    match items.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// What a file that is not of the expected kind looks like.
pub(crate) fn describe_start(bytes: &[u8]) -> String {
    if bytes.is_empty() {
        "it is empty".into()
    } else if bytes.starts_with(b"version https://git-lfs") {
        "it is a Git LFS pointer; run `git lfs pull` to get the real file".into()
    } else {
        format!("it starts with \"{}\"", bytes[..bytes.len().min(16)].escape_ascii())
    }
}

/// A number with its noun, such as "1 tensor" or "2 tensors".
pub fn count(number: usize, singular: &str) -> String {
    format!("{number} {singular}{}", if number == 1 { "" } else { "s" })
}

/// A JSON string without its quotes, and any other value as JSON.
pub(crate) fn unquoted(value: &serde_json::Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

/// A time to two or three figures, as in "2 min 10 s".
pub fn duration(time: std::time::Duration) -> String {
    match time.as_secs() {
        seconds @ ..100 => format!("{} s", seconds.max(1)),
        seconds @ ..600 => format!("{} min {} s", seconds / 60, seconds % 60 / 10 * 10),
        seconds @ ..6000 => format!("{} min", (seconds + 30) / 60),
        seconds => format!("{:.1} h", seconds as f64 / 3600.0),
    }
}

/// Where the end of `text` begins that more text could make into `word`. The length of `text`, if there is no such end.
pub(crate) fn possible_start(text: &str, word: &str) -> usize {
    let earliest = (text.len() + 1).saturating_sub(word.len());
    (earliest..text.len())
        .find(|&start| word.as_bytes().starts_with(&text.as_bytes()[start..]) && text.is_char_boundary(start))
        .unwrap_or(text.len())
}

/// Removes the first `len` bytes of `text`, and returns them.
pub(crate) fn take_start(text: &mut String, len: usize) -> String {
    text.drain(..len).collect()
}
