//! IQ1_S and IQ1_M: 256 weights as 32 codebook entries of eight numbers, each −1, 0 or 1, shifted by an eighth.
//!
//! ```text
//! IQ1_S  | d: f16 | 32 index bytes | 8 × (4 × 3 high index bits, 3 scale bits, shift bit) |
//! IQ1_M  | 32 index bytes | 32 × (3 high index bits, shift bit) | 4 × (4 × 3 scale bits, 4 bits of d) |
//! weight = d·(2·scale + 1)·(entry + ⅛), or − ⅛ if the shift bit is set
//! ```

use half::f16;

use crate::block::bits::{read_bits, read_f16};
use crate::block::codebook::{Codebook, FLAGS, parse};
use crate::block::strip::{Blocks, CodeRange, Sink};
use crate::block::{Codes, Layout};
use crate::format::Format;
use crate::isa::Simd;

/// In eighths. The flag is the shift bit.
const CODEBOOK: &Codebook = &Codebook::new(
    &parse::<2048>(include_str!("codebooks/iq1_s.txt")),
    8,
    [-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0],
);

pub(super) struct IQ1_S;
pub(super) struct IQ1_M;

/// `places` gives, in bits, where an octet's high index bits and its shift bit are.
fn unpack_levels(block: &[u8], indices_at: usize, places: impl Fn(usize) -> [usize; 2], codes: &mut Codes) {
    for (octet, levels) in codes.levels.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let [high, shift] = places(octet);
        let index = read_bits(block, high, 3) << 8 | u16::from(block[indices_at + octet]);
        *levels = std::array::from_fn(|i| CODEBOOK.level(index, i, read_bits(block, shift, 1) == 1));
    }
}

fn scale(block: &[u8], at: usize) -> f32 {
    f32::from(2 * read_bits(block, at, 3) + 1) / 8.0
}

/// The codes of a group. `places` gives those of an octet's high index bits and its shift bit in `extra`.
#[inline(always)]
fn strip_codes<S: Simd>(s: S, indices: S::I, extra: S::I, places: impl Fn(u32) -> [u32; 2]) -> [S::I; 8] {
    CODEBOOK.strip_codes(
        s,
        #[inline(always)]
        |octet| {
            let [high, shift] = places(octet);
            let index = s.or(
                s.field(indices, 8 * octet, 255),
                s.shift_left(s.shift_right(extra, high), 8),
            );
            let flags = s.mul_ints(s.field(extra, shift, 1), s.splat_bits(FLAGS));
            s.or(s.gather(CODEBOOK.entries, index), flags)
        },
    )
}

impl Format for IQ1_S {
    const LAYOUT: Layout = Layout::new(256, 50, &[0]).in_groups_of(32);
    const CODES: CodeRange = CodeRange::around_zero(9);

    fn unpack(block: &[u8], codes: &mut Codes) {
        let extra_at = |group: usize| 8 * 34 + 16 * group;
        codes.d = read_f16(block, 0);
        (0..8).for_each(|group| codes.scales[group] = scale(block, extra_at(group) + 12));
        let places = |octet: usize| [octet % 4 * 3, 15].map(|bit| extra_at(octet / 4) + bit);
        unpack_levels(block, 2, places, codes);
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let unit = s.mul(blocks.first_f16(), s.splat(0.125));
        let extras = blocks.words(34);
        for (group, indices) in (0..).zip(blocks.run_of_32(2)) {
            let extra = s.shift_right(extras[group as usize / 2], group % 2 * 16);
            let codes = strip_codes(s, indices, extra, |octet| [3 * octet, 15]);
            sink.take(blocks.group(codes, blocks.odd_multiple(unit, extra, 12, 7)));
        }
    }
}

impl IQ1_M {
    fn d(block: &[u8]) -> f16 {
        f16::from_bits((0..4).map(|i| u16::from(block[49 + 2 * i] >> 4) << (4 * i)).sum())
    }
}

impl Format for IQ1_M {
    const LAYOUT: Layout = Layout {
        is_broken: Some(|block| !Self::d(block).is_finite()),
        ..Layout::new(256, 56, &[]).in_groups_of(16)
    };
    const CODES: CodeRange = IQ1_S::CODES;

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = Self::d(block);
        codes.scales = std::array::from_fn(|group| scale(block, 8 * 48 + group / 4 * 16 + group % 4 * 3));
        unpack_levels(block, 0, |octet| [0, 3].map(|bit| 8 * 32 + 4 * octet + bit), codes);
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let extras = blocks.words(32);
        let tail = blocks.words(40);
        let low_byte = s.or(s.field(tail[2], 12, 0x000f), s.field(tail[2], 24, 0x00f0));
        let high_byte = s.or(s.field(tail[3], 4, 0x0f00), s.field(tail[3], 16, 0xf000));
        let unit = s.mul(s.low_f16(s.or(low_byte, high_byte)), s.splat(0.125));
        for (group, indices) in (0..).zip(blocks.run_of_32(0)) {
            let extra = s.shift_right(extras[group as usize / 2], group % 2 * 16);
            let codes = strip_codes(s, indices, extra, |octet| [4 * octet, 4 * octet + 3]);
            let shift = group / 2 % 2 * 16 + group % 2 * 6;
            sink.take(blocks.halves_with_odd_multiples(codes, unit, tail[2 + group as usize / 4], shift, 3));
        }
    }
}
