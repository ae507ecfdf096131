//! Writes GGUF files, for every command that produces one.
//!
//! A job first describes its output as a [`Plan`], which holds the metadata and, for each tensor, its source and its
//! output type. `writer` then streams the tensors into files with temporary names, and [`OverwriteGuard`] renames those
//! to their final names once it has checked that nothing of value would be replaced.
//!
//! A side file is a Markdown table or an SVG plot that validation writes beside a model.

pub(crate) mod compatibility;
mod encode;
mod exact_grid;
mod existing_file;
mod overwrite;
mod plan;
pub(crate) mod refine;
pub(crate) mod repack;
pub(crate) mod report;
mod side_file;
mod swapped_arguments;
mod writer;

pub(crate) use exact_grid::OnGrid;
pub(crate) use existing_file::{MENDED_KEY, TARGET_KEY_PREFIX};
pub(crate) use overwrite::{OutputKind, OverwriteGuard, would_replace_files};
pub(crate) use plan::{Importance, OutputTensor, Plan, Shard, Sharding};
pub(crate) use writer::{StagedFiles, StagedWriter};
