//! Rows of a tensor, in whatever form their file has them.

use std::ops::Range;

use super::checkpoint::fp8::Fp8;
use crate::gguf::TensorType;
use crate::sys::bytes::Bytes;

/// Weights that share a scale in MXFP4. Each is half a byte.
pub(super) const MXFP4_BLOCK: usize = 32;

#[derive(Clone)]
pub(super) enum Encoding {
    Plain(TensorType),
    Fp8(Fp8),
    /// The bytes are the codes, with neighbours in one byte. Every `step`th row counts.
    Mxfp4 {
        scales: Bytes,
        row_len: usize,
        step: usize,
    },
    /// The rows are some of the `columns` of a matrix of floats: every `step`th, from `first` on.
    Transposed {
        ty: TensorType,
        columns: usize,
        first: usize,
        step: usize,
    },
}

#[derive(Clone)]
pub(super) struct Part {
    pub bytes: Bytes,
    pub encoding: Encoding,
}

/// `range` in units of `size` bytes, as far as there are any.
fn slice(bytes: &Bytes, range: Range<usize>, size: usize) -> Bytes {
    bytes.slice(bytes.len().min(range.start * size)..bytes.len().min(range.end * size))
}

impl Part {
    pub fn rows(&self, rows: Range<usize>, row_len: usize) -> Self {
        let mut encoding = self.encoding.clone();
        let bytes = match &mut encoding {
            Encoding::Plain(ty) => slice(&self.bytes, rows, ty.bytes_for(row_len)),
            Encoding::Fp8(scales) => {
                *scales = scales.skip_rows(rows.start);
                slice(&self.bytes, rows, row_len)
            }
            Encoding::Mxfp4 { scales, step, .. } => {
                *scales = slice(scales, rows.clone(), *step * row_len / MXFP4_BLOCK);
                slice(&self.bytes, rows, *step * row_len / 2)
            }
            Encoding::Transposed { first, step, .. } => {
                *first += rows.start * *step;
                self.bytes.clone()
            }
        };
        Self { bytes, encoding }
    }

    /// The columns of a plain matrix, as rows.
    pub fn transposed(self, ty: TensorType, columns: usize) -> Self {
        let encoding = Encoding::Transposed {
            ty,
            columns,
            first: 0,
            step: 1,
        };
        Self { encoding, ..self }
    }

    /// Every `nth` row from `first` on, of a part in one of the encodings that have a step.
    pub fn every(&self, nth: usize, first: usize, row_len: usize) -> Self {
        let mut part = self.rows(first..self.bytes.len(), row_len);
        if let Encoding::Mxfp4 { step, .. } | Encoding::Transposed { step, .. } = &mut part.encoding {
            *step *= nth;
        }
        part
    }

    /// Its blocks as GGUF has them, if they only have to be rearranged: the scale, then codes j and j + 16 in byte j.
    pub fn rearranged(&self) -> Option<Vec<u8>> {
        let Encoding::Mxfp4 { scales, row_len, step } = &self.encoding else {
            return None;
        };
        let rows = self.bytes.chunks(row_len / 2).zip(scales.chunks(row_len / MXFP4_BLOCK));
        let mut blocks = Vec::new();
        for (codes, scales) in rows.step_by(*step) {
            for (codes, &scale) in codes.as_chunks::<{ MXFP4_BLOCK / 2 }>().0.iter().zip(scales) {
                let code = |index: usize| codes[index / 2] >> (index % 2 * 4) & 15;
                blocks.push(scale);
                blocks.extend((0..16).map(|index| code(index) | code(index + 16) << 4));
            }
        }
        Some(blocks)
    }

    pub fn decode(&self, values: &mut [f32]) {
        match self.encoding {
            Encoding::Plain(ty) => ty.decode(&self.bytes, values),
            Encoding::Fp8(ref scales) => scales.decode(&self.bytes, values),
            Encoding::Mxfp4 { .. } => TensorType::MXFP4.decode(&self.rearranged().unwrap_or_default(), values),
            Encoding::Transposed {
                ty,
                columns,
                first,
                step,
            } => {
                let lines = self.bytes.chunks_exact(ty.bytes_for(columns));
                let row_len = lines.len();
                let mut stretch = vec![0.0; (values.len() / row_len * step).min(columns - first)];
                for (column, line) in lines.enumerate() {
                    ty.decode(
                        &line[ty.bytes_for(first)..][..ty.bytes_for(stretch.len())],
                        &mut stretch,
                    );
                    let rows = values.chunks_exact_mut(row_len);
                    rows.zip(stretch.iter().step_by(step))
                        .for_each(|(row, x)| row[column] = *x);
                }
            }
        }
    }

    /// Lets the memory behind its `rows` rows go.
    pub fn release(&self, rows: usize) {
        match self.encoding {
            // Every run of rows reads all the matrix's pages, so only the last few let them go.
            Encoding::Transposed {
                columns, first, step, ..
            } if first + rows * step < columns - columns / 8 => return,
            Encoding::Mxfp4 { ref scales, .. } => scales.release(),
            _ => {}
        }
        self.bytes.release();
    }
}
