//! Consecutive rows of a tensor, in the encoding that their file stores them in.
//!
//! A [`Tensor`](super::Tensor) is made of one or more [`Segment`]s. It slices them to the rows that a caller asks for,
//! and has them decode those rows to `f32`. Slicing only adjusts offsets, and reads no weights.

use std::ops::Range;
use std::sync::Arc;

use super::checkpoint::quantized::PackedMatrix;
use crate::gguf::TensorType;
use crate::sys::bytes::Bytes;

/// How the bytes of a [`Segment`] represent its rows.
#[derive(Clone)]
pub(super) enum Encoding {
    /// The rows follow one another in a GGUF type.
    Plain(TensorType),
    /// The bytes are all the codes of a quantized checkpoint's matrix, and row `i` of the segment is its row
    /// `first_row + i · stride`.
    Packed {
        matrix: Arc<dyn PackedMatrix>,
        row_len: usize,
        first_row: usize,
        stride: usize,
    },
    /// The bytes are a whole matrix of floats, and row `i` of the segment is its column `first_column + i · stride`.
    Transposed {
        ty: TensorType,
        /// The number of columns in the stored matrix.
        stored_columns: usize,
        first_column: usize,
        stride: usize,
    },
}

/// A view of some rows that are stored together in one file.
#[derive(Clone)]
pub(super) struct Segment {
    pub bytes: Bytes,
    pub encoding: Encoding,
}

/// Yields `count` rows from `first_row` on, `stride` apart, as ranges of consecutive rows.
fn strided_runs(first_row: usize, stride: usize, count: usize) -> impl Iterator<Item = Range<usize>> {
    let run_len = if stride == 1 { count.max(1) } else { 1 };
    let starts = (0..count).step_by(run_len).map(move |row| first_row + row * stride);
    starts.map(move |start| start..start + run_len)
}

impl Segment {
    /// Returns a view of some of the rows, each of which has `row_len` weights.
    pub fn rows(&self, rows: Range<usize>, row_len: usize) -> Self {
        let mut encoding = self.encoding.clone();
        let bytes = match &mut encoding {
            Encoding::Plain(ty) => {
                let row_bytes = ty.bytes_for(row_len);
                self.bytes.slice(rows.start * row_bytes..rows.end * row_bytes)
            }
            Encoding::Packed { first_row, stride, .. } => {
                *first_row += rows.start * *stride;
                self.bytes.clone()
            }
            Encoding::Transposed {
                first_column, stride, ..
            } => {
                *first_column += rows.start * *stride;
                self.bytes.clone()
            }
        };
        Self { bytes, encoding }
    }

    /// Returns a view of the transpose of a plain matrix, which has `stored_columns` columns of the type `ty`.
    pub fn transposed(self, ty: TensorType, stored_columns: usize) -> Self {
        let encoding = Encoding::Transposed {
            ty,
            stored_columns,
            first_column: 0,
            stride: 1,
        };
        Self { encoding, ..self }
    }

    /// Returns a view of the rows `first`, `first + step`, `first + 2 · step` and so on, like `rows[first::step]` in
    /// NumPy. The segment must be in one of the encodings that have a stride.
    pub fn strided_rows(&self, first: usize, step: usize, row_len: usize) -> Self {
        // Those encodings do not record where a view ends.
        let mut segment = self.rows(first..first, row_len);
        if let Encoding::Packed { stride, .. } | Encoding::Transposed { stride, .. } = &mut segment.encoding {
            *stride *= step;
        }
        segment
    }

    /// Returns the matrix of a quantized checkpoint that the segment is a view of, if it is one.
    pub fn packed_matrix(&self) -> Option<&Arc<dyn PackedMatrix>> {
        match &self.encoding {
            Encoding::Packed { matrix, .. } => Some(matrix),
            _ => None,
        }
    }

    /// Appends the segment's `row_count` rows to `blocks`, in the quantized GGUF type that holds them exactly.
    pub fn append_blocks(&self, row_count: usize, blocks: &mut Vec<u8>) {
        let Encoding::Packed {
            ref matrix,
            first_row,
            stride,
            ..
        } = self.encoding
        else {
            return blocks.extend_from_slice(&self.bytes);
        };
        for rows in strided_runs(first_row, stride, row_count) {
            matrix.append_blocks(rows, blocks);
        }
    }

    /// Decodes the segment's rows into `values`, which must have room for exactly those rows.
    pub fn decode(&self, values: &mut [f32]) {
        match self.encoding {
            Encoding::Plain(ty) => ty.decode(&self.bytes, values),
            Encoding::Packed {
                ref matrix,
                row_len,
                first_row,
                stride,
            } => {
                let mut filled = 0;
                for rows in strided_runs(first_row, stride, values.len() / row_len) {
                    let len = rows.len() * row_len;
                    matrix.decode(rows, &mut values[filled..][..len]);
                    filled += len;
                }
            }
            Encoding::Transposed {
                ty,
                stored_columns,
                first_column,
                stride,
            } => {
                // Each stored row supplies one column of the result. Only the span of it that is needed is decoded.
                let stored_rows = self.bytes.chunks_exact(ty.bytes_for(stored_columns));
                let row_len = stored_rows.len();
                let span_len = (values.len() / row_len * stride).min(stored_columns - first_column);
                let mut span = vec![0.0; span_len];
                for (column, stored_row) in stored_rows.enumerate() {
                    let span_bytes = &stored_row[ty.bytes_for(first_column)..][..ty.bytes_for(span_len)];
                    ty.decode(span_bytes, &mut span);
                    for (row, value) in values.chunks_exact_mut(row_len).zip(span.iter().step_by(stride)) {
                        row[column] = *value;
                    }
                }
            }
        }
    }

    /// Drops the mapped pages of the segment, which has `row_count` rows. They are paged in again if they are read.
    pub fn release(&self, row_count: usize) {
        match self.encoding {
            Encoding::Transposed {
                stored_columns,
                first_column,
                stride,
                ..
            } => {
                // Reading any rows touches all pages of the stored matrix, so only those near its end drop them. Its two
                // halves may be different tensors, which each have an end.
                let half = stored_columns.div_ceil(2);
                let last_column = (first_column + row_count * stride)
                    .min(stored_columns)
                    .saturating_sub(1);
                if last_column % half < half - half.div_ceil(8) {
                    return;
                }
            }
            Encoding::Packed {
                ref matrix,
                first_row,
                stride,
                ..
            } => {
                if let Some(last) = row_count.checked_sub(1) {
                    matrix.release(first_row..first_row + last * stride + 1);
                }
                return;
            }
            Encoding::Plain(_) => {}
        }
        self.bytes.release();
    }
}
