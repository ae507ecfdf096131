//! JSON that is serialized lazily, piece by piece, as the client reads the response.
//!
//! As a `serde_json::Value`, a response with `logprobs` or with the pieces of tokens would take hundreds of bytes of
//! memory for each entry. So handlers describe the long parts of a response as iterators, and `response.rs` pulls the
//! text from them.

use std::iter::once;

use serde_json::{Value as Json, json};

/// A long string is escaped this many bytes at a time.
const STRING_PIECE_BYTES: usize = 4096;

/// A text that is produced on demand. It is the concatenation of the iterator's strings.
pub(super) type LazyText = Box<dyn Iterator<Item = String> + Send>;

/// One JSON value, whose text is produced on demand.
pub(super) struct LazyJson(LazyText);

/// Returns the text of `pieces`, with `prefix` before it and `suffix` after it.
pub(super) fn surround(prefix: &str, pieces: impl Iterator<Item = String> + Send + 'static, suffix: &str) -> LazyText {
    Box::new(once(prefix.into()).chain(pieces).chain(once(suffix.into())))
}

/// Serializes a small value at once.
impl From<Json> for LazyJson {
    fn from(value: Json) -> Self {
        Self(Box::new(once(value.to_string())))
    }
}

impl LazyJson {
    /// Makes a JSON string. It is escaped in pieces, so no escaped copy of the whole text is ever in memory.
    pub fn string(text: String) -> Self {
        let mut start = 0;
        let pieces = std::iter::from_fn(move || {
            if start == text.len() {
                return None;
            }
            let end = text.floor_char_boundary(start + STRING_PIECE_BYTES);
            let quoted = Json::from(&text[start..end]).to_string();
            start = end;
            let without_quotes = &quoted[1..quoted.len() - 1];
            Some(without_quotes.into())
        });
        Self(surround("\"", pieces, "\""))
    }

    /// Makes an array. Each item is taken from `items` only when its text is needed.
    pub fn array(items: impl Iterator<Item = impl Into<Self>> + Send + 'static) -> Self {
        let pieces = items.enumerate().flat_map(|(index, item)| {
            let separator = if index > 0 { "," } else { "" };
            once(separator.to_owned()).chain(item.into().0)
        });
        Self(surround("[", pieces, "]"))
    }

    /// Makes an object of `members`, whose names must need no escaping.
    pub fn object(members: Vec<(&'static str, Self)>) -> Self {
        Self::extend_object(json!({}), members)
    }

    /// Makes an object with the members of the object `base`, followed by `members`, whose names must need no escaping.
    pub fn extend_object(base: Json, members: Vec<(&'static str, Self)>) -> Self {
        // The text of `base` is left open by removing its closing brace.
        let mut opening = base.to_string();
        opening.pop();
        let base_has_members = opening != "{";
        let pieces = members.into_iter().enumerate().flat_map(move |(index, (name, value))| {
            let separator = if base_has_members || index > 0 { "," } else { "" };
            once(format!("{separator}\"{name}\":")).chain(value.0)
        });
        Self(surround(&opening, pieces, "}"))
    }

    /// Keeps `guard`, such as a memory reservation, alive until the text has been sent or dropped.
    pub fn holding(self, guard: impl Send + 'static) -> Self {
        let mut text = self.0;
        Self(Box::new(std::iter::from_fn(move || {
            // Mentioning the guard moves it into this closure.
            let _guard = &guard;
            text.next()
        })))
    }

    pub fn into_text(self) -> LazyText {
        self.0
    }
}

#[cfg(test)]
#[test]
fn the_text_is_that_of_serde_json() {
    let long = "a\"é\n🙂".repeat(STRING_PIECE_BYTES);
    let array = |items: Vec<Json>| LazyJson::array(items.into_iter());
    let inner = vec![("none", array(vec![])), ("two", array(vec![json!(1), json!({})]))];
    let members = vec![
        ("long", LazyJson::string(long.clone())),
        ("inner", LazyJson::object(inner)),
    ];
    let text: String = LazyJson::extend_object(json!({"n": 1}), members).into_text().collect();
    let expected = json!({"n": 1, "long": long, "inner": {"none": [], "two": [1, {}]}});
    assert_eq!(text, expected.to_string());
}
