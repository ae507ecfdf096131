//! Interleaves a model's Q4_0 matrices for a kind of CPU, or makes them plain again.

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

/// How to [`repack`](super::repack()).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RepackOptions {
    /// `Q4_0_4_4`, `Q4_0_4_8`, `Q4_0_8_8`, or `Q4_0` for the plain layout. The default is the best for this CPU.
    pub layout: Option<TensorType>,
    /// Replaces a file even if it is not an earlier output of the same job.
    pub overwrite: bool,
}

/// The result of [`repack`](super::repack()).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RepackReport {
    /// The new files.
    #[serde(flatten)]
    pub written: Written,
    /// The layout, and how many tensors got it.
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
    let (outline, _) = repack::plan(source, layout)?;
    guard.check(OutputKind::Model(&outline), &outline.paths(output)?)?;

    let source = source.with_weights(progress)?;
    let (plan, layout) = repack::plan(&source, layout)?;
    guard.write(OutputKind::Model(&plan), &plan, output, "Repacking")?;
    Ok(RepackReport {
        written: Written::new(&plan, output)?,
        layout,
    })
}
