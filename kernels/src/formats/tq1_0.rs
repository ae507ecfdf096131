//! TQ1_0: 256 weights that are each −d, 0 or d, five to a byte.
//!
//! ```text
//! | 32 × 5 trits | 16 × 5 trits | 4 × 4 trits | d: f16 |      weight = d·(trit − 1)
//! ```
//!
//! A byte is a base-3 fraction of 256. Each run of bytes gives all its first digits, then all its second ones.

use super::tq2_0::round_to_trits;
use crate::block::bits::{read_f16, write_f16};
use crate::block::strip::{Blocks, CodeRange, Scaling, Sink};
use crate::block::{Codes, Layout};
use crate::format::{Format, Writable};
use crate::isa::Simd;
use crate::rounding::Rounder;

pub(super) struct TQ1_0;

/// The low byte of each half of a word.
const EVEN: u32 = 0x00ff_00ff;

/// The four fractions of a word, in two words that leave each a byte to overflow into.
#[derive(Clone, Copy)]
struct Fractions<S: Simd>([S::I; 2]);

impl<S: Simd> Fractions<S> {
    #[inline(always)]
    fn of<const N: usize>(s: S, words: [S::I; N]) -> [Self; N] {
        let mut all = [Self([words[0]; 2]); N];
        for (fractions, word) in all.iter_mut().zip(words) {
            fractions.0 = [s.field(word, 0, EVEN), s.field(word, 8, EVEN)];
        }
        all
    }

    /// Multiplies each by 3, and returns what overflowed: the next trits.
    #[inline(always)]
    fn next_trits(&mut self, s: S) -> S::I {
        let [even, odd] = self.0;
        let even = s.add_ints(even, s.add_ints(even, even));
        let odd = s.add_ints(odd, s.add_ints(odd, odd));
        self.0 = [s.field(even, 0, EVEN), s.field(odd, 0, EVEN)];
        s.or(s.field(even, 8, EVEN), s.field(odd, 0, !EVEN))
    }
}

/// Fills `codes` with the next trits of each of `fractions` in turn.
#[inline(always)]
fn take_turns<S: Simd>(s: S, fractions: &mut [Fractions<S>], codes: &mut [S::I]) {
    for (index, code) in codes.iter_mut().enumerate() {
        *code = fractions[index % fractions.len()].next_trits(s);
    }
}

impl Format for TQ1_0 {
    const LAYOUT: Layout = Layout::new(256, 54, &[52]);
    const CODES: CodeRange = CodeRange::biased(3, 1).scaled(Scaling::ByBlock);

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, 52);
        let mut levels = codes.levels.iter_mut();
        for (run, digits) in [(0..32, 5), (32..48, 5), (48..52, 4)] {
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
        let mut codes = blocks.run_of_32(0);
        let mut first = Fractions::of(s, codes);
        for _ in 0..5 {
            take_turns(s, &mut first, &mut codes);
            sink.take(blocks.group(codes, d));
        }
        let mut second = Fractions::of(s, blocks.words(32));
        for _ in 0..2 {
            take_turns(s, &mut second, &mut codes);
            sink.take(blocks.group(codes, d));
        }
        take_turns(s, &mut second, &mut codes[..4]);
        take_turns(s, &mut Fractions::of(s, [blocks.words(36)[3]]), &mut codes[4..]);
        sink.take(blocks.group(codes, d));
    }
}

/// Each of `N` bytes gets every `N`th of `trits`, as a base-3 fraction that is rounded up.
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
            write_run::<16>(&trits[160..240], &mut block[32..]);
            write_run::<4>(&trits[240..], &mut block[48..]);
            write_f16(block, 52, d);
        }
    }
}
