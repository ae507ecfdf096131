//! How a tensor type's weights are laid out in a GGUF file: the sizes of its blocks, and where their scales are.
//!
//! Most types store a matrix row by row, which is called plain here. The repacked forms of Q4_0 interleave four or
//! eight rows, and a record is then one block from each of those rows, stored together.

use half::f16;

use super::bits::{read_f16, write_f16};

/// The sizes of a type's blocks, and where their scales are.
#[derive(Clone, Copy)]
pub struct Layout {
    /// How many weights a block has, which is ggml's `blck_size`.
    pub block_len: usize,
    /// The size of a block in bytes, which is ggml's `type_size`.
    pub block_bytes: usize,
    /// How many consecutive weights share a scale: the length of a sub-block, or of the block if it has none.
    pub group_len: usize,
    /// The byte offsets of the f16 scales in a block, or in a record if rows are interleaved.
    pub f16_scales: &'static [usize],
    /// For a format whose scale is not a plain f16, the function that tells whether a block's scale is NaN or infinite.
    pub(crate) has_non_finite_scale: Option<fn(&[u8]) -> bool>,
    /// How rows are interleaved, or `None` if the type stores them one after another.
    pub(crate) interleaving: Option<Interleaving>,
}

/// How the blocks of several rows are interleaved. Both functions take the number of weights in a row, the source and
/// the destination.
#[derive(Clone, Copy)]
pub(crate) struct Interleaving {
    /// How many rows share a record.
    pub rows: usize,
    pub interleave: fn(usize, &[u8], &mut [u8]),
    pub deinterleave: fn(usize, &[u8], &mut [u8]),
}

impl Layout {
    /// Describes a type with plain rows, in which all weights of a block share one scale.
    pub const fn new(block_len: usize, block_bytes: usize, f16_scales: &'static [usize]) -> Self {
        Self {
            block_len,
            block_bytes,
            group_len: block_len,
            f16_scales,
            has_non_finite_scale: None,
            interleaving: None,
        }
    }

    /// Divides each block into sub-blocks of `group_len` weights, each with a scale of its own.
    pub(crate) const fn in_groups_of(self, group_len: usize) -> Self {
        Self { group_len, ..self }
    }

    /// Returns the size in bytes of `weights` weights, which must fill whole blocks.
    #[inline]
    pub const fn bytes_for(&self, weights: usize) -> usize {
        weights / self.block_len * self.block_bytes
    }

    /// Returns how many rows share a record, which is 1 for a type that is not interleaved.
    #[inline]
    pub const fn interleaved_rows(&self) -> usize {
        match &self.interleaving {
            Some(interleaving) => interleaving.rows,
            None => 1,
        }
    }

    /// Copies plain rows of `row_len` weights into this layout. The rows must fill whole records.
    pub fn interleave(&self, row_len: usize, plain: &[u8], records: &mut [u8]) {
        match self.interleaving {
            Some(interleaving) => (interleaving.interleave)(row_len, plain, records),
            None => records.copy_from_slice(plain),
        }
    }

    /// Copies rows of `row_len` weights from this layout into plain rows.
    pub fn deinterleave(&self, row_len: usize, records: &[u8], plain: &mut [u8]) {
        match self.interleaving {
            Some(interleaving) => (interleaving.deinterleave)(row_len, records, plain),
            None => plain.copy_from_slice(records),
        }
    }

    /// Multiplies the weights of plain `blocks` by `factor`, to within the rounding of an f16, by changing only their
    /// scales. All scales of the type must be f16.
    pub fn rescale(&self, blocks: &mut [u8], factor: f32) {
        for block in blocks.chunks_exact_mut(self.block_bytes) {
            for &at in self.f16_scales {
                write_f16(block, at, f16::from_f32(read_f16(block, at).to_f32() * factor));
            }
        }
    }

    /// Returns the index of the first weight whose block has a scale that is NaN or infinite.
    pub fn first_non_finite_scale(&self, bytes: &[u8]) -> Option<usize> {
        // These are the exponent bits in the high byte of an f16. NaN and infinity have all of them set.
        const EXPONENT: u8 = 0x7c;
        let rows = self.interleaved_rows();
        let has_non_finite_scale = |record: &[u8]| match self.has_non_finite_scale {
            Some(has_non_finite_scale) => has_non_finite_scale(record),
            None => self.f16_scales.iter().any(|&at| record[at + 1] & EXPONENT == EXPONENT),
        };
        let record = bytes
            .chunks_exact(rows * self.block_bytes.max(1))
            .position(has_non_finite_scale)?;
        Some(record * rows * self.block_len)
    }
}
