//! Converting and quantizing: a source becomes a GGUF of the types that llama.cpp's tools would choose.

pub(crate) mod adapter;
pub(crate) mod budget;
pub(crate) mod calibrate;
mod chooser;
mod convert;
mod corpus;
pub(crate) mod importance;
mod mix;
pub(crate) mod overrides;
mod planner;
mod prune;
mod samples;
mod ternary;

use std::path::{Path, PathBuf};

use crate::common::error::{Error, Result};
use crate::common::progress::Progress;
use crate::gguf::TensorType;
pub use crate::gguf::file_type::FileType;
use crate::source::Source;
use crate::sys::atomic;
use crate::write::Sharding;
use budget::Budget;
pub use calibrate::options::{Calibration, Effort};
pub(crate) use convert::{conversion, natural_type};
pub(crate) use importance::Imatrix;
use overrides::{KeyOverride, TypeRule};
pub(crate) use planner::Recipe;

/// How to quantize. The defaults are llama-quantize's.
#[derive(Clone, Debug)]
pub struct Options {
    pub(crate) file_type: FileType,
    /// Gives every matrix the base type, with no mix.
    pub pure: bool,
    /// Accepts tensors that are already quantized.
    pub allow_requantize: bool,
    /// Refuses to give a tensor another type because its rows do not divide into blocks.
    pub strict: bool,
    /// Writes a ternary type even from weights that are not ternary, and the smallest types with no importance matrix.
    pub force: bool,
    /// Rounds so as to keep the model's outputs: slower, and much closer to the original.
    pub calibration: Option<Calibration>,
    /// In place of the file type.
    pub(crate) target_bytes: Option<u64>,
    /// Whether nothing will be rounded from this plan alone: calibration follows, or nothing does.
    pub(crate) is_provisional: bool,
    pub(crate) for_arclight: bool,
    pub(crate) leave_output: bool,
    pub(crate) output_type: Option<TensorType>,
    pub(crate) embedding_type: Option<TensorType>,
    pub(crate) type_rules: Vec<TypeRule>,
    pub(crate) key_overrides: Vec<KeyOverride>,
    pub(crate) imatrix: Option<Imatrix>,
    pub(crate) pruned_layers: Vec<usize>,
    pub(crate) sharding: Sharding,
    /// Further files that the output must not replace.
    pub(crate) other_inputs: Vec<PathBuf>,
}

impl Options {
    /// The defaults for a type.
    pub fn new(file_type: FileType) -> Self {
        Self {
            file_type,
            pure: false,
            allow_requantize: false,
            strict: false,
            force: false,
            calibration: None,
            target_bytes: None,
            is_provisional: false,
            for_arclight: false,
            leave_output: false,
            output_type: None,
            embedding_type: None,
            type_rules: Vec::new(),
            key_overrides: Vec::new(),
            imatrix: None,
            pruned_layers: Vec::new(),
            sharding: Sharding::OneFile,
            other_inputs: Vec::new(),
        }
    }

    /// For the best mix of types in a file of at most so many bytes. Each tensor is measured first, which takes long.
    pub fn for_size(bytes: u64) -> Self {
        Self {
            target_bytes: Some(bytes),
            ..Self::new(FileType::Q8_0)
        }
    }
}

/// Writes `source` to `output`, quantized, on the current rayon pool. The file appears whole or not at all.
///
/// A calibration that is cancelled or killed goes on from its last finished layer when the same job is run again.
pub fn quantize(source: &Source, output: impl AsRef<Path>, options: &Options, progress: &dyn Progress) -> Result<()> {
    write(source, output.as_ref(), options, progress)
}

fn write(source: &Source, path: &Path, options: &Options, progress: &dyn Progress) -> Result<()> {
    let is_calibrated = options.calibration.is_some();
    let options = &Options {
        is_provisional: is_calibrated,
        ..options.clone()
    };
    atomic::check_target(path, &source.files)?;
    let Recipe { mut plan, .. } = match options.target_bytes {
        Some(bytes) => budget::recipes(source, options, &[Budget::Bytes(bytes)], is_calibrated, progress)?.remove(0),
        None => Recipe::new(source, options, progress)?,
    };
    let Some(calibration) = &options.calibration else {
        return plan.write(path, "Quantizing", progress).map(drop);
    };
    let outputs = vec![calibrate::Output { plan: &mut plan, path }];
    let (mut finished, journal) = calibrate::stage(source, outputs, &calibration.settings(), progress)?;
    let finished = finished.remove(0);
    if finished.search.is_some_and(|search| !search.helped()) {
        progress.note("calibration did not help, so the file has plain rounding");
    }
    finished.files.commit()?;
    journal.into_iter().for_each(calibrate::Journal::discard);
    Ok(())
}

/// Writes `source` as llama.cpp's converter would, with its matrices in F32, F16, BF16, Q8_0 or TQ2_0. `None` keeps their own
/// type. The file appears whole or not at all.
pub fn convert(
    source: &Source,
    output: impl AsRef<Path>,
    file_type: Option<FileType>,
    progress: &dyn Progress,
) -> Result<()> {
    use FileType::{BF16, F16, F32, Q8_0, TQ2_0};
    let file_type = file_type.unwrap_or_else(|| natural_type(source));
    if ![F32, F16, BF16, Q8_0, TQ2_0].contains(&file_type) {
        return Err(Error::Request(format!(
            "{file_type} is made by quantizing, not by converting"
        )));
    }
    let plan = conversion(source, file_type, false)?.plan;
    plan.write(output.as_ref(), "Converting", progress).map(drop)
}
