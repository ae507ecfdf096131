//! Implements `ggmill inspect`, which lists a model's metadata and tensors from its headers alone.
//!
//! The report's JSON has the members that llama.cpp's `gguf-dump --json` prints, and adds a [`Summary`].

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use regex::Regex;
use serde::Serialize;
use serde::ser::SerializeMap;

use super::{ModelHeaders, ProjectorFit, Summary};
use crate::common::error::{Error, Result};
use crate::common::json;
use crate::common::progress::Progress;
use crate::gguf::{Gguf, TensorType, Value};
use crate::source::{Needs, SourceOptions};

/// The options of [`inspect`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct InspectOptions {
    /// The options for opening the model. Only its headers are fetched, whatever these ask for.
    pub source: SourceOptions,
    /// The context length, in tokens, for the memory estimate. 0 means the model's training context. The default is the
    /// training context, capped at 8,192.
    pub context: Option<usize>,
    /// A regular expression. Only the keys and tensors whose names match it are listed.
    pub filter: Option<String>,
    /// Leaves the list of tensors empty.
    pub no_tensors: bool,
    /// Puts the elements of arrays in the report's JSON, which can make it megabytes long.
    pub array_values: bool,
    /// A projector, of which the report then says whether it fits the model.
    pub mmproj: Option<PathBuf>,
}

/// The headers of a model. For a checkpoint, they are the ones that converting it would write.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct InspectReport {
    /// The model's path or Hub name, as the caller gave it.
    #[serde(serialize_with = "json::path")]
    pub filename: PathBuf,
    /// The byte order of the file, which is always `LITTLE`.
    pub endian: &'static str,
    /// An overview of the whole model, which the filter does not affect.
    pub summary: Summary,
    /// Whether the projector that the options name fits the model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mmproj: Option<ProjectorFit>,
    /// The metadata, in the file's order. As in gguf-dump, it starts with three fields of the fixed header, under the
    /// keys `GGUF.version`, `GGUF.tensor_count` and `GGUF.kv_count`.
    pub metadata: IndexMap<String, KeyEntry>,
    /// The tensors of all shards, by name.
    pub tensors: IndexMap<String, TensorEntry>,
}

/// A metadata value and its location in the file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KeyEntry {
    /// The entry's position among all entries, counted before any filter is applied.
    pub index: usize,
    /// The byte offset in the file at which the entry's key starts.
    pub offset: usize,
    /// The value, with its GGUF type.
    pub value: Value,
    /// Whether the JSON form includes the elements, if the value is an array.
    includes_array_elements: bool,
}

/// The description of one tensor in a GGUF header.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorEntry {
    /// The tensor's position among all tensors, counted before any filter is applied.
    pub index: usize,
    /// The tensor's dimensions in GGUF's order, with the length of a row first.
    pub shape: Vec<usize>,
    /// The type in which the tensor is stored.
    #[serde(rename = "type", serialize_with = "json::displayed")]
    pub tensor_type: TensorType,
    /// The byte offset of the tensor's record in the header of its shard.
    pub offset: usize,
    /// The byte offset of the tensor's data, from the start of its shard.
    pub data_offset: u64,
    /// The size of the tensor's data.
    pub bytes: u64,
}

/// The number of fields of the fixed header that are listed as metadata, before the file's own keys.
const FIXED_FIELD_COUNT: usize = 3;
// The fixed header starts with a magic number of four bytes. These are the byte offsets of the fields after it.
const VERSION_OFFSET: usize = 4;
const TENSOR_COUNT_OFFSET: usize = 8;
const KV_COUNT_OFFSET: usize = 16;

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
        if self.includes_array_elements || !matches!(self.value, Value::Array(_)) {
            members.serialize_entry("value", &self.value)?;
        }
        members.end()
    }
}

impl InspectReport {
    /// Iterates over the model's own keys and values, without the three `GGUF.*` fields of the fixed header.
    pub fn keys(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.metadata
            .iter()
            .filter(|(_, entry)| entry.index >= FIXED_FIELD_COUNT)
            .map(|(key, entry)| (key.as_str(), &entry.value))
    }

