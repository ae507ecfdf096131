//! llama.cpp's importance matrix: for each weight tensor, the sum of squares of each column's input.

mod collect;
pub(crate) mod dat;
mod entry;
mod file;

pub(crate) use collect::{collect, collect_in_memory};
pub(crate) use file::Imatrix;
