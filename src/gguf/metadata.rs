//! The metadata of a GGUF file: an ordered map from keys, such as `general.architecture`, to typed values.
//!
//! The reader fills it from a file, the converter builds it from a checkpoint, and the writer encodes it. The order of
//! the keys is kept, because a file's bytes must equal those that llama.cpp's tools would write.

use indexmap::IndexMap;

use super::value::{Array, FromValue, Value};

/// The keys of a GGUF file and their values, in the order of the file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata(IndexMap<String, Value>);

impl Metadata {
    /// Returns the value of `key`, if the key is present.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    /// Iterates over all keys and values, in the order of the file.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// Sets `key` and moves it to the end, as llama.cpp does.
    pub(crate) fn set(&mut self, key: impl Into<String>, value: impl Into<Value>) {
        let key = key.into();
        self.remove(&key);
        self.0.insert(key, value.into());
    }

    /// Sets `key` without moving it. A new key goes at the end.
    pub(crate) fn replace(&mut self, key: impl Into<String>, value: impl Into<Value>) {
        self.0.insert(key.into(), value.into());
    }

    /// Removes `key` and returns its value. The other keys keep their order.
    pub(crate) fn remove(&mut self, key: &str) -> Option<Value> {
        self.0.shift_remove(key)
    }

    /// Reads the value of `key` as a `T`, or returns `None` if the key is absent. A value of the wrong type is an
    /// error.
    pub(crate) fn optional<T: FromValue>(&self, key: &str) -> Result<Option<T>, String> {
        let Some(value) = self.get(key) else { return Ok(None) };
        match T::from_value(value) {
            Some(converted) => Ok(Some(converted)),
            None => Err(format!(
                "key {key} must be {}, but is the {} {value:.40}",
                T::expected(),
                value.value_type().name()
            )),
        }
    }

    /// Reads the value of `key` as a `T`. A missing key is an error, and so is a value of the wrong type.
    pub(crate) fn required<T: FromValue>(&self, key: &str) -> Result<T, String> {
        self.optional(key)?.ok_or_else(|| format!("key {key} is missing"))
    }

    /// Returns the array of the vocabulary's tokens, without decoding it.
    pub(crate) fn tokens(&self) -> Option<&Array> {
        match self.get("tokenizer.ggml.tokens")? {
            Value::Array(tokens) => Some(tokens),
            _ => None,
        }
    }

    /// Reads `general.architecture`, which names the model's family.
    pub(crate) fn architecture(&self) -> Result<String, String> {
        self.required("general.architecture")
    }
}