    /// Returns the value of `key`, or an error that names the file if the report has no such key.
    pub fn value(&self, key: &str) -> Result<&Value> {
        match self.keys().find(|(name, _)| *name == key) {
            Some((_, value)) => Ok(value),
            None => Err(Error::file(&self.filename, format!("it has no key {key}"))),
        }
    }

    /// Builds the report from a model's headers. `filter` is the compiled form of `options.filter`.
    pub(crate) fn new(headers: &ModelHeaders, filter: Option<&Regex>, options: &InspectOptions) -> Self {
        let tensors = if options.no_tensors {
            IndexMap::new()
        } else {
            list_tensors(headers, filter)
        };
        Self {
            filename: headers.path.clone(),
            endian: "LITTLE",
            summary: Summary::new(headers, options.context),
            mmproj: None,
            metadata: list_metadata(headers.first(), filter, options.array_values),
            tensors,
        }
    }
}

fn passes_filter(name: &str, filter: Option<&Regex>) -> bool {
    filter.is_none_or(|filter| filter.is_match(name))
}

/// Lists the fields of the fixed header and then the keys of `gguf`, leaving out those that do not match `filter`.
fn list_metadata(gguf: &Gguf, filter: Option<&Regex>, includes_array_elements: bool) -> IndexMap<String, KeyEntry> {
    let mut entries = IndexMap::new();
    let mut index = 0;
    let mut add = |key: &str, value: Value, offset: usize| {
        if passes_filter(key, filter) {
            let entry = KeyEntry {
                index,
                offset,
                value,
                includes_array_elements,
            };
            entries.insert(key.to_owned(), entry);
        }
        index += 1;
    };
    add("GGUF.version", Value::U32(gguf.version), VERSION_OFFSET);
    add(
        "GGUF.tensor_count",
        Value::U64(gguf.tensors.len() as u64),
        TENSOR_COUNT_OFFSET,
    );
    add(
        "GGUF.kv_count",
        Value::U64(gguf.key_offsets.len() as u64),
        KV_COUNT_OFFSET,
    );
    for ((key, value), &offset) in gguf.metadata.iter().zip(&gguf.key_offsets) {
        add(key, value.clone(), offset);
    }
    entries
}

/// Lists the tensors of all shards, leaving out those whose names do not match `filter`.
fn list_tensors(headers: &ModelHeaders, filter: Option<&Regex>) -> IndexMap<String, TensorEntry> {
    let mut entries = IndexMap::new();
    for (index, tensor) in headers.tensors().enumerate() {
        if passes_filter(&tensor.name, filter) {
            let entry = TensorEntry {
                index,
                shape: tensor.shape.clone(),
                tensor_type: tensor.ty,
                offset: tensor.record_offset,
                data_offset: tensor.offset,
                bytes: tensor.byte_len,
            };
            entries.insert(tensor.name.clone(), entry);
        }
    }
    entries
}

/// Describes a GGUF file, a checkpoint or a Hub name from its headers alone. It also works on a truncated file, or with
/// shards missing.
pub fn inspect(path: impl AsRef<Path>, options: &InspectOptions, progress: &dyn Progress) -> Result<InspectReport> {
    let filter = match &options.filter {
        Some(pattern) => Some(Regex::new(pattern).map_err(|error| Error::Request(error.to_string()))?),
        None => None,
    };
    let source_options = SourceOptions {
        needs: Needs::Headers,
        // The headers are worth showing even if the token ids would be wrong.
        allow_tokenizer_mismatch: true,
        ..options.source.clone()
    };
    let headers = ModelHeaders::open(path.as_ref(), &source_options, progress)?;
    let mut report = InspectReport::new(&headers, filter.as_ref(), options);
    if let Some(projector) = &options.mmproj {
        report.mmproj = Some(ProjectorFit::new(&headers, projector, progress)?);
    }
    Ok(report)
}
