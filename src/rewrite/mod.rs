//! Jobs that copy a GGUF with every weight as it is: [`edit`] changes its metadata, [`split`] and [`merge`] its shards,
//! and [`repack`] the layout of its Q4_0 blocks.

mod edit;
mod keys;
mod repack;
mod shards;

pub use crate::write::repack::LayoutReport;
pub use edit::{EditOptions, EditReport, KeyChange, edit};
pub use repack::{RepackOptions, RepackReport, repack};
pub use shards::{MergeOptions, ShardLimit, SplitOptions, merge, split};
