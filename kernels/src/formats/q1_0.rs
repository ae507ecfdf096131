//! Q1_0 and Q2_0: weights of one or two bits, in plain order, with one scale.
//!
//! ```text
//! Q1_0  | d: f16 | 128 × 1 bit |       weight = d·(2·code − 1)
//! Q2_0  | d: f16 | 64 × 2 bits |       weight = d·(code − 1)
//! ```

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
        for bits in blocks.words(2) {
            let mut codes = [bits; 8];
            for (j, code) in (0..).zip(&mut codes) {
                // Copies of the four bits, 7 apart, put one of them at bit 1 of each byte.
                let copies = s.mul_ints(s.field(bits, 4 * j, 15), s.splat_bits(0x0040_8102));
                *code = s.field(copies, 0, each_byte(2));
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
        for words in blocks.words(2).as_chunks::<2>().0 {
            let mut codes = [words[0]; 8];
            for (j, code) in (0..).zip(&mut codes) {
                // A nibble goes to each half of the word, and then two bits to each byte.
                let byte = s.field(words[j as usize / 4], j % 4 * 8, 255);
                let halves = s.or(byte, s.shift_left(byte, 12));
                *code = s.field(s.or(halves, s.shift_left(halves, 6)), 0, each_byte(3));
            }
            sink.take(blocks.group(codes, d));
        }
    }
}
