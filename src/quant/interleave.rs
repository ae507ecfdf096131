//! Q4_0_4_4, Q4_0_4_8 and Q4_0_8_8: Q4_0 with the blocks of R rows interleaved, B bytes at a time.
//!
//! ```text
//! | R × d: f16 | B bytes of row 0 | B bytes of row 1 | … | the next B bytes of row 0 | … |
//! ```
//!
//! There is one such record for each column of blocks. Code bytes are XORed with 0x88, which makes each nibble a
//! signed number.

use super::TensorType as T;

const BLOCK: usize = T::Q4_0.block_bytes();

impl T {
    /// How many rows share a record: 1 in a type that is not interleaved.
    pub(crate) const fn interleaved_rows(self) -> usize {
        match self {
            T::Q4_0_4_4 | T::Q4_0_4_8 => 4,
            T::Q4_0_8_8 => 8,
            _ => 1,
        }
    }

    pub(crate) const fn is_interleaved(self) -> bool {
        self.interleaved_rows() > 1
    }

    /// The type that holds the same values row by row.
    pub(crate) const fn plain(self) -> T {
        if self.is_interleaved() { T::Q4_0 } else { self }
    }
}

/// From Q4_0 to `ty`. The rows fill whole records.
pub(crate) fn interleave(ty: T, row_len: usize, plain: &[u8], records: &mut [u8]) {
    rearrange::<true>(ty, row_len, plain, records);
}

/// From `ty` to Q4_0.
pub(crate) fn deinterleave(ty: T, row_len: usize, records: &[u8], plain: &mut [u8]) {
    rearrange::<false>(ty, row_len, records, plain);
}

fn rearrange<const TO_RECORDS: bool>(ty: T, row_len: usize, from: &[u8], to: &mut [u8]) {
    let row_bytes = ty.bytes_for(row_len);
    assert!(from.len() == to.len() && from.len().is_multiple_of(row_bytes * ty.interleaved_rows()));
    match ty {
        T::Q4_0_4_4 => move_fields::<4, 4, TO_RECORDS>(row_bytes, from, to),
        T::Q4_0_4_8 => move_fields::<4, 8, TO_RECORDS>(row_bytes, from, to),
        T::Q4_0_8_8 => move_fields::<8, 8, TO_RECORDS>(row_bytes, from, to),
        _ => to.copy_from_slice(from),
    }
}

fn move_fields<const R: usize, const B: usize, const TO_RECORDS: bool>(row_bytes: usize, from: &[u8], to: &mut [u8]) {
    // Puts a place in the plain rows and one in the records into the order from, to.
    let direct = |plain: usize, record: usize| if TO_RECORDS { (plain, record) } else { (record, plain) };
    for (from, to) in from.chunks_exact(R * row_bytes).zip(to.chunks_exact_mut(R * row_bytes)) {
        for column in (0..row_bytes).step_by(BLOCK) {
            for row in 0..R {
                let (block, record) = (row * row_bytes + column, R * column);
                let (source, target) = direct(block, record + 2 * row);
                to[target..target + 2].copy_from_slice(&from[source..source + 2]);
                for part in 0..16 / B {
                    let (source, target) = direct(block + 2 + part * B, record + 2 * R + (part * R + row) * B);
                    let codes: [u8; B] = from[source..source + B].try_into().expect("the range has B bytes");
                    to[target..target + B].copy_from_slice(&codes.map(|byte| byte ^ 0x88));
                }
            }
        }
    }
}
