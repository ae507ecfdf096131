//! Lists the files of an output with their sizes. The report of every job that writes a GGUF includes this list.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::Plan;
use crate::common::error::Result;
use crate::common::json;

/// A file that a job wrote, or in a dry run would write.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct WrittenFile {
    /// The path of the file.
    #[serde(serialize_with = "json::path")]
    pub path: PathBuf,
    /// The size of the file in bytes.
    pub bytes: u64,
}

/// The files of one output: a single GGUF, or a set of shards.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Written {
    /// The files, in the order of their shard numbers.
    pub files: Vec<WrittenFile>,
    /// The total size of the files in bytes.
    pub bytes: u64,
}

impl Written {
    /// Lists the files that `plan` produces if its output is named `output`. It does not look at the disk.
    pub(crate) fn new(plan: &Plan, output: &Path) -> Result<Self> {
        let mut files = Vec::new();
        for shard in plan.shards(output)? {
            files.push(WrittenFile {
                path: shard.path,
                bytes: shard.layout.file_len,
            });
        }
        Ok(Self {
            bytes: files.iter().map(|file| file.bytes).sum(),
            files,
        })
    }
}
