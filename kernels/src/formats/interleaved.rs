//! Q4_0_4_4, Q4_0_4_8 and Q4_0_8_8: Q4_0 repacked for SIMD, with the blocks of R rows interleaved B bytes at a time.
//!
//! The blocks that R consecutive rows have at the same columns are stored together, as one record:
//!
//! ```text
//! | d: [f16; R] | B bytes of row 0's qs | B bytes of row 1's qs | … | the next B bytes of row 0's qs | … |
//! ```
//!
//! The bytes of `qs` are XORed with 0x88, which turns each nibble into a signed number. These types have no encoder of
//! their own: a tensor is quantized to Q4_0 and then interleaved. `unpack` takes a block that has been deinterleaved.
//! `unpack_strip` reads the records in place for the matrix product, with one row in each SIMD lane, and passes them to
//! the `sink` that multiplies them.
//!
//! A strip is the consecutive rows of a matrix that are unpacked together, one in each SIMD lane. A group is 32
//! consecutive weights of each of those rows, as the `sink` takes them. A code is the unsigned number stored for a
//! weight, and its level is the integer that the scale multiplies: the code minus a bias of 8. `unpack` yields levels,
//! with the bias already subtracted. `unpack_strip` yields codes, and the matrix product subtracts the bias that
//! `CODES` declares.

use super::q4_0::Q4_0;
use crate::block::strip::{Blocks, CodeRange, Sink, each_byte};
use crate::block::{Codes, Interleaving, Layout};
use crate::format::Format;
use crate::isa::Simd;

/// The size of one row's block in bytes.
const BLOCK_BYTES: usize = Q4_0::LAYOUT.block_bytes;

/// The type Q4_0_R_B, which interleaves `R` rows, `B` bytes at a time.
pub(super) struct Interleaved<const R: usize, const B: usize>;

impl<const R: usize, const B: usize> Format for Interleaved<R, B> {
    /// The sizes are Q4_0's. A record starts with its R f16 scales, at byte offsets 0, 2, 4 and so on.
    const LAYOUT: Layout = Layout {
        f16_scales: [0, 2, 4, 6, 8, 10, 12, 14].split_at(R).0,
        interleaving: Some(Interleaving {
            rows: R,
            interleave: rearrange::<R, B, true>,
            deinterleave: rearrange::<R, B, false>,
        }),
        ..Q4_0::LAYOUT
    };
    /// Once the XOR is undone, the codes are Q4_0's: 0 to 15, with a bias of 8.
    const CODES: CodeRange = Q4_0::CODES;

    fn unpack(block: &[u8], codes: &mut Codes) {
        Q4_0::unpack(block, codes);
    }

    /// Needs no transposition. If B is 4, a record already has one row in each 32-bit lane. If B is 8, each row has two
    /// adjacent lanes, which one shuffle separates.
    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let mut words = [s.splat_bits(0); 4];
        for half in 0..2 {
            let at = 2 * R + half * 8 * R;
            let a = blocks.read_record_quads(at, 32);
            let b = blocks.read_record_quads(at + 16, 32);
            let (a, b) = if B == 4 {
                (a, b)
            } else {
                (s.even_lanes(a, b), s.odd_lanes(a, b))
            };
            words[2 * half] = s.xor(a, s.splat_bits(each_byte(0x88)));
            words[2 * half + 1] = s.xor(b, s.splat_bits(each_byte(0x88)));
        }
        let d = s.low_f16(s.widen_low_u16(blocks.read_record_quads(0, 8)));
        sink.take(blocks.group(blocks.nibbles(words), d));
    }
}

/// Copies Q4_0 rows of `row_len` weights from plain order into records if `TO_RECORDS`, and otherwise back.
fn rearrange<const R: usize, const B: usize, const TO_RECORDS: bool>(row_len: usize, from: &[u8], to: &mut [u8]) {
    let row_bytes = Q4_0::LAYOUT.bytes_for(row_len);
    assert!(from.len() == to.len() && from.len().is_multiple_of(R * row_bytes));
    // This orders an offset in the plain rows and the matching one in the records as (source, target).
    let source_and_target = |plain: usize, record: usize| if TO_RECORDS { (plain, record) } else { (record, plain) };
    for (from, to) in from.chunks_exact(R * row_bytes).zip(to.chunks_exact_mut(R * row_bytes)) {
        for column in (0..row_bytes).step_by(BLOCK_BYTES) {
            for row in 0..R {
                let block = row * row_bytes + column;
                let record = R * column;
                let (source, target) = source_and_target(block, record + 2 * row);
                to[target..target + 2].copy_from_slice(&from[source..source + 2]);
                for part in 0..16 / B {
                    let (source, target) =
                        source_and_target(block + 2 + part * B, record + 2 * R + (part * R + row) * B);
                    let codes: [u8; B] = from[source..source + B].try_into().expect("the range has B bytes");
                    to[target..target + B].copy_from_slice(&codes.map(|byte| byte ^ 0x88));
                }
            }
        }
    }
}
