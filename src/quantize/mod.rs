//! Converting and quantizing: a source becomes a GGUF of the types that llama.cpp's tools would choose, or of the best
//! mix for a size.
//!
//! [`quantize`] does the whole job: it chooses the types, calibrates, writes one file or a ladder of several, judges them
//! against their gates, and returns a [`Report`]. [`convert`] writes what llama.cpp's converter would, and [`imatrix`] an
//! importance matrix.

mod adapter;
mod budget;
pub(crate) mod calibrate;
mod chooser;
mod convert;
mod corpus;
mod dry_run;
mod importance;
mod job;
mod mix;
mod options;
mod overrides;
mod planner;
mod prune;
mod report;
mod samples;
mod target;
mod ternary;

pub use crate::gguf::file_type::FileType;
pub use calibrate::options::{Calibration, Effort};
pub use convert::{ConvertOptions, convert, convert_with};
pub(crate) use convert::{conversion, natural_type};
pub use dry_run::{TypeList, TypeSize, list_types};
pub(crate) use importance::Imatrix;
pub use importance::{ImatrixFormat, ImatrixOptions, ImatrixReport, imatrix};
pub use job::quantize;
pub use options::Options;
pub use overrides::{KeyOverride, TypeRule, writable_type};
pub(crate) use planner::{Recipe, RecipeOptions};
pub use report::{
    CalibrationCost, CalibrationReport, DryRun, LeftOut, MemoryToRun, OutputReport, PlannedTensor, Report, Substitution,
};
pub use target::{Size, Target};
