//! Defines the target of a quantized output, which is either a file type or a size to fit, and builds the default file
//! names of outputs.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use super::FileType;
use crate::common::error::Error;
use crate::source::Source;

/// A size in bytes. It parses from text such as `900M`, where M is 10⁶ bytes, or `1.5GiB`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Size {
    bytes: u64,
    /// The size as the user wrote it, without spaces, which becomes part of the output's default name.
    spelling: String,
}

impl Size {
    /// Returns the number of bytes.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl From<u64> for Size {
    fn from(bytes: u64) -> Self {
        Self {
            bytes,
            spelling: bytes.to_string(),
        }
    }
}

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match parse_size::parse_size(text.trim()) {
            Ok(bytes) => Ok(Self {
                bytes,
                spelling: text.replace(' ', ""),
            }),
            Err(_) => Err(Error::Request("expected a size such as 900M, 2G or 1.5GiB".into())),
        }
    }
}

/// What one output is quantized to. It displays as the suffix of that file's default name, such as `Q4_0`, `900M`,
/// `Q4_K_M-size` or `in-2G`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Target {
    /// One of llama-quantize's file types.
    Type(FileType),
    /// The best mix of tensor types whose files have at most this size together.
    Size(Size),
    /// The best mix of tensor types whose files are no larger than the file that this preset gives.
    SizeOf(FileType),
    /// The best mix of tensor types whose files take at most this many bits for each weight.
    BitsPerWeight(f64),
    /// The best mix of tensor types that runs in this much memory, with the options' `context` and `cache_types`.
    Memory(Size),
}

impl From<FileType> for Target {
    fn from(file_type: FileType) -> Self {
        Self::Type(file_type)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Type(file_type) => write!(f, "{file_type}"),
            Self::Size(size) => write!(f, "{}", size.spelling),
            Self::SizeOf(preset) => write!(f, "{preset}-size"),
            Self::BitsPerWeight(bits) => write!(f, "{bits}bpw"),
            Self::Memory(size) => write!(f, "in-{}", size.spelling),
        }
    }
}

/// Returns the default path of an output. For a source that is a GGUF file, it is `ggml-model-SUFFIX.gguf` beside that
/// file. The folder of any other source may be a cache, so its output is [`file_name_for_model`] in the current folder.
pub(super) fn default_path(source: &Source, suffix: &dyn fmt::Display) -> PathBuf {
    if source.path.is_file() {
        let prefix = source.file_name_prefix();
        source.path.with_file_name(format!("{prefix}ggml-model-{suffix}.gguf"))
    } else {
        file_name_for_model(source, suffix)
    }
}

/// Returns `NAME-SUFFIX.gguf`, where NAME is the model's `general.name` with any unsafe characters replaced by hyphens.
/// A part of a model has its prefix before that, such as `mmproj-`.
pub(super) fn file_name_for_model(source: &Source, suffix: &dyn fmt::Display) -> PathBuf {
    let name: String = source
        .metadata
        .required("general.name")
        .unwrap_or_else(|_| "model".into());
    let name = name.replace(|c: char| !c.is_alphanumeric() && !"._-".contains(c), "-");
    format!("{}{name}-{suffix}.gguf", source.file_name_prefix()).into()
}
