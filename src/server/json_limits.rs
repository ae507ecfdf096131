//! Limits on the JSON of a request. A parsed value takes up to a hundred times the memory of its text, so values are
//! counted in the text first. serde_json itself limits their depth.

use serde_json::{Map, Value as Json};

const MAX_CONTAINERS: usize = 1 << 15;
pub(super) const MAX_VALUES: usize = 1 << 17;
/// The routes that take token ids have room for 2²⁰ of them as well.
pub(super) const MAX_VALUES_WITH_TOKENS: usize = MAX_VALUES + (1 << 20);

/// Parses texts that share one allowance.
pub(super) struct LimitedParser {
    max_values: usize,
    values: usize,
    containers: usize,
}

impl LimitedParser {
    pub fn new(max_values: usize) -> Self {
        Self {
            max_values,
            values: 0,
            containers: 0,
        }
    }

    /// Each value but the outermost comes after a comma, or is the first in its container.
    fn count(&mut self, text: &[u8]) -> Result<(), String> {
        let mut is_in_string = false;
        let mut bytes = text.iter();
        while let Some(byte) = bytes.next() {
            match byte {
                b'"' => is_in_string = !is_in_string,
                b'\\' => _ = bytes.next(),
                b',' if !is_in_string => self.values += 1,
                b'{' | b'[' if !is_in_string => self.containers += 1,
                _ => continue,
            }
            if self.containers > MAX_CONTAINERS {
                return Err(format!("is over the limit of {MAX_CONTAINERS} objects and arrays"));
            }
            if self.values + self.containers > self.max_values {
                return Err(format!("is over the limit of {} values", self.max_values));
            }
        }
        Ok(())
    }

    /// The error completes a sentence whose subject is the text.
    pub fn parse_object(&mut self, text: &[u8]) -> Result<Map<String, Json>, String> {
        self.count(text)?;
        serde_json::from_slice(text).map_err(|error| format!("is not a JSON object in UTF-8: {error}"))
    }
}

/// An estimate of the memory that `value` takes.
pub(super) fn bytes_in_memory(value: &Json) -> usize {
    // A container grows by doubling, from room for four.
    let slots = |len: usize| len.next_power_of_two().max(4);
    match value {
        Json::String(text) => text.len() + 16,
        Json::Array(items) => slots(items.len()) * size_of::<Json>() + items.iter().map(bytes_in_memory).sum::<usize>(),
        Json::Object(members) => {
            let inside = members
                .iter()
                .map(|(name, value)| name.len() + 16 + bytes_in_memory(value));
            slots(members.len()) * size_of::<(u64, String, Json)>() + inside.sum::<usize>()
        }
        _ => 0,
    }
}
