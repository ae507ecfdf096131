//! How a type's weights lie in a file.

use half::f16;

use super::bits::{read_f16, write_f16};

/// The sizes of a type's blocks, and where their scales are.
#[derive(Clone, Copy)]
pub struct Layout {
    /// Weights in a block.
    pub block_len: usize,
    pub block_bytes: usize,
    /// How many consecutive weights share a scale.
    pub group_len: usize,
    /// The byte offsets of the f16 scales in a block, or in a record if rows are interleaved.
    pub f16_scales: &'static [usize],
    /// For a format with a scale of another kind: whether it is NaN or infinite in a block.
    pub(crate) is_broken: Option<fn(&[u8]) -> bool>,
    pub(crate) record: Option<Record>,
}

/// How the blocks of several rows are interleaved. Both functions take the length of a row, the source and the target.
#[derive(Clone, Copy)]
pub(crate) struct Record {
    pub rows: usize,
    pub interleave: fn(usize, &[u8], &mut [u8]),
    pub deinterleave: fn(usize, &[u8], &mut [u8]),
}

impl Layout {
    /// Blocks of one group, row by row.
    pub const fn new(block_len: usize, block_bytes: usize, f16_scales: &'static [usize]) -> Self {
        Self {
            block_len,
            block_bytes,
            group_len: block_len,
            f16_scales,
            is_broken: None,
            record: None,
        }
    }

    pub(crate) const fn in_groups_of(self, group_len: usize) -> Self {
        Self { group_len, ..self }
    }

    /// Bytes of `weights` weights, which fill whole blocks.
    #[inline]
    pub const fn bytes_for(&self, weights: usize) -> usize {
        weights / self.block_len * self.block_bytes
    }

    /// How many rows share a record: 1 in a type that is not interleaved.
    #[inline]
    pub const fn interleaved_rows(&self) -> usize {
        match &self.record {
            Some(record) => record.rows,
            None => 1,
        }
    }

    /// From plain rows, which fill whole records, to this layout.
    pub fn interleave(&self, row_len: usize, plain: &[u8], records: &mut [u8]) {
        match self.record {
            Some(record) => (record.interleave)(row_len, plain, records),
            None => records.copy_from_slice(plain),
        }
    }

    /// From this layout to plain rows.
    pub fn deinterleave(&self, row_len: usize, records: &[u8], plain: &mut [u8]) {
        match self.record {
            Some(record) => (record.deinterleave)(row_len, records, plain),
            None => plain.copy_from_slice(records),
        }
    }

    /// Multiplies the values of plain `blocks` by `factor`, to within the rounding of an f16. All their scales must be f16.
    pub fn rescale(&self, blocks: &mut [u8], factor: f32) {
        for block in blocks.chunks_exact_mut(self.block_bytes) {
            for &at in self.f16_scales {
                write_f16(block, at, f16::from_f32(read_f16(block, at).to_f32() * factor));
            }
        }
    }

    /// The position of the first weight whose block has a scale that is NaN or infinite.
    pub fn first_non_finite_scale(&self, bytes: &[u8]) -> Option<usize> {
        const EXPONENT: u8 = 0x7c;
        let rows = self.interleaved_rows();
        let is_broken = |record: &[u8]| match self.is_broken {
            Some(is_broken) => is_broken(record),
            None => self.f16_scales.iter().any(|&at| record[at + 1] & EXPONENT == EXPONENT),
        };
        let record = bytes.chunks_exact(rows * self.block_bytes.max(1)).position(is_broken)?;
        Some(record * rows * self.block_len)
    }
}
