//! What IQ2 and IQ3 share: a weight is a number of a codebook's entry, with a sign of its own, times its group's scale.
//! That scale is an odd multiple, from 1 to 31, of a unit. The formats differ only in how they pack these.

use crate::block::bits::{read_bits, read_f16, write_bits, write_f16};
use crate::block::codebook::{Codebook, FLAGS};
use crate::block::strip::{Blocks, CodeRange, Sink};
use crate::block::{Codes, Layout};
use crate::format::{Format, Writable};
use crate::isa::Simd;
use crate::rounding::Rounder;
use crate::rounding::codebook::Search;
use crate::rounding::numbers::error_weights;

/// Places are in bits from the start of the block, which is its f16 `d`.
pub(super) trait Packing {
    const BLOCK_BYTES: usize;
    const GROUP_LEN: usize;
    const CODEBOOK: &'static Codebook;
    /// The unit, over `d`.
    const UNIT: f32;
    /// If not, an octet stores seven signs, and the eighth makes the count of negative weights even.
    const HAS_ALL_SIGNS: bool;

    /// The low eight bits of an entry's index, and any further ones.
    fn index_at(entry: usize) -> [usize; 2];
    fn signs_at(octet: usize) -> usize;
    /// Four bits s, for the multiple 2s + 1.
    fn scale_at(group: usize) -> usize;

    /// See [`Format::unpack_strip`].
    fn strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>);
}

const fn high_index_bits<P: Packing>() -> usize {
    P::CODEBOOK.entries.len().ilog2() as usize - 8
}

const fn sign_bits<P: Packing>() -> usize {
    if P::HAS_ALL_SIGNS { 8 } else { 7 }
}

/// `octet` with the signs that start at bit `shift` of `word` as its flags.
#[inline(always)]
pub(super) fn with_signs<P: Packing, S: Simd>(s: S, octet: S::I, word: S::I, shift: u32) -> S::I {
    // Copies of seven bits, 7 apart, put each of them on its flag.
    let copies = s.mul_ints(s.field(word, shift, 127), s.splat_bits(0x0102_0408));
    let seven = s.field(copies, 0, FLAGS);
    let at_top = if P::HAS_ALL_SIGNS {
        s.shift_left(word, 24 - shift)
    } else {
        // This sums all flags into the last one.
        s.mul_ints(seven, s.splat_bits(0x1111_1111))
    };
    s.or(s.or(octet, seven), s.field(at_top, 0, 1 << 31))
}

#[inline(always)]
pub(super) fn strip_unit<P: Packing, S: Simd>(blocks: Blocks<S>) -> S::F {
    blocks.s.mul(blocks.first_f16(), blocks.s.splat(P::UNIT))
}

impl<P: Packing> Format for P {
    const LAYOUT: Layout = Layout::new(256, P::BLOCK_BYTES, &[0]).in_groups_of(P::GROUP_LEN);
    const CODES: CodeRange = CodeRange::around_zero(P::CODEBOOK.largest_level() as u8);

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, 0);
        for (group, scale) in codes.scales[..256 / P::GROUP_LEN].iter_mut().enumerate() {
            *scale = P::UNIT * f32::from(2 * read_bits(block, P::scale_at(group), 4) + 1);
        }
        let entry_len = P::CODEBOOK.entry_len;
        for (entry, levels) in codes.levels.chunks_exact_mut(entry_len).enumerate() {
            let [low, high] = P::index_at(entry);
            let index = read_bits(block, high, high_index_bits::<P>()) << 8 | read_bits(block, low, 8);
            let first = entry * entry_len;
            let mut signs = read_bits(block, P::signs_at(first / 8), sign_bits::<P>());
            if !P::HAS_ALL_SIGNS {
                signs |= (signs.count_ones() as u16 % 2) << 7;
            }
            for (i, level) in levels.iter_mut().enumerate() {
                *level = P::CODEBOOK.level(index, i, signs >> (first % 8 + i) & 1 == 1);
            }
        }
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        P::strip(blocks, sink);
    }
}

impl<P: Packing> Writable for P {
    const USES_IMPORTANCE: bool = true;
    const SUBSTITUTE: &'static str = "IQ4_NL";

    #[inline(always)]
    fn encode(rounder: impl Rounder, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
        let search = Search::new(P::CODEBOOK, P::GROUP_LEN, P::HAS_ALL_SIGNS);
        let weights = error_weights(values, importance.unwrap_or(&[1.0; 256]), 256, 2.0);
        let blocks = values.as_chunks().0.iter().zip(weights.as_chunks().0);
        bytes.fill(0);
        for ((x, w), block) in blocks.zip(bytes.chunks_exact_mut(P::BLOCK_BYTES)) {
            let found = rounder.search_codebook(&search, x, w);
            write_f16(block, 0, half::f16::from_f32(found.unit / P::UNIT));
            for (entry, &index) in found.indices[..256 / P::CODEBOOK.entry_len].iter().enumerate() {
                let [low, high] = P::index_at(entry);
                write_bits(block, low, 8, index);
                write_bits(block, high, high_index_bits::<P>(), index >> 8);
            }
            for (octet, signs) in found.signs.into_iter().enumerate() {
                write_bits(block, P::signs_at(octet), sign_bits::<P>(), signs.into());
            }
            for (group, &multiple) in found.multiples[..256 / P::GROUP_LEN].iter().enumerate() {
                write_bits(block, P::scale_at(group), 4, (multiple / 2).into());
            }
        }
    }
}
