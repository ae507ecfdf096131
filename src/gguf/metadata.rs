//! A file's keys and values.

use indexmap::IndexMap;

use super::value::{Array, FromValue, Value};

/// Keys and their values, in the order of the file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata(IndexMap<String, Value>);

impl Metadata {
    /// The value of `key`.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    /// All keys and values, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// Sets `key` and moves it to the end, as llama.cpp does.
    pub(crate) fn set(&mut self, key: impl Into<String>, value: impl Into<Value>) {
        let key = key.into();
        self.remove(&key);
        self.0.insert(key, value.into());
    }

    /// Sets `key`, which keeps its place if it has one.
    pub(crate) fn replace(&mut self, key: impl Into<String>, value: impl Into<Value>) {
        self.0.insert(key.into(), value.into());
    }

    pub(crate) fn remove(&mut self, key: &str) -> Option<Value> {
        self.0.shift_remove(key)
    }

    /// The value of `key` if it is there. One of the wrong type is an error.
    pub(crate) fn optional<T: FromValue>(&self, key: &str) -> Result<Option<T>, String> {
        let Some(value) = self.get(key) else { return Ok(None) };
        let wrong = || {
            format!(
                "key {key} must be {}, but is the {} {value:.40}",
                T::expected(),
                value.value_type().name()
            )
        };
        T::from_value(value).map(Some).ok_or_else(wrong)
    }

    pub(crate) fn required<T: FromValue>(&self, key: &str) -> Result<T, String> {
        self.optional(key)?.ok_or_else(|| format!("key {key} is missing"))
    }

    /// The vocabulary as it is stored.
    pub(crate) fn tokens(&self) -> Option<&Array> {
        match self.get("tokenizer.ggml.tokens")? {
            Value::Array(tokens) => Some(tokens),
            _ => None,
        }
    }

    pub(crate) fn architecture(&self) -> Result<String, String> {
        self.required("general.architecture")
    }
}
