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

use crate::common::error::Result;
use crate::common::progress::Progress;
use crate::gguf::TensorType;
pub use crate::gguf::file_type::FileType;
use crate::source::Source;
use crate::write::Sharding;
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
}

/// Writes `source` to `output`, quantized, on the current rayon pool. The file appears whole or not at all.
pub fn quantize(source: &Source, output: impl AsRef<Path>, options: &Options, progress: &dyn Progress) -> Result<()> {
    Recipe::new(source, options, progress)?
        .plan
        .write(output.as_ref(), "Quantizing", progress)
        .map(drop)
}
