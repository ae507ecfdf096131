//! Consecutive rows of a tensor, in the encoding that their file stores them in.
//!
//! A [`Tensor`](super::Tensor) is made of one or more [`Segment`]s. It slices them to the rows that a caller asks for,
//! and has them decode those rows to `f32`. Slicing only adjusts offsets, and reads no weights.

use std::ops::Range;

use super::checkpoint::fp8::Fp8Scales;
use crate::gguf::TensorType;
use crate::sys::bytes::Bytes;

/// The number of weights that share one scale in MXFP4.
pub(super) const MXFP4_BLOCK_LEN: usize = 32;
/// The bytes that the 4-bit codes of one MXFP4 block take.
pub(super) const MXFP4_CODE_BYTES: usize = MXFP4_BLOCK_LEN / 2;

/// How the bytes of a [`Segment`] represent its rows.
#[derive(Clone)]
pub(super) enum Encoding {
    /// The rows follow one another in a GGUF type.
    Plain(TensorType),
    /// Each byte is an FP8 value, which is multiplied by the scale of its block.
    Fp8(Fp8Scales),
    /// The bytes are MXFP4 codes as a checkpoint stores them, with two neighbouring weights in each byte.
    Mxfp4 {
        /// One byte for each block of codes, holding its scale.
        scales: Bytes,
        /// The number of weights in a row.
        row_len: usize,
        /// Row `i` of the segment is the stored row `i · stride`.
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

/// Slices `rows` out of `bytes`, in which each row takes `row_bytes`. The range is clamped to the bytes that there are.
fn slice_rows(bytes: &Bytes, rows: Range<usize>, row_bytes: usize) -> Bytes {
    let start = bytes.len().min(rows.start * row_bytes);
    let end = bytes.len().min(rows.end * row_bytes);
    bytes.slice(start..end)
}

impl Segment {
    /// Returns a view of some of the rows, each of which has `row_len` weights.
    pub fn rows(&self, rows: Range<usize>, row_len: usize) -> Self {
        let mut encoding = self.encoding.clone();
        let bytes = match &mut encoding {
            Encoding::Plain(ty) => slice_rows(&self.bytes, rows, ty.bytes_for(row_len)),
            Encoding::Fp8(scales) => {
                *scales = scales.skip_rows(rows.start);
                slice_rows(&self.bytes, rows, row_len)
            }
            Encoding::Mxfp4 { scales, stride, .. } => {
                *scales = slice_rows(scales, rows.clone(), *stride * row_len / MXFP4_BLOCK_LEN);
                slice_rows(&self.bytes, rows, *stride * row_len / 2)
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
        // No segment has more rows than bytes, so this range reaches its end.
        let mut segment = self.rows(first..self.bytes.len(), row_len);
        if let Encoding::Mxfp4 { stride, .. } | Encoding::Transposed { stride, .. } = &mut segment.encoding {
            *stride *= step;
        }
        segment
    }

    /// Repacks a checkpoint's MXFP4 rows into GGUF's blocks, which loses nothing. It returns `None` for other
    /// encodings.
    ///
    /// A GGUF block is the scale and then 16 bytes, of which byte `j` has code `j` in its low half and code `j + 16` in
    /// its high half.
    pub fn to_mxfp4_blocks(&self) -> Option<Vec<u8>> {
        let Encoding::Mxfp4 {
            scales,
            row_len,
            stride,
        } = &self.encoding
        else {
            return None;
        };
        let code_rows = self.bytes.chunks(row_len / 2);
        let scale_rows = scales.chunks(row_len / MXFP4_BLOCK_LEN);
        let mut blocks = Vec::new();
        for (row_codes, row_scales) in code_rows.zip(scale_rows).step_by(*stride) {
            let (code_blocks, _) = row_codes.as_chunks::<MXFP4_CODE_BYTES>();
            for (codes, &scale) in code_blocks.iter().zip(row_scales) {
                let code = |index: usize| (codes[index / 2] >> (index % 2 * 4)) & 0x0f;
                blocks.push(scale);
                blocks.extend((0..MXFP4_CODE_BYTES).map(|j| code(j) | (code(j + MXFP4_CODE_BYTES) << 4)));
            }
        }
        Some(blocks)
    }

    /// Decodes the segment's rows into `values`, which must have room for exactly those rows.
    pub fn decode(&self, values: &mut [f32]) {
        match self.encoding {
            Encoding::Plain(ty) => ty.decode(&self.bytes, values),
            Encoding::Fp8(ref scales) => scales.decode(&self.bytes, values),
            Encoding::Mxfp4 { .. } => TensorType::MXFP4.decode(&self.to_mxfp4_blocks().unwrap_or_default(), values),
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
                // Reading any rows touches all pages of the stored matrix, so only those in its last eighth drop them.
                let end_column = first_column + row_count * stride;
                if end_column < stored_columns - stored_columns / 8 {
                    return;
                }
            }
            Encoding::Mxfp4 { ref scales, .. } => scales.release(),
            Encoding::Plain(_) | Encoding::Fp8(_) => {}
        }
        self.bytes.release();
    }
}
