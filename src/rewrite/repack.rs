//! Implements `ggmill repack`, which stores a model's Q4_0 matrices in an interleaved layout, or in the plain one
//! again.
//!
//! An interleaved layout, such as `Q4_0_4_8`, mixes the blocks of several rows so that one kind of CPU can multiply
//! them together. This file checks the options and the output path; `write::repack` plans the new tensors.

use std::path::Path;

use ggmill_kernels::Isa;
use serde::Serialize;

use crate::common::error::{Error, Result};
use crate::common::progress::Progress;
use crate::gguf::TensorType;
use crate::source::Source;
use crate::write::repack::{self, LayoutReport};
use crate::write::report::Written;
use crate::write::{OutputKind, OverwriteGuard};

/// The options of [`repack`](super::repack()).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RepackOptions {
    /// The layout to write: `Q4_0_4_4`, `Q4_0_4_8`, `Q4_0_8_8`, or `Q4_0` for the plain one. The default is the best
    /// layout for this CPU.
    pub layout: Option<TensorType>,
    /// Replaces a file even if it is not an earlier output of the same job.
    pub overwrite: bool,
}

/// The result of [`repack`](super::repack()).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RepackReport {
    /// The files that were written.
    #[serde(flatten)]
    pub written: Written,
    /// The layout that was written, and the number of tensors that have it.
    pub layout: LayoutReport,
}

/// Writes `source` to `output` with its Q4_0 matrices in another layout. No value changes.
pub fn repack(
    source: &Source,
    output: &Path,
    options: &RepackOptions,
    progress: &dyn Progress,
) -> Result<RepackReport> {
    let layout = match options.layout {
        Some(layout) if layout.plain() == TensorType::Q4_0 => layout,
        Some(other) => return Err(Error::Request(format!("{other} is not a layout of Q4_0"))),
        None => Isa::best().interleaved_layout().parse()?,
    };
    let mut guard = OverwriteGuard::new(&source.files, options.overwrite, progress);
    // A first plan is made from the headers alone, so that any refusal comes before the weights are downloaded.
    let (header_plan, _) = repack::plan(source, layout)?;
    guard.check(OutputKind::Model(&header_plan), &header_plan.paths(output)?)?;

    let source = source.with_weights(progress)?;
    let (plan, layout_report) = repack::plan(&source, layout)?;
    guard.write(OutputKind::Model(&plan), &plan, output, "Repacking")?;
    Ok(RepackReport {
        written: Written::new(&plan, output)?,
        layout: layout_report,
    })
}
