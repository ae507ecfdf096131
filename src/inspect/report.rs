//! What a model holds, with the members of `gguf-dump --json` and a summary.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use regex::Regex;
use serde::Serialize;
use serde::ser::SerializeMap;

use super::{Contents, Summary};
use crate::common::error::{Error, Result};
use crate::common::json;
use crate::common::progress::Progress;
use crate::gguf::{TensorType, Value};
use crate::source::{Needs, SourceOptions};

/// The options of [`inspect`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct InspectOptions {
    /// How the model is opened. Only its headers are fetched, whatever this asks for.
    pub source: SourceOptions,
    /// The context to give the memory for; 0 is the model's own. By default that, up to 8,192.
    pub context: Option<usize>,
    /// A regular expression. Only the keys and tensors whose names match it are listed.
    pub filter: Option<String>,
    /// Lists no tensors.
    pub no_tensors: bool,
    /// Puts the elements of arrays in the report's JSON, which can make it megabytes long.
    pub array_values: bool,
}

/// The headers of a model. For a checkpoint, they are the ones that converting it would write.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct InspectReport {
    /// The model, as it was named.
    #[serde(serialize_with = "json::path")]
    pub filename: PathBuf,
    /// Always `LITTLE`.
    pub endian: &'static str,
    /// What a person wants to know first.
    pub summary: Summary,
    /// The keys in the file's order. As in gguf-dump, three numbers of the header come first, as `GGUF.version` and so on.
    pub metadata: IndexMap<String, KeyEntry>,
    /// The tensors of all shards, by name.
    pub tensors: IndexMap<String, TensorEntry>,
}

/// A metadata value, and where the file has it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KeyEntry {
    /// Its position among all entries, counted before any filter.
    pub index: usize,
    /// Where its key starts in the file.
    pub offset: usize,
    /// The value.
    pub value: Value,
    shows_elements: bool,
}

/// A tensor's record.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorEntry {
    /// Its position among all tensors, counted before any filter.
    pub index: usize,
    /// Its sizes, with the length of a row first.
    pub shape: Vec<usize>,
    /// Its type.
    #[serde(rename = "type", serialize_with = "json::displayed")]
    pub tensor_type: TensorType,
    /// Where its record starts in its file.
    pub offset: usize,
    /// Where its data starts in its file.
    pub data_offset: u64,
    /// The size of its data.
    pub bytes: u64,
}

const HEADER_NUMBERS: usize = 3;

impl Serialize for KeyEntry {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut members = serializer.serialize_map(None)?;
        members.serialize_entry("index", &self.index)?;
        members.serialize_entry("type", self.value.type_name())?;
        members.serialize_entry("offset", &self.offset)?;
        if let Value::Array(array) = &self.value {
            let types: &[&str] = if array.is_empty() { &[] } else { &[array.element.name()] };
            members.serialize_entry("array_types", types)?;
            members.serialize_entry("length", &array.len())?;
        }
        if self.shows_elements || !matches!(self.value, Value::Array(_)) {
            members.serialize_entry("value", &self.value)?;
        }
        members.end()
    }
}

impl InspectReport {
    /// The model's own keys and values, without the numbers of the header.
    pub fn keys(&self) -> impl Iterator<Item = (&str, &Value)> {
        let own = self.metadata.iter().filter(|(_, entry)| entry.index >= HEADER_NUMBERS);
        own.map(|(key, entry)| (key.as_str(), &entry.value))
    }

    /// The value of `key`, or an error that names the file.
    pub fn value(&self, key: &str) -> Result<&Value> {
        match self.keys().find(|(own, _)| *own == key) {
            Some((_, value)) => Ok(value),
            None => Err(Error::file(&self.filename, format!("it has no key {key}"))),
        }
    }

    pub(crate) fn new(contents: &Contents, filter: Option<&Regex>, options: &InspectOptions) -> Self {
        let is_wanted = |name: &str| filter.is_none_or(|filter| filter.is_match(name));
        let first = contents.first();
        let header: [_; HEADER_NUMBERS] = [
            ("GGUF.version", Value::U32(first.version), 4),
            ("GGUF.tensor_count", Value::U64(first.tensors.len() as u64), 8),
            ("GGUF.kv_count", Value::U64(first.key_offsets.len() as u64), 16),
        ];
        let keys = first.metadata.iter().zip(&first.key_offsets);
        let keys = keys.map(|((key, value), &offset)| (key, value.clone(), offset));
        let mut metadata = IndexMap::new();
        for (index, (key, value, offset)) in header.into_iter().chain(keys).enumerate() {
            if is_wanted(key) {
                let entry = KeyEntry {
                    index,
                    offset,
                    value,
                    shows_elements: options.array_values,
                };
                metadata.insert(key.to_owned(), entry);
            }
        }
        let mut tensors = IndexMap::new();
        for (index, tensor) in contents.tensors().enumerate() {
            if !options.no_tensors && is_wanted(&tensor.name) {
                let entry = TensorEntry {
                    index,
                    shape: tensor.shape.clone(),
                    tensor_type: tensor.ty,
                    offset: tensor.record_offset,
                    data_offset: tensor.offset,
                    bytes: tensor.byte_len,
                };
                tensors.insert(tensor.name.clone(), entry);
            }
        }
        Self {
            filename: contents.path.clone(),
            endian: "LITTLE",
            summary: Summary::new(contents, options.context),
            metadata,
            tensors,
        }
    }
}

/// Describes a GGUF file, a checkpoint or a Hub name from its headers alone. It copes with a file that is not whole.
pub fn inspect(path: impl AsRef<Path>, options: &InspectOptions, progress: &dyn Progress) -> Result<InspectReport> {
    let filter = options.filter.as_deref().map(Regex::new).transpose();
    let filter = filter.map_err(|error| Error::Request(error.to_string()))?;
    let opening = SourceOptions {
        needs: Needs::Headers,
        // The headers are worth showing even if the token ids would be wrong.
        allow_tokenizer_mismatch: true,
        ..options.source.clone()
    };
    let contents = Contents::open(path.as_ref(), &opening, progress)?;
    Ok(InspectReport::new(&contents, filter.as_ref(), options))
}
