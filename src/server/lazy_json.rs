//! JSON whose text is made piece by piece, as the client takes it. As a tree in memory, a response with `logprobs` or
//! with the pieces of tokens would take hundreds of bytes for each entry.

use std::iter::once;

use serde_json::Value as Json;

/// A long string is escaped this many bytes at a time.
const STRING_PIECE: usize = 4096;

pub(super) type Pieces = Box<dyn Iterator<Item = String> + Send>;

pub(super) struct LazyJson(pub Pieces);

/// Puts `pieces` between two fixed texts.
pub(super) fn between(opening: &str, pieces: impl Iterator<Item = String> + Send + 'static, closing: &str) -> Pieces {
    Box::new(once(opening.into()).chain(pieces).chain(once(closing.into())))
}

impl From<Json> for LazyJson {
    fn from(value: Json) -> Self {
        Self(Box::new(once(value.to_string())))
    }
}

impl LazyJson {
    pub fn string(text: String) -> Self {
        let mut start = 0;
        let pieces = std::iter::from_fn(move || {
            if start == text.len() {
                return None;
            }
            let end = text.floor_char_boundary(start + STRING_PIECE);
            let quoted = Json::from(&text[start..end]).to_string();
            start = end;
            Some(quoted[1..quoted.len() - 1].into())
        });
        Self(between("\"", pieces, "\""))
    }

    pub fn array(items: impl Iterator<Item = impl Into<Self>> + Send + 'static) -> Self {
        let pieces = items.enumerate().flat_map(|(index, item)| {
            let comma = (index > 0).then(|| ",".to_owned());
            comma.into_iter().chain(item.into().0)
        });
        Self(between("[", pieces, "]"))
    }

    /// An object with the members of the object `fixed`, and then those of `lazy`.
    pub fn object(fixed: Json, lazy: Vec<(&'static str, Self)>) -> Self {
        let mut opening = fixed.to_string();
        opening.pop();
        let has_fixed = opening != "{";
        let pieces = lazy.into_iter().enumerate().flat_map(move |(index, (name, value))| {
            let comma = if has_fixed || index > 0 { "," } else { "" };
            once(format!("{comma}\"{name}\":")).chain(value.0)
        });
        Self(between(&opening, pieces, "}"))
    }

    /// Keeps `guard` until the text has been taken or dropped.
    pub fn holding(self, guard: impl Send + 'static) -> Self {
        Self(Box::new(self.0.inspect(move |_| {
            let _held = &guard;
        })))
    }
}

#[cfg(test)]
#[test]
fn the_text_is_that_of_serde_json() {
    use serde_json::json;

    let long = "a\"é\n🙂".repeat(STRING_PIECE);
    let list = |items: Vec<Json>| LazyJson::array(items.into_iter());
    let inner = vec![("none", list(vec![])), ("two", list(vec![json!(1), json!({})]))];
    let members = vec![
        ("long", LazyJson::string(long.clone())),
        ("inner", LazyJson::object(json!({}), inner)),
    ];
    let text: String = LazyJson::object(json!({"n": 1}), members).0.collect();
    let expected = json!({"n": 1, "long": long, "inner": {"none": [], "two": [1, {}]}});
    assert_eq!(text, expected.to_string());
}
