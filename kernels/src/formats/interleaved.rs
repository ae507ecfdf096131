//! Q4_0_4_4, Q4_0_4_8 and Q4_0_8_8: Q4_0 with the blocks of R rows interleaved, B bytes at a time.
//!
//! ```text
//! | R × d: f16 | B bytes of row 0 | B bytes of row 1 | … | the next B bytes of row 0 | … |
//! ```
//!
//! There is one such record for each column of blocks. Code bytes are XORed with 0x88, which makes each nibble a
//! signed number.

use super::q4_0::Q4_0;
use crate::block::strip::{Blocks, CodeRange, Sink, each_byte};
use crate::block::{Codes, Layout, Record};
use crate::format::Format;
use crate::isa::Simd;

const BLOCK: usize = Q4_0::LAYOUT.block_bytes;

pub(super) struct Interleaved<const R: usize, const B: usize>;

impl<const R: usize, const B: usize> Format for Interleaved<R, B> {
    const LAYOUT: Layout = Layout {
        f16_scales: [0, 2, 4, 6, 8, 10, 12, 14].split_at(R).0,
        record: Some(Record {
            rows: R,
            interleave: rearrange::<R, B, true>,
            deinterleave: rearrange::<R, B, false>,
        }),
        ..Q4_0::LAYOUT
    };
    const CODES: CodeRange = Q4_0::CODES;

    fn unpack(block: &[u8], codes: &mut Codes) {
        Q4_0::unpack(block, codes);
    }

    /// A record already has a row in each lane, or in each two lanes.
    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let mut words = [s.splat_bits(0); 4];
        for half in 0..2 {
            let at = 2 * R + half * 8 * R;
            let a = blocks.quads(at, 32);
            let b = blocks.quads(at + 16, 32);
            let (a, b) = if B == 4 {
                (a, b)
            } else {
                (s.even_words(a, b), s.odd_words(a, b))
            };
            words[2 * half] = s.xor(a, s.splat_bits(each_byte(0x88)));
            words[2 * half + 1] = s.xor(b, s.splat_bits(each_byte(0x88)));
        }
        let d = s.low_f16(s.spread_halves(blocks.quads(0, 8)));
        sink.take(blocks.group(blocks.nibbles(words), d));
    }
}

fn rearrange<const R: usize, const B: usize, const TO_RECORDS: bool>(row_len: usize, from: &[u8], to: &mut [u8]) {
    let row_bytes = Q4_0::LAYOUT.bytes_for(row_len);
    assert!(from.len() == to.len() && from.len().is_multiple_of(R * row_bytes));
    // Puts a place in the plain rows and one in the records into the order from, to.
    let direct = |plain: usize, record: usize| if TO_RECORDS { (plain, record) } else { (record, plain) };
    for (from, to) in from.chunks_exact(R * row_bytes).zip(to.chunks_exact_mut(R * row_bytes)) {
        for column in (0..row_bytes).step_by(BLOCK) {
            for row in 0..R {
                let block = row * row_bytes + column;
                let record = R * column;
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
