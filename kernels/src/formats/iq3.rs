//! IQ3_XXS and IQ3_S: 256 weights as 64 codebook entries of four, with signs.
//!
//! ```text
//! IQ3_XXS  | d: f16 | 64 index bytes | 8 × (4 × 7 signs, 4 scale bits) |
//! IQ3_S    | d: f16 | 64 index bytes | 64 high index bits | 32 sign bytes | 8 × 4 scale bits |
//! weight = ±d·(2·scale + 1)·entry, and half of that in IQ3_XXS
//! ```

use super::signed_entries::{Packing, strip_unit, with_signs};
use crate::block::codebook::{Codebook, parse};
use crate::block::strip::{Blocks, Sink};
use crate::isa::Simd;

pub(super) struct IQ3_XXS;
pub(super) struct IQ3_S;

/// The codes of a group, from its eight index bytes, any eight high index bits, and its signs.
#[inline(always)]
fn strip_codes<P: Packing, S: Simd>(s: S, indices: [S::I; 2], high_bits: Option<S::I>, signs: S::I) -> [S::I; 8] {
    P::CODEBOOK.strip_codes(
        s,
        #[inline(always)]
        |octet| {
            let mut nibbles = s.splat_bits(0);
            for entry in 2 * octet..2 * octet + 2 {
                let mut index = s.field(indices[entry as usize / 4], entry % 4 * 8, 255);
                if let Some(bits) = high_bits {
                    index = s.or(index, s.field(s.shift_left(bits, 8 - entry), 0, 256));
                }
                nibbles = s.or(
                    nibbles,
                    s.shift_left(s.gather(P::CODEBOOK.entries, index), entry % 2 * 4),
                );
            }
            with_signs::<P, S>(s, nibbles, signs, octet * if P::HAS_ALL_SIGNS { 8 } else { 7 })
        },
    )
}

impl Packing for IQ3_XXS {
    const BLOCK_BYTES: usize = 98;
    const GROUP_LEN: usize = 32;
    const CODEBOOK: &Codebook = &Codebook::signed(
        &parse::<256>(include_str!("codebooks/iq3_xxs.txt")),
        4,
        &[2, 6, 10, 14, 18, 22, 26, 31],
    );
    const UNIT: f32 = 0.5;
    const HAS_ALL_SIGNS: bool = false;

    fn index_at(entry: usize) -> [usize; 2] {
        [16 + 8 * entry; 2]
    }

    fn signs_at(octet: usize) -> usize {
        8 * 66 + octet / 4 * 32 + octet % 4 * 7
    }

    fn scale_at(group: usize) -> usize {
        8 * 66 + 32 * group + 28
    }

    #[inline(always)]
    fn strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let unit = strip_unit::<Self, S>(blocks);
        for half in 0..2 {
            let indices = blocks.run_of_32(2 + 32 * half);
            for (&indices, signs) in indices.as_chunks().0.iter().zip(blocks.words(66 + 16 * half)) {
                let codes = strip_codes::<Self, S>(blocks.s, indices, None, signs);
                sink.take(blocks.group(codes, blocks.odd_multiple(unit, signs, 28, 15)));
            }
        }
    }
}

impl Packing for IQ3_S {
    const BLOCK_BYTES: usize = 110;
    const GROUP_LEN: usize = 32;
    const CODEBOOK: &Codebook = &Codebook::signed(
        &parse::<512>(include_str!("codebooks/iq3_s.txt")),
        4,
        &[1, 3, 5, 7, 9, 11, 13, 15],
    );
    const UNIT: f32 = 1.0;
    const HAS_ALL_SIGNS: bool = true;

    fn index_at(entry: usize) -> [usize; 2] {
        [16 + 8 * entry, 8 * 66 + entry]
    }

    fn signs_at(octet: usize) -> usize {
        8 * (74 + octet)
    }

    fn scale_at(group: usize) -> usize {
        8 * 106 + 4 * group
    }

    #[inline(always)]
    fn strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let unit = strip_unit::<Self, S>(blocks);
        let high_bits = blocks.words(66);
        let scales = blocks.words(94)[3];
        for (half, &high_bits) in high_bits[..2].iter().enumerate() {
            let indices = blocks.run_of_32(2 + 32 * half);
            let groups = indices.as_chunks().0.iter().zip(blocks.words(74 + 16 * half));
            for (group, (&indices, signs)) in (0..).zip(groups) {
                let codes = strip_codes::<Self, S>(s, indices, Some(s.shift_right(high_bits, 8 * group)), signs);
                let scale = blocks.odd_multiple(unit, scales, 16 * half as u32 + 4 * group, 15);
                sink.take(blocks.group(codes, scale));
            }
        }
    }
}
