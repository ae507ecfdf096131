//! The metadata keys that begin with a family's name.

use crate::gguf::{FromValue, Metadata, Value};

/// Far above any real model, and low enough that nothing computed from a size can overflow.
const MAX_SIZE: usize = 1 << 24;
const MAX_LAYERS: usize = 4096;

/// Reads `<architecture>.<key>`.
pub(crate) struct Keys<'a> {
    metadata: &'a Metadata,
    pub architecture: String,
}

impl<'a> Keys<'a> {
    pub fn new(metadata: &'a Metadata) -> Result<Self, String> {
        Ok(Self {
            metadata,
            architecture: metadata.architecture()?,
        })
    }

    pub fn full_name(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub fn optional<T: FromValue>(&self, key: &str) -> Result<Option<T>, String> {
        self.metadata.optional(&self.full_name(key))
    }

    pub fn required<T: FromValue>(&self, key: &str) -> Result<T, String> {
        self.metadata.required(&self.full_name(key))
    }

    fn within(&self, key: &str, size: usize, max: usize) -> Result<usize, String> {
        if (1..=max).contains(&size) {
            Ok(size)
        } else {
            Err(format!("{} is {size}, not from 1 to {max}", self.full_name(key)))
        }
    }

    /// Checks a count or width that came from `key`.
    pub fn plausible(&self, key: &str, size: usize) -> Result<usize, String> {
        self.within(key, size, MAX_SIZE)
    }

    pub fn size(&self, key: &str) -> Result<usize, String> {
        self.plausible(key, self.required(key)?)
    }

    pub fn size_or(&self, key: &str, default: usize) -> Result<usize, String> {
        self.plausible(key, self.optional(key)?.unwrap_or(default))
    }

    pub fn positive_or(&self, key: &str, default: f32) -> Result<f32, String> {
        match self.optional(key)?.unwrap_or(default) {
            number if number > 0.0 && number.is_finite() => Ok(number),
            other => Err(format!("{} is {other}, not a positive number", self.full_name(key))),
        }
    }

    pub fn layer_count(&self) -> Result<usize, String> {
        self.within("block_count", self.required("block_count")?, MAX_LAYERS)
    }

    /// A key that holds one value for all layers, or an array with one for each.
    pub fn per_layer<T: FromValue + Clone>(&self, key: &str) -> Result<Option<Vec<T>>, String> {
        let layers = self.layer_count()?;
        match self.metadata.get(&self.full_name(key)) {
            Some(Value::Array(array)) if array.len() == layers => self.optional(key),
            Some(Value::Array(array)) => Err(format!(
                "{} has {} entries for {layers} layers",
                self.full_name(key),
                array.len()
            )),
            _ => Ok(self.optional(key)?.map(|value| vec![value; layers])),
        }
    }

    pub fn required_per_layer<T: FromValue + Clone>(&self, key: &str) -> Result<Vec<T>, String> {
        self.per_layer(key)?
            .ok_or_else(|| format!("key {} is missing", self.full_name(key)))
    }
}

/// Writes `<architecture>.<key>`.
pub(crate) struct NewKeys<'a> {
    pub metadata: &'a mut Metadata,
    pub architecture: &'static str,
    /// By stem: the divisors of the angles, for a type of RoPE that has no keys.
    pub rope_tensors: Vec<(&'static str, Vec<f32>)>,
    /// What the user should know of how a setting was carried.
    pub notes: Vec<String>,
}

impl NewKeys<'_> {
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.set(format!("{}.{key}", self.architecture), value);
    }

    pub fn set_if_some(&mut self, key: &str, value: Option<impl Into<Value>>) {
        if let Some(value) = value {
            self.set(key, value);
        }
    }

    pub fn remove(&mut self, key: &str) {
        self.metadata.remove(&format!("{}.{key}", self.architecture));
    }

    pub fn set_rope_divisors(&mut self, divisors: Vec<f32>) {
        self.rope_tensors.push(("rope_freqs", divisors));
    }

    /// The head size or layer count of a config.json that is not yet checked, as the length of something to allocate.
    pub fn bounded(what: &str, len: u32) -> Result<u32, String> {
        if len as usize <= MAX_LAYERS {
            Ok(len)
        } else {
            Err(format!("{what} is {len}, above the limit of {MAX_LAYERS}"))
        }
    }
}
