//! Splits a GGUF into shards and joins them again, with llama-gguf-split's bytes.

use std::path::Path;

use crate::common::error::{Error, Result};
use crate::common::progress::Progress;
use crate::source::{Source, shards};
use crate::sys::bytes::Bytes;
use crate::write::report::Written;
use crate::write::{OutputKind, OverwriteGuard, Plan, Sharding};

/// The most that one shard may hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ShardLimit {
    /// This many tensors.
    Tensors(usize),
    /// This many bytes of tensor data, unless a single tensor is larger.
    Bytes(u64),
}

/// How to [`split`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SplitOptions {
    /// The size of a shard. The default is 128 tensors, as in llama-gguf-split.
    pub limit: ShardLimit,
    /// Replaces files even if they are not an earlier output of the same job.
    pub overwrite: bool,
}

impl Default for SplitOptions {
    fn default() -> Self {
        Self {
            limit: ShardLimit::Tensors(128),
            overwrite: false,
        }
    }
}

/// How to [`merge`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct MergeOptions {
    /// Joins shards even if they seem to come from different files.
    pub force: bool,
    /// Replaces a file even if it is not an earlier output of the same job.
    pub overwrite: bool,
}

fn copy(
    source: &Source,
    output: &Path,
    sharding: Sharding,
    overwrite: bool,
    progress: &dyn Progress,
) -> Result<Written> {
    let plan = Plan {
        sharding,
        ..Plan::copy_of(source)
    };
    OverwriteGuard::new(&plan.inputs, overwrite, progress).write(OutputKind::Model(&plan), &plan, output, "Writing")?;
    Written::new(&plan, output)
}

/// Writes the GGUF at `input` as shards that are named like `PREFIX-00001-of-00003.gguf`.
pub fn split(input: &Path, prefix: &Path, options: &SplitOptions, progress: &dyn Progress) -> Result<Written> {
    let sharding = match options.limit {
        ShardLimit::Tensors(0) => return Err(Error::Request("a shard must hold at least one tensor".into())),
        ShardLimit::Tensors(count) => Sharding::MaxTensors(count),
        ShardLimit::Bytes(bytes) => Sharding::MaxBytes(bytes),
    };
    copy(&shards::open(input)?, prefix, sharding, options.overwrite, progress)
}

/// Joins the shards that lie beside `first_shard` into the file that was split.
pub fn merge(first_shard: &Path, output: &Path, options: &MergeOptions, progress: &dyn Progress) -> Result<Written> {
    let source = if options.force {
        shards::open_trusting(first_shard, &Bytes::map)?
    } else {
        shards::open(first_shard)?
    };
    copy(&source, output, Sharding::OneFile, options.overwrite, progress)
}
