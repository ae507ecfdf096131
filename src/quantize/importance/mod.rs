//! llama.cpp's importance matrix: for each weight tensor, the sum of squares of each column's input.

mod collect;
mod dat;
mod entry;
mod file;
mod job;

pub(crate) use collect::collect_in_memory;
pub(crate) use file::Imatrix;
pub use job::{ImatrixFormat, ImatrixOptions, ImatrixReport, imatrix};
