//! Plan, then stream. Every job that writes a GGUF describes it as a [`Plan`], and hands that to the one writer.

pub(crate) mod compatibility;
pub(crate) mod edit;
mod exact;
mod plan;
pub(crate) mod refine;
pub(crate) mod repack;
mod replace;
mod transfer;
mod writer;

pub(crate) use exact::OnGrid;
pub(crate) use plan::{Importance, Plan, Planned, Shard, Sharding};
pub(crate) use replace::Replaced;
pub(crate) use writer::{Staged, Unnamed};
