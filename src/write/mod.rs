//! Plan, then stream. Every job that writes a GGUF describes it as a [`Plan`], and hands that to the one writer.

pub(crate) mod compatibility;
mod earlier;
mod exact;
mod overwrite;
mod plan;
pub(crate) mod refine;
pub(crate) mod repack;
pub(crate) mod report;
mod side_file;
mod swapped;
mod transfer;
mod writer;

pub(crate) use earlier::TARGET_KEY_PREFIX;
pub(crate) use exact::OnGrid;
pub(crate) use overwrite::{OutputKind, OverwriteGuard};
pub(crate) use plan::{Importance, Plan, Planned, Shard, Sharding};
pub(crate) use writer::{Staged, StagedFiles};
