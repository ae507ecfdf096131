//! Q4_0, Q4_1, Q5_0 and Q5_1: blocks of 32 weights of 4 or 5 bits, with one scale `d` and, in the `_1` types, a minimum
//! `m`.
//!
//! ```text
//! Q4_0  | d: f16 |                  | qs: [u8; 16] |    18 bytes    weight = d·(code − 8)
//! Q4_1  | d: f16 | m: f16 |         | qs: [u8; 16] |    20 bytes    weight = d·code + m
//! Q5_0  | d: f16 |        | qh: u32 | qs: [u8; 16] |    22 bytes    weight = d·(code − 16)
//! Q5_1  | d: f16 | m: f16 | qh: u32 | qs: [u8; 16] |    24 bytes    weight = d·code + m
//! ```
//!
//! `qs[i]` has the low four bits of code i in its low nibble, and those of code i + 16 in its high nibble. Bit i of
//! `qh` is the fifth bit of code i.
//!
//! `unpack` defines the layout in scalar code. `unpack_strip` does the same for the matrix product, with one weight row
//! in each SIMD lane, and passes 32 weights of each row at a time to the `sink` that multiplies them. See `format.rs`
//! for the traits.
//!
//! A strip is the consecutive rows of a matrix that are unpacked together, one in each SIMD lane. A group is 32
//! consecutive weights of each of those rows, as the `sink` takes them. A code is the unsigned number stored for a
//! weight, and its level is the integer that the scale multiplies: the code minus a bias of 8 in Q4_0, 16 in Q5_0, and
//! 0 in the `_1` types. `unpack` yields levels, with the bias already subtracted. `unpack_strip` yields codes, and the
//! matrix product subtracts the bias that `CODES` declares. `bit_field(word, shift, mask)` is `word >> shift & mask` in
//! each lane.

use half::f16;

use crate::block::bits::{nibble, read_f16, write_f16, write_nibbles};
use crate::block::strip::{Blocks, CodeRange, Sink, each_byte};
use crate::block::{Codes, Layout};
use crate::format::{Calibrated, Format, Writable};
use crate::grid::{Grid, ScaleStorage, Spacing};
use crate::isa::Simd;
use crate::rounding::numbers::error_weights;
use crate::rounding::{Direct, Method, Rounder};

/// The byte offset of `d` in a block.
const D_OFFSET: usize = 0;
/// The byte offset of `m` in a block.
const M_OFFSET: usize = 2;

/// One of the four formats. `COUNT` is the number of different codes: 16 for 4 bits, or 32 for 5.
pub(super) struct Nibbles<const COUNT: i8, const HAS_MINIMUM: bool>;

pub(super) type Q4_0 = Nibbles<16, false>;
pub(super) type Q4_1 = Nibbles<16, true>;
pub(super) type Q5_0 = Nibbles<32, false>;
pub(super) type Q5_1 = Nibbles<32, true>;

impl<const COUNT: i8, const HAS_MINIMUM: bool> Nibbles<COUNT, HAS_MINIMUM> {
    /// Whether a block has the field `qh`.
    const HAS_FIFTH_BITS: bool = COUNT == 32;
    /// The stored code that stands for level 0.
    const BIAS: i8 = if HAS_MINIMUM { 0 } else { COUNT / 2 };
    /// How a block is rounded when there is no importance matrix.
    const DIRECT: Direct = if HAS_MINIMUM {
        Direct::Affine(COUNT)
    } else {
        Direct::Symmetric(COUNT)
    };
    /// The byte offset of `qs`.
    const QS_OFFSET: usize = Self::DIRECT.block_bytes() - 16;
}

impl<const COUNT: i8, const HAS_MINIMUM: bool> Format for Nibbles<COUNT, HAS_MINIMUM> {
    /// A block has 32 weights in 18 to 24 bytes. The list holds the byte offsets of the f16 `d` and, if the type has
    /// it, `m`.
    const LAYOUT: Layout = Layout::new(
        32,
        Self::DIRECT.block_bytes(),
        if HAS_MINIMUM {
            &[D_OFFSET, M_OFFSET]
        } else {
            &[D_OFFSET]
        },
    );
    /// Codes run from 0 to `COUNT − 1`, and `BIAS` is the code for level 0.
    const CODES: CodeRange = CodeRange {
        has_minimum: HAS_MINIMUM,
        ..CodeRange::biased(COUNT as u8 - 1, Self::BIAS as u8)
    };

    fn unpack(block: &[u8], codes: &mut Codes) {
        let (head, qs) = block.split_at(Self::QS_OFFSET);
        codes.d = read_f16(head, D_OFFSET);
        if HAS_MINIMUM {
            codes.dmin = read_f16(head, M_OFFSET);
        }
        let qh = match head.last_chunk() {
            Some(&bytes) if Self::HAS_FIFTH_BITS => u32::from_le_bytes(bytes),
            _ => 0,
        };
        for (i, level) in codes.levels[..32].iter_mut().enumerate() {
            let fifth = (qh >> i & 1) as u8;
            *level = (fifth << 4 | nibble(qs, i)) as i8 - Self::BIAS;
        }
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let head = blocks.read_16_bytes(0);
        let mut group = blocks.group(
            blocks.nibbles(blocks.read_16_bytes(Self::QS_OFFSET)),
            s.low_f16(head[0]),
        );
        if HAS_MINIMUM {
            group.minimum[0] = blocks.high_f16(head[0]);
        }
        if Self::HAS_FIFTH_BITS {
            // In Q5_1, `qh` is the block's second 32-bit word. In Q5_0, it straddles the first two.
            let bits = if HAS_MINIMUM {
                head[1]
            } else {
                s.or(s.shift_right(head[0], 16), s.shift_left(head[1], 16))
            };
            for (j, code) in group.codes.iter_mut().enumerate() {
                // Take the fifth bits of this word's four codes. Four copies of them, 7 bits apart, put a different one
                // at bit 4 of each byte.
                let four_bits = s.bit_field(bits, 4 * j as u32, 0x0f);
                let two_copies = s.or(s.shift_left(four_bits, 4), s.shift_left(four_bits, 11));
                *code = s.or(
                    *code,
                    s.bit_field(s.or(two_copies, s.shift_left(two_copies, 14)), 0, each_byte(0x10)),
                );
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
        // Q4_0 has so few levels that a wider search pays.
        (16, false) => Grid {
            spacing: Spacing::Symmetric { peak_range: [6.6, 9.7] },
            ..Grid::symmetric(-8.0, 7.0, ScaleStorage::F16)
        },
        (_, false) => Grid::symmetric(-16.0, 15.0, ScaleStorage::F16),
    };

    #[inline(always)]
    fn pack(codes: &Codes, block: &mut [u8]) {
        let (head, qs) = block.split_at_mut(Self::QS_OFFSET);
        let stored: [u8; 32] = std::array::from_fn(|i| (codes.levels[i] + Self::BIAS) as u8);
        write_f16(head, D_OFFSET, codes.d);
        if HAS_MINIMUM {
            write_f16(head, M_OFFSET, codes.dmin);
        }
        if Self::HAS_FIFTH_BITS
            && let Some(qh) = head.last_chunk_mut()
        {
            let mut bits = 0u32;
            for (i, code) in stored.iter().enumerate() {
                bits |= u32::from(code >> 4 & 1) << i;
            }
            *qh = bits.to_le_bytes();
        }
        write_nibbles(&stored, qs);
    }
}
