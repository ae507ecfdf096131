//! The driver that collects an importance matrix and writes it.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::collect::{self, Collection};
use super::{Imatrix, dat};
use crate::common::error::{InFile, Result};
use crate::common::json;
use crate::common::progress::Progress;
use crate::evaluate::texts::Text;
use crate::source::Source;
use crate::sys::bytes::Bytes;
use crate::write::{OutputKind, OverwriteGuard, StagedFiles};

/// The two forms in which llama.cpp stores an importance matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ImatrixFormat {
    /// A GGUF file.
    Gguf,
    /// The older form.
    Dat,
}

/// How to collect an importance matrix. With neither `text` nor `file`, the model writes the text itself.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ImatrixOptions {
    /// The text to collect on.
    pub text: Option<String>,
    /// A UTF-8 file with that text; `-` is standard input.
    pub file: Option<PathBuf>,
    /// The tokens in a chunk. The default is 512.
    pub context: usize,
    /// The most chunks to use. The default is all of a text, or 32 that the model writes.
    pub chunks: Option<usize>,
    /// The seed of the text that the model writes.
    pub seed: u64,
    /// Collects for `output.weight` too.
    pub process_output: bool,
    /// The default is [`ImatrixFormat::Dat`] for a name that ends in `.dat`, and GGUF for any other.
    pub format: Option<ImatrixFormat>,
    /// Replaces a file even if it is not an earlier importance matrix of a model with these shapes.
    pub overwrite: bool,
}

impl Default for ImatrixOptions {
    fn default() -> Self {
        Self {
            text: None,
            file: None,
            context: 512,
            chunks: None,
            seed: 0,
            process_output: false,
            format: None,
            overwrite: false,
        }
    }
}

/// The result of [`imatrix`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ImatrixReport {
    /// The file that was written.
    #[serde(serialize_with = "json::path")]
    pub path: PathBuf,
    /// How many tensors it has an entry for.
    pub tensors: usize,
}

fn is_earlier_output(path: &Path, format: ImatrixFormat, source: &Source) -> bool {
    let Ok(bytes) = Bytes::map(path) else { return false };
    bytes.starts_with(b"GGUF") == (format == ImatrixFormat::Gguf)
        && Imatrix::parse(bytes).is_ok_and(|older| older.is_for(source))
}

/// Writes an importance matrix for `source` that both llama-quantize and [`quantize`](crate::quantize::quantize) accept.
pub fn imatrix(
    source: &Source,
    output: &Path,
    options: &ImatrixOptions,
    progress: &dyn Progress,
) -> Result<ImatrixReport> {
    let format = match (options.format, output.extension()) {
        (Some(format), _) => format,
        (None, Some(ending)) if ending.eq_ignore_ascii_case("dat") => ImatrixFormat::Dat,
        (None, _) => ImatrixFormat::Gguf,
    };
    let recognises = |path: &Path| is_earlier_output(path, format, source);
    let kind = OutputKind::Imatrix(&recognises);
    let mut guard = OverwriteGuard::new(
        &[&source.files, options.file.as_slice()].concat(),
        options.overwrite,
        progress,
    );
    guard.check(kind, &[output.into()])?;
    let text = Text::read_all(options.text.as_deref(), options.file.as_slice())?.pop();
    let collection = Collection::new(source, text, options)?;

    let plan = collect::run(&*source.with_weights(progress)?, collection, options, progress)?;
    let files = match format {
        ImatrixFormat::Gguf => plan.stage(output, "Writing", progress)?,
        ImatrixFormat::Dat => StagedFiles::with_contents(output, &dat::encode(&plan).in_file(output)?)?,
    };
    guard.commit(kind, files)?;
    Ok(ImatrixReport {
        path: output.into(),
        // Each entry is two tensors: its sums and its counts.
        tensors: plan.tensors.len() / 2,
    })
}
