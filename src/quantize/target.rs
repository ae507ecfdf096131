//! What one output is to be: a file type, or the best mix of types for a size. It also gives outputs their default names.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use super::FileType;
use crate::common::error::Error;
use crate::source::Source;

/// A number of bytes. It parses from text such as `900M` (10⁶ bytes each) or `1.5GiB`, and keeps that spelling for a file's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Size {
    bytes: u64,
    spelling: String,
}

impl Size {
    /// The number of bytes.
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

/// What one output is to be. It displays as the end of that file's default name, such as `Q4_0`, `900M` or `in-2G`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Target {
    /// One of llama-quantize's file types.
    Type(FileType),
    /// The best mix whose files take at most this much together.
    Size(Size),
    /// The best mix whose files take at most this many bits for each weight.
    BitsPerWeight(f64),
    /// The best mix that runs in this much memory, with the options' `context` and `cache_types`.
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
            Self::BitsPerWeight(bits) => write!(f, "{bits}bpw"),
            Self::Memory(size) => write!(f, "in-{}", size.spelling),
        }
    }
}

/// `ggml-model-ENDING.gguf` beside a GGUF file. Any other source's own folder may be a cache, so it gets
/// [`named_after`] in the current folder.
pub(super) fn default_name(source: &Source, ending: &dyn fmt::Display) -> PathBuf {
    if source.path.is_file() {
        source.path.with_file_name(format!("ggml-model-{ending}.gguf"))
    } else {
        named_after(source, ending)
    }
}

/// `NAME-ENDING.gguf`, with the model's name made safe for a file.
pub(super) fn named_after(source: &Source, ending: &dyn fmt::Display) -> PathBuf {
    let name: String = source
        .metadata
        .required("general.name")
        .unwrap_or_else(|_| "model".into());
    let name = name.replace(|c: char| !c.is_alphanumeric() && !"._-".contains(c), "-");
    format!("{name}-{ending}.gguf").into()
}
