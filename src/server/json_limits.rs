//! Parses the JSON of a request within limits on its number of values, and estimates the memory of parsed JSON.
//!
//! A parsed value takes up to a hundred times the memory of its text, so a limit on the size of the body is not enough.
//! The values are therefore counted in the text, before it is parsed. serde_json itself limits how deeply they nest.

use serde_json::{Map, Value as Json};

/// The most objects and arrays in a request.
const MAX_CONTAINERS: usize = 1 << 15;
/// The most values in a request, objects and arrays included.
pub(super) const MAX_VALUES: usize = 1 << 17;
/// The limit on values for the routes that take token ids, which leaves room for 2²⁰ of those as well.
pub(super) const MAX_VALUES_WITH_TOKENS: usize = MAX_VALUES + (1 << 20);

/// A JSON parser whose limits apply to the sum of all the texts that it is given.
pub(super) struct LimitedParser {
    max_values: usize,
    /// The commas seen so far, outside strings.
    commas: usize,
    /// The objects and arrays seen so far.
    containers: usize,
}

impl LimitedParser {
    pub fn new(max_values: usize) -> Self {
        Self {
            max_values,
            commas: 0,
            containers: 0,
        }
    }

    /// Adds the values in `text` to the counts, and fails as soon as they are over a limit.
    ///
    /// Each value but the outermost either follows a comma or is the first in its container. So the commas and the
    /// containers together bound the number of values.
    fn count_values(&mut self, text: &[u8]) -> Result<(), String> {
        let mut is_in_string = false;
        let mut bytes = text.iter();
        while let Some(byte) = bytes.next() {
            match byte {
                b'"' => is_in_string = !is_in_string,
                b'\\' => {
                    // The escaped character is skipped, since it may be a quote.
                    bytes.next();
                }
                b',' if !is_in_string => self.commas += 1,
                b'{' | b'[' if !is_in_string => self.containers += 1,
                _ => continue,
            }
            if self.containers > MAX_CONTAINERS {
                return Err(format!("is over the limit of {MAX_CONTAINERS} objects and arrays"));
            }
            if self.commas + self.containers > self.max_values {
                return Err(format!("is over the limit of {} values", self.max_values));
            }
        }
        Ok(())
    }

    /// Parses `text` as a JSON object. The error lacks a subject, such as "the body", which the caller puts before it.
    pub fn parse_object(&mut self, text: &[u8]) -> Result<Map<String, Json>, String> {
        self.count_values(text)?;
        serde_json::from_slice(text).map_err(|error| format!("is not a JSON object in UTF-8: {error}"))
    }
}

/// Estimates the heap memory that `value` holds, in bytes, for the server's memory budget.
pub(super) fn estimated_heap_bytes(value: &Json) -> usize {
    /// The allocator's bookkeeping and padding for one string.
    const STRING_OVERHEAD: usize = 16;
    /// An object stores a hash beside each key and value.
    const MEMBER_BYTES: usize = size_of::<(u64, String, Json)>();
    // A container starts with room for four items, and grows by doubling.
    let capacity = |len: usize| len.next_power_of_two().max(4);
    match value {
        Json::String(text) => text.len() + STRING_OVERHEAD,
        Json::Array(items) => {
            let nested: usize = items.iter().map(estimated_heap_bytes).sum();
            capacity(items.len()) * size_of::<Json>() + nested
        }
        Json::Object(members) => {
            let nested: usize = members
                .iter()
                .map(|(name, value)| name.len() + STRING_OVERHEAD + estimated_heap_bytes(value))
                .sum();
            capacity(members.len()) * MEMBER_BYTES + nested
        }
        Json::Null | Json::Bool(_) | Json::Number(_) => 0,
    }
}
