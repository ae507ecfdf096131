//! Collects, reads and applies llama.cpp's importance matrix (imatrix).
//!
//! For each column of each weight matrix, an importance matrix holds the sum of the squared activations that the column
//! was multiplied by on some text. An error in a column with large activations changes the output more, so the encoders
//! weight each column's squared quantization error by the mean of those squares.

mod collect;
mod dat;
mod entry;
mod job;
mod matrix;
mod parse;

pub(crate) use collect::collect_in_memory;
pub use job::{ImatrixFormat, ImatrixOptions, ImatrixReport, imatrix};
pub(crate) use matrix::Imatrix;

/// In the GGUF format, the tensor with the sums for the weight `NAME` is called `NAME.in_sum2`.
const SUMS_SUFFIX: &str = ".in_sum2";
/// In the GGUF format, the tensor with the token counts for the weight `NAME` is called `NAME.counts`.
const COUNTS_SUFFIX: &str = ".counts";
