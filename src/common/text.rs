//! Helpers for text, in three groups: reading text and JSON files, formatting quantities and lists for messages, and
//! searching generated text that arrives piece by piece.

use std::path::Path;

use serde::de::DeserializeOwned;

use crate::common::error::{Error, InFile, IoContext, Result};

// Reading text and JSON files.

/// The most values that a JSON file may hold. A parsed value takes up to a hundred times the memory of its text, so a
/// limit on bytes is not enough. Gemma 3's tokenizer_config.json, which is among the largest, has about 50,000 values.
pub(crate) const MAX_JSON_VALUES: usize = 2_000_000;

/// Reads a UTF-8 file. A byte-order mark is dropped, and Windows line endings become `\n`.
pub(crate) fn read(path: &Path) -> Result<String> {
    let file = std::fs::File::open(path).io_context("read it as UTF-8 text", path)?;
    read_from(file, path)
}

/// Reads UTF-8 text from any `input`, as [`read`] does from a file. Errors call the input `name`.
pub(crate) fn read_from(input: impl std::io::Read, name: &Path) -> Result<String> {
    let text = std::io::read_to_string(input).io_context("read it as text, which must be saved as UTF-8", name)?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

/// Reads a JSON file. It may contain `Infinity` and `NaN`, which are not valid JSON, but which Python writes.
pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = read(path)?;
    check_json_values(text.as_bytes(), MAX_JSON_VALUES).in_file(path)?;
    if let Ok(parsed) = serde_json::from_str(&text) {
        return Ok(parsed);
    }
    serde_json::from_str(&replace_infinity_and_nan(&text))
        .map_err(|error| Error::file(path, format!("invalid JSON: {error}")))
}

/// Refuses JSON with more than `limit` values, without parsing it. Every value in a list or an object follows a comma
/// or an opening bracket, so those are counted, even inside strings.
pub(crate) fn check_json_values(json: &[u8], limit: usize) -> Result<(), String> {
    if json.len() > limit && json.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count() > limit {
        return Err(too_many_values(limit));
    }
    Ok(())
}

/// Returns the error message for a file that holds more than `limit` values.
pub(crate) fn too_many_values(limit: usize) -> String {
    format!("it has more than the limit of {limit} values")
}

/// Makes Python's JSON valid. `Infinity` becomes a number that is too large for any setting, and `NaN` becomes a
/// string, so either is an error only if the value is actually used.
fn replace_infinity_and_nan(json: &str) -> std::borrow::Cow<'_, str> {
    // The pattern also matches whole strings, so that the same words inside a string are left alone.
    let pattern = regex::Regex::new(r#""(?:[^"\\]|\\.)*"|Infinity|NaN"#).expect("the pattern is valid");
    pattern.replace_all(json, |found: &regex::Captures| match &found[0] {
        "Infinity" => "1e308".to_owned(),
        "NaN" => "\"NaN\"".to_owned(),
        string => string.to_owned(),
    })
}

// Formatting for messages.

/// Formats a number of bytes in binary units, such as "87.48 MiB".
pub fn size(bytes: u64) -> String {
    indicatif::BinaryBytes(bytes).to_string()
}

/// Formats a number with its noun, such as "1 tensor" or "2 tensors".
pub fn count(number: usize, singular: &str) -> String {
    let plural_suffix = if number == 1 { "" } else { "s" };
    format!("{number} {singular}{plural_suffix}")
}

/// Formats a duration to two or three significant figures, such as "45 s", "2 min 10 s", "25 min" or "1.8 h".
pub fn duration(time: std::time::Duration) -> String {
    let seconds = time.as_secs();
    match seconds {
        0..100 => format!("{} s", seconds.max(1)),
        100..600 => format!("{} min {} s", seconds / 60, seconds % 60 / 10 * 10),
        600..6000 => format!("{} min", (seconds + 30) / 60),
        _ => format!("{:.1} h", seconds as f64 / 3600.0),
    }
}

/// Lists the first few `items` with commas between them, and says how many more there are.
pub(crate) fn abbreviated_list<T: std::fmt::Display>(items: &[T]) -> String {
    const MAX_SHOWN: usize = 6;
    let shown: Vec<_> = items.iter().take(MAX_SHOWN).map(T::to_string).collect();
    match items.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Describes the first bytes of a file, for the error that says that it is not in the expected format.
pub(crate) fn describe_start(bytes: &[u8]) -> String {
    if bytes.is_empty() {
        "it is empty".into()
    } else if bytes.starts_with(b"version https://git-lfs") {
        "it is a Git LFS pointer; run `git lfs pull` to get the real file".into()
    } else {
        format!("it starts with \"{}\"", bytes[..bytes.len().min(16)].escape_ascii())
    }
}

/// Formats a JSON string without its quotes, and any other value as JSON.
pub(crate) fn unquoted(value: &serde_json::Value) -> String {
    match value.as_str() {
        Some(text) => text.to_owned(),
        None => value.to_string(),
    }
}

// Text that is streamed.

/// Finds the longest suffix of `text` that is a proper prefix of `word`, and returns the offset at which it starts. If
/// there is none, it returns the length of `text`.
///
/// A stream of generated text must hold that suffix back, since the next tokens may complete a stop string or a tag.
pub(crate) fn partial_match_start(text: &str, word: &str) -> usize {
    let earliest = (text.len() + 1).saturating_sub(word.len());
    for start in earliest..text.len() {
        if word.as_bytes().starts_with(&text.as_bytes()[start..]) && text.is_char_boundary(start) {
            return start;
        }
    }
    text.len()
}

/// Removes the first `len` bytes of `text`, and returns them.
pub(crate) fn take_start(text: &mut String, len: usize) -> String {
    text.drain(..len).collect()
}
