//! IQ4_XS: super-blocks of 256 weights with IQ4_NL's 4-bit codes and uneven levels, in 8 sub-blocks (groups) that each
//! have a 6-bit scale.
//!
//! ```text
//! | d: f16 | scales_h: u16 | scales_l: [u8; 4] | qs: [u8; 128] |      136 bytes
//! 0        2               4                   8
//!
//! weight = d·(scale − 32)·LEVELS[code]
//! ```
//!
//! `scales_h` has the top two bits of each scale and `scales_l` the low four, both starting with group 0 at the lowest
//! bit. Each group has 16 bytes of `qs`, in which byte i holds code i in its low nibble and code i + 16 in its high
//! nibble.
//!
//! `unpack` defines the layout in scalar code. `unpack_strip` does the same for the matrix product, with one weight row
//! in each SIMD lane, and passes 32 weights of each row at a time to the `sink` that multiplies them. See `format.rs`
//! for the traits.
//!
//! A strip is the consecutive rows of a matrix that are unpacked together, one in each SIMD lane. A group is a
//! sub-block, whose weights share a scale; `blocks.group` and its variants instead bundle 32 weights of each row for
//! the `sink`. A code is the stored 4-bit index, and its level is `LEVELS[code]`, the integer that the scale
//! multiplies. Both functions yield levels, so there is no bias to subtract. `bit_field(word, shift, mask)` is `word >>
//! shift & mask` in each lane.

use half::f16;

use super::iq4_nl::{IQ4_NL, unpack_levels, write_nearest};
use crate::block::bits::{read_bits, read_f16, write_bits, write_f16};
use crate::block::strip::{Blocks, CodeRange, Sink};
use crate::block::{Codes, Layout};
use crate::format::{Calibrated, Format, Writable};
use crate::grid::{Grid, ScaleStorage};
use crate::isa::Simd;
use crate::rounding::iq4::LEVELS;
use crate::rounding::numbers::{error_weights, nearest, peak, reciprocal};
use crate::rounding::{Method, Rounder};

/// The byte offset of `d` in a block.
const D_OFFSET: usize = 0;
/// The byte offset of `scales_h` in a block.
const SCALES_H_OFFSET: usize = 2;
/// The byte offset of `scales_l` in a block.
const SCALES_L_OFFSET: usize = 4;
/// The byte offset of `qs` in a block.
const QS_OFFSET: usize = 8;

pub(super) struct IQ4_XS;

impl Format for IQ4_XS {
    /// A block has 256 weights in 136 bytes, in groups of 32 that share a scale. The list holds the byte offset of the
    /// f16 scale `d`.
    const LAYOUT: Layout = Layout::new(256, 136, &[D_OFFSET]).in_groups_of(32);
    /// The matrix product gets the levels themselves, as signed bytes with no bias.
    const CODES: CodeRange = CodeRange::SIGNED;

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, D_OFFSET);
        for (group, scale) in codes.scales[..8].iter_mut().enumerate() {
            let stored = read_bits(block, 8 * SCALES_H_OFFSET + 2 * group, 2) << 4
                | read_bits(block, 8 * SCALES_L_OFFSET + 4 * group, 4);
            *scale = f32::from(stored) - 32.0;
        }
        unpack_levels(&block[QS_OFFSET..], &mut codes.levels);
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let head = blocks.read_16_bytes(0);
        let d = s.low_f16(head[0]);
        for group in 0..8 {
            let scale = s.or(
                s.bit_field(head[1], 4 * group, 0x0f),
                s.bit_field(head[0], 12 + 2 * group, 0b11 << 4),
            );
            let levels = blocks.looked_up_nibbles(QS_OFFSET + 16 * group as usize, LEVELS);
            sink.take(blocks.group(levels, blocks.scale_from_field(d, scale, 0, 0x3f, 32.0)));
        }
    }
}

/// Writes `d`, `scales_h` and `scales_l`. The first eight of `scales` are integers from −32 to 31.
#[inline(always)]
fn write_scales(d: f16, scales: &[f32], block: &mut [u8]) {
    write_f16(block, D_OFFSET, d);
    block[SCALES_H_OFFSET..QS_OFFSET].fill(0);
    for (group, scale) in scales[..8].iter().enumerate() {
        let stored = (scale + 32.0) as u16;
        write_bits(block, 8 * SCALES_H_OFFSET + 2 * group, 2, stored >> 4);
        write_bits(block, 8 * SCALES_L_OFFSET + 4 * group, 4, stored);
    }
}

impl Writable for IQ4_XS {
    const USES_IMPORTANCE: bool = true;
    const SUBSTITUTE: &str = "IQ4_NL";

    #[inline(always)]
    fn encode(rounder: impl Rounder, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
        let weights = match importance {
            None => values.iter().map(|x| x * x).collect(),
            Some(importance) => error_weights(values, importance, 256, 2.0),
        };
        let fits = rounder.fit::<32>(Method::Iq4, values, &weights);
        let blocks = values.as_chunks::<256>().0.iter().zip(fits.as_chunks::<8>().0);
        for ((x, fits), block) in blocks.zip(bytes.chunks_exact_mut(Self::LAYOUT.block_bytes)) {
            let fitted = fits.map(|fit| fit.scale);
            // As in llama-quantize, the scales and the codes are chosen with `d` before it is rounded to an f16.
            let d = -peak(&fitted) / 32.0;
            let inv_scale = reciprocal(d).unwrap_or(0.0);
            let scales = fitted.map(|scale| nearest(inv_scale * scale).clamp(-32, 31) as f32);
            write_scales(f16::from_f32(d), &scales, block);
            for (group, x) in x.as_chunks().0.iter().enumerate() {
                let inv_group_scale = reciprocal(d * scales[group]).unwrap_or(0.0);
                write_nearest(x, inv_group_scale, &mut block[QS_OFFSET + 16 * group..]);
            }
        }
    }
}

impl Calibrated for IQ4_XS {
    const GRID: Grid = Grid {
        storage: ScaleStorage::SubScales([-32.0, 31.0]),
        ..IQ4_NL::GRID
    };

    fn pack(codes: &Codes, block: &mut [u8]) {
        write_scales(codes.d, &codes.scales, block);
        for (group, levels) in codes.levels.as_chunks().0.iter().enumerate() {
            write_nearest(&levels.map(f32::from), 1.0, &mut block[QS_OFFSET + 16 * group..]);
        }
    }
}
