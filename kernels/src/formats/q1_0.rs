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
//!
//! A strip is the consecutive rows of a matrix that are unpacked together, one in each SIMD lane. A group is 32
//! consecutive weights of each of those rows, as the `sink` takes them. A level is the integer that `d` multiplies: −1
//! or 1 in Q1_0, and −1 to 2 in Q2_0. `unpack` yields levels. `unpack_strip` yields each level plus a bias of 1, as an
//! unsigned byte, and the matrix product subtracts that bias. That byte is Q2_0's stored code, and twice Q1_0's stored
//! bit. `bit_field(word, shift, mask)` is `word >> shift & mask` in each lane.

use crate::block::bits::{read_bits, read_f16};
use crate::block::strip::{Blocks, CodeRange, Sink, each_byte};
use crate::block::{Codes, Layout};
use crate::format::Format;
use crate::isa::Simd;

/// The byte offset of `d` in a block.
const D_OFFSET: usize = 0;
/// The byte offset of `qs` in a block.
const QS_OFFSET: usize = 2;

/// Multiplying by this adds up four copies of a number, shifted left by 1, 8, 15 and 22 bits.
const FOUR_COPIES: u32 = 0x0040_8102;

pub(super) struct Q1_0;
pub(super) struct Q2_0;

impl Format for Q1_0 {
    /// A block has 128 weights in 18 bytes. The list holds the byte offset of the f16 scale `d`.
    const LAYOUT: Layout = Layout::new(128, 18, &[D_OFFSET]);
    /// Levels lie between −1 and 1. With the bias of 1, the matrix product gets the bytes 0 and 2.
    const CODES: CodeRange = CodeRange::around_zero(1);

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, D_OFFSET);
        for (i, level) in codes.levels[..128].iter_mut().enumerate() {
            *level = 2 * read_bits(&block[QS_OFFSET..], i, 1) as i8 - 1;
        }
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let d = blocks.first_f16();
        // Each 32-bit word of `qs` holds one group. Word j of `codes` gets a byte for each of weights 4j to 4j + 3.
        for bits in blocks.read_16_bytes(QS_OFFSET) {
            let mut codes = [bits; 8];
            for (j, code) in (0..).zip(&mut codes) {
                // Take the bits of four weights. Four copies of them, 7 bits apart, put a different one at bit 1 of
                // each byte, which makes that byte 2·code.
                let copies = s.mul_ints(s.bit_field(bits, 4 * j, 0x0f), s.splat_bits(FOUR_COPIES));
                *code = s.bit_field(copies, 0, each_byte(0b10));
            }
            sink.take(blocks.group(codes, d));
        }
    }
}

impl Format for Q2_0 {
    /// A block has 64 weights in 18 bytes. The list holds the byte offset of the f16 scale `d`.
    const LAYOUT: Layout = Layout::new(64, 18, &[D_OFFSET]);
    /// Codes run from 0 to 3, and the bias, which is the code for zero, is 1.
    const CODES: CodeRange = CodeRange::biased(3, 1);

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, D_OFFSET);
        for (i, level) in codes.levels[..64].iter_mut().enumerate() {
            *level = read_bits(&block[QS_OFFSET..], 2 * i, 2) as i8 - 1;
        }
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let d = blocks.first_f16();
        // Each two 32-bit words of `qs` hold one group. Word j of `codes` gets a byte for each of weights 4j to 4j + 3.
        for words in blocks.read_16_bytes(QS_OFFSET).as_chunks::<2>().0 {
            let mut codes = [words[0]; 8];
            for (j, code) in (0..).zip(&mut codes) {
                // Spread the four codes of one byte over a word: first a nibble to each half, then two bits to each
                // byte.
                let byte = s.bit_field(words[j as usize / 4], j % 4 * 8, 0xff);
                let halves = s.or(byte, s.shift_left(byte, 12));
                *code = s.bit_field(s.or(halves, s.shift_left(halves, 6)), 0, each_byte(0b11));
            }
            sink.take(blocks.group(codes, d));
        }
    }
}
