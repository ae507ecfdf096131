//! Operations that rewrite a GGUF without changing the value of any weight: [`edit`] changes its metadata, [`split`]
//! and [`merge`] change how it is divided into shards, and [`repack`] changes the layout of its Q4_0 blocks.

mod edit;
mod keys;
mod repack;
mod shards;

pub use crate::write::repack::LayoutReport;
pub use edit::{EditOptions, EditReport, KeyChange, edit};
pub use repack::{RepackOptions, RepackReport, repack};
pub use shards::{MergeOptions, ShardLimit, SplitOptions, merge, split};
