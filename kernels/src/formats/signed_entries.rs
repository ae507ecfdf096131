//! The decoder and the encoder that IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS and IQ3_S share.
//!
//! In all five, a super-block has 256 weights, and each four or eight of them are one entry of a codebook (ggml's
//! grid). Every weight has a sign of its own. A sub-block (group) of 16 or 32 weights has a 4-bit scale s:
//!
//! ```text
//! weight = ±d·D_FACTOR·(2s + 1)·entry[i]
//! ```
//!
//! The formats differ only in their codebooks and in where they put these bits. `iq2.rs` and `iq3.rs` describe that
//! through [`Packing`], from which this file implements [`Format`] and [`Writable`]. An octet is eight consecutive
//! weights, whose signs are stored together.
//!
//! A strip is the consecutive rows of a matrix that are unpacked together, one in each SIMD lane. A group is a
//! sub-block, whose weights share a scale; `blocks.group` and its variants instead bundle 32 weights of each row for
//! the `sink`. A level is the signed integer, looked up in the codebook, that the scale multiplies. The matrix product
//! takes codes, which are levels plus a bias that makes them non-negative, and it subtracts that bias itself.
//! `bit_field(word, shift, mask)` is `word >> shift & mask` in each lane.

use crate::block::bits::{read_bits, read_f16, write_bits, write_f16};
use crate::block::codebook::{Codebook, FLAGS};
use crate::block::strip::{Blocks, CodeRange, Sink};
use crate::block::{Codes, Layout};
use crate::codec::Codec;
use crate::format::{Format, Writable};
use crate::isa::Simd;
use crate::rounding::Rounder;
use crate::rounding::codebook::{BlockChoice, CodebookSearch};
use crate::rounding::codebook_grid::CodebookFormat;
use crate::rounding::numbers::error_weights;

/// Where one format stores its indices, signs and scales. Positions are in bits from the start of the block, which
/// begins with the f16 `d`.
pub(super) trait Packing {
    const BLOCK_BYTES: usize;
    /// How many weights share a scale.
    const GROUP_LEN: usize;
    const CODEBOOK: &'static Codebook;
    /// The constant that `d` is multiplied by to give the super-scale, of which each group's scale is an odd multiple.
    const D_FACTOR: f32;
    /// Whether an octet stores all eight signs. If not, it stores seven, and the eighth makes the number of negative
    /// weights even.
    const HAS_ALL_SIGNS: bool;

    /// Returns the positions of the low eight bits of the codebook index of the block's entry number `entry`, and of
    /// its higher bits. The second is not used if the codebook has only 256 entries.
    fn index_at(entry: usize) -> [usize; 2];
    /// Returns the position of an octet's sign bits.
    fn signs_at(octet: usize) -> usize;
    /// Returns the position of a group's 4-bit scale.
    fn scale_at(group: usize) -> usize;

    /// Implements [`Format::unpack_strip`]: it unpacks one block of several rows, with one row in each SIMD lane, and
    /// passes 32 weights of each at a time to the `sink` that multiplies them.
    fn unpack_rows<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>);
}

/// Returns how many bits a codebook index has beyond the low eight.
const fn high_index_bits<P: Packing>() -> usize {
    P::CODEBOOK.entries.len().ilog2() as usize - 8
}

/// Returns how many sign bits an octet stores.
const fn sign_bits<P: Packing>() -> usize {
    if P::HAS_ALL_SIGNS { 8 } else { 7 }
}

/// Adds signs to `octet`, which has one nibble for each weight, as `block/codebook.rs` describes. The signs start at
/// bit `shift` of `word`, and each goes to the top bit (the flag) of its weight's nibble.
#[inline(always)]
pub(super) fn with_signs<P: Packing, S: Simd>(s: S, octet: S::I, word: S::I, shift: u32) -> S::I {
    // Four copies of the first seven signs, 7 bits apart, put each sign on its weight's flag.
    let copies = s.mul_ints(s.bit_field(word, shift, 0x7f), s.splat_bits(0x0102_0408));
    let seven_flags = s.bit_field(copies, 0, FLAGS);
    let eighth_at_top = if P::HAS_ALL_SIGNS {
        s.shift_left(word, 24 - shift)
    } else {
        // This product adds all seven flags into the top bit, which so becomes their parity.
        s.mul_ints(seven_flags, s.splat_bits(0x1111_1111))
    };
    s.or(s.or(octet, seven_flags), s.bit_field(eighth_at_top, 0, 0b1 << 31))
}

/// Returns `d·D_FACTOR` for the block of each row.
#[inline(always)]
pub(super) fn read_super_scale<P: Packing, S: Simd>(blocks: Blocks<S>) -> S::F {
    blocks.s.mul(blocks.first_f16(), blocks.s.splat(P::D_FACTOR))
}

impl<P: Packing> Format for P {
    /// A block has 256 weights. The list holds the byte offset of its one f16 scale, `d`.
    const LAYOUT: Layout = Layout::new(256, P::BLOCK_BYTES, &[0]).in_groups_of(P::GROUP_LEN);
    /// The codebook's largest magnitude is both the bound on the levels and the bias.
    const CODES: CodeRange = CodeRange::around_zero(P::CODEBOOK.largest_level() as u8);

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, 0);
        for (group, scale) in codes.scales[..256 / P::GROUP_LEN].iter_mut().enumerate() {
            *scale = P::D_FACTOR * f32::from(2 * read_bits(block, P::scale_at(group), 4) + 1);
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
        P::unpack_rows(blocks, sink);
    }
}

impl<P: Packing> Writable for P {
    const USES_IMPORTANCE: bool = true;
    const SUBSTITUTE: &'static str = "IQ4_NL";

    #[inline(always)]
    fn encode(rounder: impl Rounder, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
        let search = CodebookSearch::new(P::CODEBOOK, P::GROUP_LEN, P::HAS_ALL_SIGNS);
        let weights = error_weights(values, importance.unwrap_or(&[1.0; 256]), 256, 2.0);
        let blocks = values.as_chunks().0.iter().zip(weights.as_chunks().0);
        for ((x, w), block) in blocks.zip(bytes.chunks_exact_mut(P::BLOCK_BYTES)) {
            write_block::<P>(&rounder.search_codebook(&search, x, w), block);
        }
    }
}

/// Writes the bytes of one block.
fn write_block<P: Packing>(found: &BlockChoice, block: &mut [u8]) {
    block.fill(0);
    write_f16(block, 0, half::f16::from_f32(found.super_scale / P::D_FACTOR));
    for (entry, &index) in found.indices[..256 / P::CODEBOOK.entry_len].iter().enumerate() {
        let [low, high] = P::index_at(entry);
        write_bits(block, low, 8, index);
        write_bits(block, high, high_index_bits::<P>(), index >> 8);
    }
    for (octet, signs) in found.signs.into_iter().enumerate() {
        write_bits(block, P::signs_at(octet), sign_bits::<P>(), signs.into());
    }
    for (group, &sub_scale) in found.sub_scales[..256 / P::GROUP_LEN].iter().enumerate() {
        write_bits(block, P::scale_at(group), 4, (sub_scale / 2).into());
    }
}

/// Builds the codec of one of these formats.
pub(super) const fn codec<P: Packing>(name: &'static str) -> Codec {
    let format = CodebookFormat {
        codebook: P::CODEBOOK,
        group_len: P::GROUP_LEN,
        has_all_signs: P::HAS_ALL_SIGNS,
        d_factor: P::D_FACTOR,
        write_block: write_block::<P>,
    };
    Codec::with_codebook::<P>(name, format)
}
