//! The parts that the reports of all writing jobs share.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::Plan;
use crate::common::error::Result;
use crate::common::json;

/// A file that a job wrote, or in a dry run would write.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct WrittenFile {
    /// Where the file is.
    #[serde(serialize_with = "json::path")]
    pub path: PathBuf,
    /// The size of the file.
    pub bytes: u64,
}

/// The files of one output: a single GGUF, or a set of shards.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Written {
    /// The files, with the first shard first.
    pub files: Vec<WrittenFile>,
    /// The size of all files together.
    pub bytes: u64,
}

impl Written {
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
