//! Q1_0 and Q2_0: blocks of 128 weights of one bit, or of 64 weights of two bits, with one scale. ggmill reads these
//! types but does not write them.
//!
//! ```text
//! Q1_0  | d: f16 | qs: [u8; 16] |      18 bytes      weight = d·(2·code − 1)
//! Q2_0  | d: f16 | qs: [u8; 16] |      18 bytes      weight = d·(code − 1)
//! ```
//!
//! `qs` holds the codes in the order of the weights, starting at the lowest bit of the first byte.
//!
//! `unpack` defines the layout in scalar code. `unpack_strip` does the same for the matrix product, with one weight row
//! in each SIMD lane, and passes 32 weights of each row at a time to the `sink` that multiplies them. See `format.rs`
//! for the traits.

use crate::block::bits::{read_bits, read_f16};
use crate::block::strip::{Blocks, CodeRange, Sink, each_byte};
use crate::block::{Codes, Layout};
use crate::format::Format;
use crate::isa::Simd;

pub(super) struct Q1_0;
pub(super) struct Q2_0;

impl Format for Q1_0 {
    const LAYOUT: Layout = Layout::new(128, 18, &[0]);
    const CODES: CodeRange = CodeRange::around_zero(1);

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, 0);
        for (i, level) in codes.levels[..128].iter_mut().enumerate() {
            *level = 2 * read_bits(&block[2..], i, 1) as i8 - 1;
        }
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let d = blocks.first_f16();
        for bits in blocks.read_16_bytes(2) {
            let mut codes = [bits; 8];
            for (j, code) in (0..).zip(&mut codes) {
                // Take the bits of four weights. Four copies of them, 7 bits apart, put a different one at bit 1 of
                // each byte, which makes that byte 2·code.
                let copies = s.mul_ints(s.bit_field(bits, 4 * j, 15), s.splat_bits(0x0040_8102));
                *code = s.bit_field(copies, 0, each_byte(2));
            }
            sink.take(blocks.group(codes, d));
        }
    }
}

impl Format for Q2_0 {
    const LAYOUT: Layout = Layout::new(64, 18, &[0]);
    const CODES: CodeRange = CodeRange::biased(3, 1);

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, 0);
        for (i, level) in codes.levels[..64].iter_mut().enumerate() {
            *level = read_bits(&block[2..], 2 * i, 2) as i8 - 1;
        }
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let d = blocks.first_f16();
        for words in blocks.read_16_bytes(2).as_chunks::<2>().0 {
            let mut codes = [words[0]; 8];
            for (j, code) in (0..).zip(&mut codes) {
                // Spread the four codes of one byte over a word: first a nibble to each half, then two bits to each
                // byte.
                let byte = s.bit_field(words[j as usize / 4], j % 4 * 8, 255);
                let halves = s.or(byte, s.shift_left(byte, 12));
                *code = s.bit_field(s.or(halves, s.shift_left(halves, 6)), 0, each_byte(3));
            }
            sink.take(blocks.group(codes, d));
        }
    }
}
