//! IQ2_XXS, IQ2_XS and IQ2_S: 256 weights as 32 codebook entries of eight, with signs.
//!
//! ```text
//! IQ2_XXS  | d: f16 | 8 × (4 index bytes, 4 × 7 signs, 4 scale bits) |
//! IQ2_XS   | d: f16 | 32 × (9 index bits, 7 signs) | 16 × 4 scale bits |
//! IQ2_S    | d: f16 | 32 index bytes | 32 sign bytes | 32 × 2 high index bits | 16 × 4 scale bits |
//! weight = ±d·(2·scale + 1)/8·entry
//! ```

use super::signed_entries::{Packing, strip_unit, with_signs};
use crate::block::codebook::{Codebook, parse};
use crate::block::strip::{Blocks, Sink};
use crate::isa::Simd;

const MAGNITUDES: &[i8] = &[8, 25, 43];

pub(super) struct IQ2_XXS;
pub(super) struct IQ2_XS;
pub(super) struct IQ2_S;

impl Packing for IQ2_XXS {
    const BLOCK_BYTES: usize = 66;
    const GROUP_LEN: usize = 32;
    const CODEBOOK: &Codebook = &Codebook::signed(&parse::<256>(include_str!("codebooks/iq2_xxs.txt")), 8, MAGNITUDES);
    const UNIT: f32 = 0.125;
    const HAS_ALL_SIGNS: bool = false;

    fn index_at(entry: usize) -> [usize; 2] {
        [16 + entry / 4 * 64 + entry % 4 * 8; 2]
    }

    fn signs_at(octet: usize) -> usize {
        48 + octet / 4 * 64 + octet % 4 * 7
    }

    fn scale_at(group: usize) -> usize {
        76 + group * 64
    }

    #[inline(always)]
    fn strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let unit = strip_unit::<Self, S>(blocks);
        for pair in 0..4 {
            for &[indices, signs] in blocks.words(2 + 16 * pair).as_chunks().0 {
                let codes = Self::CODEBOOK.strip_codes(
                    s,
                    #[inline(always)]
                    |octet| {
                        let entry = s.gather(Self::CODEBOOK.entries, s.shift_right(indices, 8 * octet));
                        with_signs::<Self, S>(s, entry, signs, 7 * octet)
                    },
                );
                sink.take(blocks.group(codes, blocks.odd_multiple(unit, signs, 28, 15)));
            }
        }
    }
}

impl Packing for IQ2_XS {
    const BLOCK_BYTES: usize = 74;
    const GROUP_LEN: usize = 16;
    const CODEBOOK: &Codebook = &Codebook::signed(&parse::<512>(include_str!("codebooks/iq2_xs.txt")), 8, MAGNITUDES);
    const UNIT: f32 = 0.125;
    const HAS_ALL_SIGNS: bool = false;

    fn index_at(entry: usize) -> [usize; 2] {
        [16 + 16 * entry, 24 + 16 * entry]
    }

    fn signs_at(octet: usize) -> usize {
        25 + 16 * octet
    }

    fn scale_at(group: usize) -> usize {
        8 * 66 + 4 * group
    }

    #[inline(always)]
    fn strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let unit = strip_unit::<Self, S>(blocks);
        let tail = blocks.words(58);
        for pair in 0..4 {
            let words = blocks.words(2 + 16 * pair as usize);
            for (group, words) in (2 * pair..).zip(words.as_chunks::<2>().0) {
                let codes = Self::CODEBOOK.strip_codes(
                    s,
                    #[inline(always)]
                    |octet| {
                        let word = words[octet as usize / 2];
                        let entry = s.gather(Self::CODEBOOK.entries, s.shift_right(word, octet % 2 * 16));
                        with_signs::<Self, S>(s, entry, word, octet % 2 * 16 + 9)
                    },
                );
                let scales = tail[2 + group as usize / 4];
                sink.take(blocks.halves_with_odd_multiples(codes, unit, scales, group % 4 * 8, 4));
            }
        }
    }
}

impl Packing for IQ2_S {
    const BLOCK_BYTES: usize = 82;
    const GROUP_LEN: usize = 16;
    const CODEBOOK: &Codebook = &Codebook::signed(&parse::<1024>(include_str!("codebooks/iq2_s.txt")), 8, MAGNITUDES);
    const UNIT: f32 = 0.125;
    const HAS_ALL_SIGNS: bool = true;

    fn index_at(entry: usize) -> [usize; 2] {
        [16 + 8 * entry, 8 * 66 + 2 * entry]
    }

    fn signs_at(octet: usize) -> usize {
        8 * (34 + octet)
    }

    fn scale_at(group: usize) -> usize {
        8 * 74 + 4 * group
    }

    #[inline(always)]
    fn strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let unit = strip_unit::<Self, S>(blocks);
        let tail = blocks.words(66);
        for half in 0..2 {
            let indices = blocks.words(2 + 16 * half);
            let signs = blocks.words(34 + 16 * half);
            for (group, (indices, signs)) in (0..).zip(indices.into_iter().zip(signs)) {
                let high_bits = s.shift_left(s.shift_right(tail[half], 8 * group), 8);
                let codes = Self::CODEBOOK.strip_codes(
                    s,
                    #[inline(always)]
                    |octet| {
                        let index = s.or(s.field(indices, 8 * octet, 255), s.field(high_bits, 2 * octet, 3 << 8));
                        with_signs::<Self, S>(s, s.gather(Self::CODEBOOK.entries, index), signs, 8 * octet)
                    },
                );
                sink.take(blocks.halves_with_odd_multiples(codes, unit, tail[2 + half], 8 * group, 4));
            }
        }
    }
}
