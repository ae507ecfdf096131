//! Reads and writes the GGUF metadata keys that begin with the architecture's name, such as `llama.block_count`.
//!
//! Callers give a key without that prefix. [`Keys`] reads the keys of a model that is being opened, and bounds the
//! sizes in them, since the file is untrusted. [`KeyWriter`] writes the keys of a checkpoint that is being converted.

use crate::gguf::{FromValue, Metadata, Value};

/// The largest width or count that a file may give. It is far above those of any real model, and low enough that
/// nothing computed from a size can overflow.
const MAX_SIZE: usize = 1 << 24;
/// The most layers that a model may have. [`KeyWriter::check_len`] holds head sizes to the same limit.
const MAX_LAYERS: usize = 4096;

/// A typed reader of the keys `<architecture>.<key>`. Its errors give the key's full name.
pub(crate) struct Keys<'a> {
    metadata: &'a Metadata,
    /// The value of `general.architecture`.
    pub architecture: String,
}

impl<'a> Keys<'a> {
    /// Makes a reader, or fails if the metadata names no architecture.
    pub fn new(metadata: &'a Metadata) -> Result<Self, String> {
        Ok(Self {
            metadata,
            architecture: metadata.architecture()?,
        })
    }

    /// Returns `key` with the architecture's prefix, as it stands in the file.
    pub fn full_name(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    /// Reads a key that may be absent. A value of the wrong type is an error.
    pub fn optional<T: FromValue>(&self, key: &str) -> Result<Option<T>, String> {
        self.metadata.optional(&self.full_name(key))
    }

    /// Reads a key that must be present.
    pub fn required<T: FromValue>(&self, key: &str) -> Result<T, String> {
        self.metadata.required(&self.full_name(key))
    }

    /// Returns `size`, which came from `key`, if it is between 1 and `max`.
    fn check_range(&self, key: &str, size: usize, max: usize) -> Result<usize, String> {
        if (1..=max).contains(&size) {
            Ok(size)
        } else {
            Err(format!("{} is {size}, not from 1 to {max}", self.full_name(key)))
        }
    }

    /// Returns `size`, a width or count that came from `key`, if it is between 1 and [`MAX_SIZE`].
    pub fn check_size(&self, key: &str, size: usize) -> Result<usize, String> {
        self.check_range(key, size, MAX_SIZE)
    }

    /// Reads and checks a width or count that must be present.
    pub fn size(&self, key: &str) -> Result<usize, String> {
        self.check_size(key, self.required(key)?)
    }

    /// Reads a width or count, or takes `default` if the key is absent. Either value is checked.
    pub fn size_or(&self, key: &str, default: usize) -> Result<usize, String> {
        self.check_size(key, self.optional(key)?.unwrap_or(default))
    }

    /// Reads a float, or takes `default` if the key is absent. Either value must be positive and finite.
    pub fn positive_or(&self, key: &str, default: f32) -> Result<f32, String> {
        let number = self.optional(key)?.unwrap_or(default);
        if number > 0.0 && number.is_finite() {
            Ok(number)
        } else {
            Err(format!("{} is {number}, not a positive number", self.full_name(key)))
        }
    }

    /// Reads and checks `block_count`, the number of layers in the file.
    pub fn layer_count(&self) -> Result<usize, String> {
        self.check_range("block_count", self.required("block_count")?, MAX_LAYERS)
    }

    /// Reads a value for each layer, from a key that holds either an array of them or one value for all layers.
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

    /// Reads a value for each layer as [`Self::per_layer`] does, from a key that must be present.
    pub fn required_per_layer<T: FromValue + Clone>(&self, key: &str) -> Result<Vec<T>, String> {
        self.per_layer(key)?
            .ok_or_else(|| format!("key {} is missing", self.full_name(key)))
    }
}

/// A writer of the keys `<architecture>.<key>`, which also collects the tensors and notes that converting a
/// config.json gives rise to.
pub(crate) struct KeyWriter<'a> {
    pub metadata: &'a mut Metadata,
    /// The value of `general.architecture`.
    pub architecture: &'static str,
    /// Tensors to add to the model, for a type of RoPE scaling that GGUF has no keys for. Each entry is a tensor's name
    /// without `.weight`, and one divisor of the angle for each rotated pair of dimensions.
    pub rope_tensors: Vec<(&'static str, Vec<f32>)>,
    /// Messages for the user about settings that could not be converted exactly.
    pub notes: Vec<String>,
}

impl<'a> KeyWriter<'a> {
    pub fn new(metadata: &'a mut Metadata, architecture: &'static str) -> Self {
        Self {
            metadata,
            architecture,
            rope_tensors: Vec::new(),
            notes: Vec::new(),
        }
    }

    /// Sets a key, and moves it to the end of the metadata.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.set(format!("{}.{key}", self.architecture), value);
    }

    pub fn set_if_some(&mut self, key: &str, value: Option<impl Into<Value>>) {
        if let Some(value) = value {
            self.set(key, value);
        }
    }

    /// Sets a key, which keeps its place in the metadata if it has one.
    pub fn replace(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.replace(format!("{}.{key}", self.architecture), value);
    }

    pub fn remove(&mut self, key: &str) {
        self.metadata.remove(&format!("{}.{key}", self.architecture));
    }

    /// Adds the `rope_freqs` tensor, which holds a divisor of the RoPE angle for each rotated pair of dimensions.
    pub fn set_rope_divisors(&mut self, divisors: Vec<f32>) {
        self.rope_tensors.push(("rope_freqs", divisors));
    }

    /// Returns `len`, a head size or layer count from config.json, if it is small enough to allocate an array by.
    /// Conversion builds such arrays before [`Keys`] has checked any size. The error calls the value `name`.
    pub fn check_len(name: &str, len: u32) -> Result<u32, String> {
        if len as usize <= MAX_LAYERS {
            Ok(len)
        } else {
            Err(format!("{name} is {len}, above the limit of {MAX_LAYERS}"))
        }
    }
}
