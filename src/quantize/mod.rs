//! Converts and quantizes models to GGUF, either with the tensor types that llama.cpp's tools would choose, or with the
//! best mix of types for a target size.
//!
//! [`quantize`] runs the whole job: it chooses the types, calibrates if asked to, writes one file for each target,
//! validates the files against the source if asked to, and returns a [`Report`]. [`convert`] writes what llama.cpp's
//! converter would, and [`imatrix`] collects an importance matrix.

mod budget;
pub(crate) mod calibrate;
mod chooser;
mod convert;
mod corpus;
mod dry_run;
mod importance;
mod job;
mod lora_adapter;
mod mix;
mod options;
mod overrides;
mod projector;
mod prune;
mod recipe;
mod report;
mod samples;
mod target;
mod ternary;

pub use crate::engine::MemoryToRun;
pub use crate::gguf::file_type::FileType;
pub use crate::source::LeftOut;
pub(crate) use budget::best_upgrades;
pub use calibrate::options::{Calibration, Effort};
pub(crate) use convert::conversion;
pub use convert::{ConvertOptions, convert, convert_with};
pub use dry_run::{TypeList, TypeSize, list_types};
pub(crate) use importance::Imatrix;
pub use importance::{ImatrixFormat, ImatrixOptions, ImatrixReport, imatrix};
pub use job::quantize;
pub(crate) use mix::{fallback_type, is_quantizable, needs_importance};
pub use options::Options;
pub use overrides::{KeyOverride, TypeRule, writable_type};
pub(crate) use recipe::{Recipe, RecipeOptions};
pub use report::{CalibrationCost, CalibrationReport, DryRun, OutputReport, PlannedTensor, Report, Substitution};
pub use target::{Size, Target};
