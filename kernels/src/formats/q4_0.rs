//! Q4_0, Q4_1, Q5_0 and Q5_1: 32 weights of 4 or 5 bits, with or without a minimum.
//!
//! ```text
//! Q4_0  | d: f16 |                          | 16 nibble bytes |    weight = d·(code − 8)
//! Q4_1  | d: f16 | m: f16 |                 | 16 nibble bytes |    weight = d·code + m
//! Q5_0  | d: f16 |        | fifth bits: u32 | 16 nibble bytes |    weight = d·(code − 16)
//! Q5_1  | d: f16 | m: f16 | fifth bits: u32 | 16 nibble bytes |    weight = d·code + m
//! ```

use half::f16;

use crate::block::bits::{nibble, read_f16, write_f16, write_nibbles};
use crate::block::strip::{Blocks, CodeRange, Sink, each_byte};
use crate::block::{Codes, Layout};
use crate::format::{Calibrated, Format, Writable};
use crate::grid::{Grid, ScaleStorage, Spacing};
use crate::isa::Simd;
use crate::rounding::numbers::error_weights;
use crate::rounding::{Direct, Method, Rounder};

/// `COUNT` is the number of codes.
pub(super) struct Nibbles<const COUNT: i8, const HAS_MINIMUM: bool>;

pub(super) type Q4_0 = Nibbles<16, false>;
pub(super) type Q4_1 = Nibbles<16, true>;
pub(super) type Q5_0 = Nibbles<32, false>;
pub(super) type Q5_1 = Nibbles<32, true>;

impl<const COUNT: i8, const HAS_MINIMUM: bool> Nibbles<COUNT, HAS_MINIMUM> {
    const HAS_FIFTH_BITS: bool = COUNT == 32;
    /// The stored code of level 0.
    const BIAS: i8 = if HAS_MINIMUM { 0 } else { COUNT / 2 };
    const DIRECT: Direct = if HAS_MINIMUM {
        Direct::Affine(COUNT)
    } else {
        Direct::Symmetric(COUNT)
    };
    const NIBBLES_AT: usize = Self::DIRECT.block_bytes() - 16;
}

impl<const COUNT: i8, const HAS_MINIMUM: bool> Format for Nibbles<COUNT, HAS_MINIMUM> {
    const LAYOUT: Layout = Layout::new(32, Self::DIRECT.block_bytes(), if HAS_MINIMUM { &[0, 2] } else { &[0] });
    const CODES: CodeRange = CodeRange {
        has_minimum: HAS_MINIMUM,
        ..CodeRange::biased(COUNT as u8 - 1, Self::BIAS as u8)
    };

    fn unpack(block: &[u8], codes: &mut Codes) {
        let (head, nibbles) = block.split_at(Self::NIBBLES_AT);
        codes.d = read_f16(head, 0);
        if HAS_MINIMUM {
            codes.dmin = read_f16(head, 2);
        }
        let fifth_bits = head
            .last_chunk()
            .filter(|_| Self::HAS_FIFTH_BITS)
            .map_or(0, |&bits| u32::from_le_bytes(bits));
        for (i, level) in codes.levels[..32].iter_mut().enumerate() {
            let fifth = (fifth_bits >> i & 1) as u8;
            *level = (fifth << 4 | nibble(nibbles, i)) as i8 - Self::BIAS;
        }
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let head = blocks.words(0);
        let mut group = blocks.group(blocks.nibbles(blocks.words(Self::NIBBLES_AT)), s.low_f16(head[0]));
        if HAS_MINIMUM {
            group.minimum[0] = blocks.high_f16(head[0]);
        }
        if Self::HAS_FIFTH_BITS {
            let bits = if HAS_MINIMUM {
                head[1]
            } else {
                s.or(s.shift_right(head[0], 16), s.shift_left(head[1], 16))
            };
            for (j, code) in group.codes.iter_mut().enumerate() {
                // Copies of the four bits, 7 apart, put one of them at the foot of each byte.
                let four = s.field(bits, 4 * j as u32, 15);
                let twice = s.or(s.shift_left(four, 4), s.shift_left(four, 11));
                *code = s.or(*code, s.field(s.or(twice, s.shift_left(twice, 14)), 0, each_byte(16)));
            }
        }
        sink.take(group);
    }
}

impl<const COUNT: i8, const HAS_MINIMUM: bool> Writable for Nibbles<COUNT, HAS_MINIMUM> {
    const USES_IMPORTANCE: bool = true;
    const SUBSTITUTE: &'static str = "F16";

    #[inline(always)]
    fn encode(rounder: impl Rounder, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
        let Some(importance) = importance else {
            return rounder.direct(Self::DIRECT, values, bytes, Self::pack);
        };
        let count = f32::from(COUNT);
        let method = if HAS_MINIMUM {
            Method::weighted_affine(count - 1.0)
        } else {
            Method::Symmetric(count / 2.0)
        };
        let weights = error_weights(values, importance, importance.len(), 1.0);
        let fits = rounder.fit::<32>(method, values, &weights);
        let blocks = bytes.chunks_exact_mut(Self::LAYOUT.block_bytes);
        let mut codes = Codes::default();
        for ((x, fit), block) in values.as_chunks::<32>().0.iter().zip(fits).zip(blocks) {
            codes.d = f16::from_f32(fit.scale);
            codes.dmin = f16::from_f32(fit.minimum);
            fit.levels(method, x, &mut codes.levels[..32]);
            Self::pack(&codes, block);
        }
    }
}

impl<const COUNT: i8, const HAS_MINIMUM: bool> Calibrated for Nibbles<COUNT, HAS_MINIMUM> {
    const GRID: Grid = match (COUNT, HAS_MINIMUM) {
        (_, true) => Grid::affine((COUNT - 1) as f32, ScaleStorage::F16),
        // With so few levels, a wider search pays.
        (16, false) => Grid {
            spacing: Spacing::Symmetric { reach: [6.6, 9.7] },
            ..Grid::symmetric(-8.0, 7.0, ScaleStorage::F16)
        },
        (_, false) => Grid::symmetric(-16.0, 15.0, ScaleStorage::F16),
    };

    #[inline(always)]
    fn pack(codes: &Codes, block: &mut [u8]) {
        let (head, nibbles) = block.split_at_mut(Self::NIBBLES_AT);
        let stored: [u8; 32] = std::array::from_fn(|i| (codes.levels[i] + Self::BIAS) as u8);
        write_f16(head, 0, codes.d);
        if HAS_MINIMUM {
            write_f16(head, 2, codes.dmin);
        }
        if let Some(bits) = head.last_chunk_mut().filter(|_| Self::HAS_FIFTH_BITS) {
            *bits = (0..32)
                .fold(0u32, |bits, i| bits | u32::from(stored[i] >> 4 & 1) << i)
                .to_le_bytes();
        }
        write_nibbles(&stored, nibbles);
    }
}
