//! Implements `ggmill split` and `ggmill merge`, which divide a GGUF into shards and join those again.
//!
//! The shards are byte for byte those that llama.cpp's llama-gguf-split writes. Both commands copy all tensors
//! unchanged, and differ only in the [`Sharding`] that they give to the writer.

use std::path::Path;

use crate::common::error::{Error, Result};
use crate::common::progress::Progress;
use crate::gguf::split_keys;
use crate::source::{Source, shards};
use crate::sys::bytes::Bytes;
use crate::write::report::Written;
use crate::write::{OutputKind, OverwriteGuard, Plan, Sharding};

/// The limit on the size of one shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ShardLimit {
    /// A shard holds at most this many tensors.
    Tensors(usize),
    /// A shard holds at most this many bytes of tensor data, unless a single tensor is larger.
    Bytes(u64),
}

/// The options of [`split`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SplitOptions {
    /// The limit on the size of each shard. The default is 128 tensors, as in llama-gguf-split.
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

/// The options of [`merge`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct MergeOptions {
    /// Joins shards even if they seem to come from different files.
    pub force: bool,
    /// Replaces a file even if it is not an earlier output of the same job.
    pub overwrite: bool,
}

/// Writes all of `source` to `output`, divided into files as `sharding` says.
fn write_copy(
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
    let mut guard = OverwriteGuard::new(&plan.inputs, overwrite, progress);
    // Merging a file that is not split is what a shell makes of `merge *.gguf`, whose second match must survive.
    let has_nothing_to_merge = sharding == Sharding::OneFile && source.metadata.get(split_keys::COUNT).is_none();
    let kind = if has_nothing_to_merge {
        OutputKind::Copy(&plan)
    } else {
        OutputKind::Model(&plan)
    };
    guard.write(kind, &plan, output, "Writing")?;
    Written::new(&plan, output)
}

/// Writes the GGUF at `input` as shards that are named like `PREFIX-00001-of-00003.gguf`.
pub fn split(input: &Path, prefix: &Path, options: &SplitOptions, progress: &dyn Progress) -> Result<Written> {
    let sharding = match options.limit {
        ShardLimit::Tensors(0) => return Err(Error::Request("a shard must hold at least one tensor".into())),
        ShardLimit::Tensors(count) => Sharding::MaxTensors(count),
        ShardLimit::Bytes(bytes) => Sharding::MaxBytes(bytes),
    };
    write_copy(&shards::open(input)?, prefix, sharding, options.overwrite, progress)
}

/// Joins `first_shard` and the other shards in its folder into one file, which equals the file that was split.
pub fn merge(first_shard: &Path, output: &Path, options: &MergeOptions, progress: &dyn Progress) -> Result<Written> {
    let source = if options.force {
        shards::open_allowing_mixed(first_shard, &Bytes::map)?
    } else {
        shards::open(first_shard)?
    };
    write_copy(&source, output, Sharding::OneFile, options.overwrite, progress)
}
