//! TQ1_0: blocks of 256 ternary weights, each −d, 0 or d. A weight is a base-3 digit (a trit), and a byte holds five.
//!
//! ```text
//! | qs: [u8; 48] | qh: [u8; 4] | d: f16 |      54 bytes
//!
//! weight = d·(trit − 1)
//! ```
//!
//! A byte divided by 256 is a fraction whose base-3 digits are the trits, so multiplying the byte by 3 carries the next
//! trit out of it. The bytes form three runs: the first 32 of `qs`, the last 16 of `qs`, and `qh`, whose bytes have
//! only four trits each. Within a run, the weights are the first trit of every byte, then the second of every byte, and
//! so on.
//!
//! `unpack` defines the layout in scalar code. `unpack_strip` does the same for the matrix product, with one weight row
//! in each SIMD lane, and passes 32 weights of each row at a time to the `sink` that multiplies them. See `format.rs`
//! for the traits.
//!
//! A strip is the consecutive rows of a matrix that are unpacked together, one in each SIMD lane. A group is 32
//! consecutive weights of each of those rows, as the `sink` takes them. A code is the trit stored for a weight, and its
//! level is the integer that the scale multiplies: the code minus a bias of 1. `unpack` yields levels, with the bias
//! already subtracted. `unpack_strip` yields codes, and the matrix product subtracts the bias that `CODES` declares.
//! `bit_field(word, shift, mask)` is `word >> shift & mask` in each lane.

use super::tq2_0::round_to_trits;
use crate::block::bits::{read_f16, write_f16};
use crate::block::strip::{Blocks, CodeRange, Scaling, Sink};
use crate::block::{Codes, Layout};
use crate::format::{Format, Writable};
use crate::isa::Simd;
use crate::rounding::Rounder;

/// The byte offset of the second run of `qs` in a block.
const SECOND_RUN_OFFSET: usize = 32;
/// The byte offset of `qh` in a block.
const QH_OFFSET: usize = 48;
/// The byte offset of `d` in a block.
const D_OFFSET: usize = 52;

pub(super) struct TQ1_0;

/// The mask of bytes 0 and 2 of a 32-bit word.
const EVEN_BYTES: u32 = 0x00ff_00ff;

/// Four packed bytes of each row, split into the even and the odd ones, so that each has an empty byte above it to
/// carry into.
#[derive(Clone, Copy)]
struct Fractions<S: Simd>([S::I; 2]);

impl<S: Simd> Fractions<S> {
    /// Splits each of `words`, which have four packed bytes in each lane.
    #[inline(always)]
    fn split<const N: usize>(s: S, words: [S::I; N]) -> [Self; N] {
        let mut all = [Self([words[0]; 2]); N];
        for (fractions, word) in all.iter_mut().zip(words) {
            fractions.0 = [s.bit_field(word, 0, EVEN_BYTES), s.bit_field(word, 8, EVEN_BYTES)];
        }
        all
    }

    /// Multiplies each fraction by 3, and returns the carries, which are the next trit of each of the four bytes.
    #[inline(always)]
    fn next_trits(&mut self, s: S) -> S::I {
        let [even, odd] = self.0;
        let even = s.add_ints(even, s.add_ints(even, even));
        let odd = s.add_ints(odd, s.add_ints(odd, odd));
        self.0 = [s.bit_field(even, 0, EVEN_BYTES), s.bit_field(odd, 0, EVEN_BYTES)];
        s.or(s.bit_field(even, 8, EVEN_BYTES), s.bit_field(odd, 0, !EVEN_BYTES))
    }
}

/// Fills `codes` with trits, taking the next four from each of `fractions` in turn.
#[inline(always)]
fn extract_trits<S: Simd>(s: S, fractions: &mut [Fractions<S>], codes: &mut [S::I]) {
    for (index, code) in codes.iter_mut().enumerate() {
        *code = fractions[index % fractions.len()].next_trits(s);
    }
}

impl Format for TQ1_0 {
    /// A block has 256 weights in 54 bytes. The list holds the byte offset of the f16 scale `d`.
    const LAYOUT: Layout = Layout::new(256, 54, &[D_OFFSET]);
    /// Codes run from 0 to 2, and the bias, which is the code for zero, is 1. The bound of 3 is the largest 2-bit
    /// number, and the whole block shares one scale.
    const CODES: CodeRange = CodeRange::biased(3, 1).scaled(Scaling::PerBlock);

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, D_OFFSET);
        let mut levels = codes.levels.iter_mut();
        for (run, digits) in [
            (0..SECOND_RUN_OFFSET, 5),
            (SECOND_RUN_OFFSET..QH_OFFSET, 5),
            (QH_OFFSET..D_OFFSET, 4),
        ] {
            for digit in 0..digits {
                for (byte, level) in block[run.clone()].iter().zip(&mut levels) {
                    let fraction = byte.wrapping_mul(3u8.pow(digit));
                    *level = ((u16::from(fraction) * 3) >> 8) as i8 - 1;
                }
            }
        }
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let d = blocks.last_f16();
        // The first run holds 160 weights, which go to the sink 32 at a time.
        let mut codes = blocks.read_32_bytes(0);
        let mut first_run = Fractions::split(s, codes);
        for _ in 0..5 {
            extract_trits(s, &mut first_run, &mut codes);
            sink.take(blocks.group(codes, d));
        }
        // The second run holds 80. Its last 16 go to the sink together with the 16 of `qh`.
        let mut second_run = Fractions::split(s, blocks.read_16_bytes(SECOND_RUN_OFFSET));
        for _ in 0..2 {
            extract_trits(s, &mut second_run, &mut codes);
            sink.take(blocks.group(codes, d));
        }
        extract_trits(s, &mut second_run, &mut codes[..4]);
        extract_trits(
            s,
            &mut Fractions::split(s, [blocks.read_16_bytes(QH_OFFSET - 12)[3]]),
            &mut codes[4..],
        );
        sink.take(blocks.group(codes, d));
    }
}

/// Packs `trits` into a run of `N` bytes. Each byte gets every `N`th trit, as a base-3 fraction of 256. The fraction is
/// rounded up, so that the decoder's truncation gives the same trits back.
#[inline(always)]
fn write_run<const N: usize>(trits: &[u8], bytes: &mut [u8]) {
    let mut numbers = [0u16; N];
    for (trits, place) in trits.as_chunks::<N>().0.iter().zip([81, 27, 9, 3, 1]) {
        for (number, &trit) in numbers.iter_mut().zip(trits) {
            *number += place * u16::from(trit);
        }
    }
    for (byte, number) in bytes[..N].iter_mut().zip(numbers) {
        *byte = (256 * number).div_ceil(243) as u8;
    }
}

impl Writable for TQ1_0 {
    const USES_IMPORTANCE: bool = false;
    const SUBSTITUTE: &str = "Q4_0";

    #[inline(always)]
    fn encode(_rounder: impl Rounder, values: &[f32], _importance: Option<&[f32]>, bytes: &mut [u8]) {
        for (x, block) in values.as_chunks().0.iter().zip(bytes.as_chunks_mut::<54>().0) {
            let (d, trits) = round_to_trits(x);
            write_run::<32>(&trits[..160], block);
            write_run::<16>(&trits[160..240], &mut block[SECOND_RUN_OFFSET..]);
            write_run::<4>(&trits[240..], &mut block[QH_OFFSET..]);
            write_f16(block, D_OFFSET, d);
        }
    }
}
