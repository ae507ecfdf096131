//! MXFP4 and NVFP4: weights that are 4-bit floats (E2M1), with scales that are 8-bit floats. ggmill reads both types,
//! and writes MXFP4.
//!
//! ```text
//! MXFP4  | e: E8M0 | qs: [u8; 16] |            32 weights, 17 bytes      weight = 2^(e − 128)·LEVELS[code]
//! NVFP4  | d: [E4M3; 4] | qs: [u8; 32] |       64 weights, 36 bytes      weight = d[group]/2·LEVELS[code]
//! ```
//!
//! In MXFP4, `qs[i]` has code i in its low nibble and code i + 16 in its high nibble. NVFP4 has four sub-blocks
//! (groups) of 16 weights. Each takes 8 bytes of `qs`, with its first eight codes in the low nibbles and the others in
//! the high nibbles.
//!
//! `unpack` defines the layout in scalar code. `unpack_strip` does the same for the matrix product, with one weight row
//! in each SIMD lane, and passes 32 weights of each row at a time to the `sink` that multiplies them. See `format.rs`
//! for the traits.
//!
//! A strip is the consecutive rows of a matrix that are unpacked together, one in each SIMD lane. A group is a
//! sub-block, whose weights share a scale; `blocks.group` and its variants instead bundle 32 weights of each row for
//! the `sink`. A code is the stored 4-bit float, and its level is `LEVELS[code]`, the integer that the scale
//! multiplies. For NVFP4, `unpack_strip` adds a bias of 12 to each level, which the matrix product subtracts. MXFP4 has
//! no bias. `bit_field(word, shift, mask)` is `word >> shift & mask` in each lane.

use half::f16;

use crate::block::bits::{nibble, write_nibbles};
use crate::block::strip::{Blocks, CodeRange, Group, Sink};
use crate::block::{Codes, Layout};
use crate::format::{Format, Writable};
use crate::isa::Simd;
use crate::rounding::Rounder;
use crate::rounding::numbers::largest_magnitude_bits;

/// The byte offset of `qs` in a block of MXFP4.
const MXFP4_QS_OFFSET: usize = 1;
/// The byte offset of `qs` in a block of NVFP4.
const NVFP4_QS_OFFSET: usize = 4;

/// Twice the value of each E2M1 code, which makes them all integers. The scales are halved to match.
const LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

pub(super) struct MXFP4;
pub(super) struct NVFP4;

impl MXFP4 {
    /// The value of `e` that stands for NaN.
    const NAN: u8 = 255;
    /// 2⁻¹²⁷, the power for an `e` of 0. It is subnormal as an f32, so it cannot be made by shifting `e` into the
    /// exponent.
    const LEAST_POWER: f32 = f32::MIN_POSITIVE / 2.0;

    /// Returns `2^(e − 128)`, the factor of [`LEVELS`].
    #[inline(always)]
    fn scale(e: u8) -> f32 {
        f32::from_bits(u32::from(e) << 23).max(Self::LEAST_POWER) / 2.0
    }
}

impl Format for MXFP4 {
    /// A block has 32 weights in 17 bytes. The list of f16 scales is empty, since no scale is stored as a plain f16.
    const LAYOUT: Layout = Layout {
        has_non_finite_scale: Some(|block| block[0] == Self::NAN),
        ..Layout::new(32, 17, &[])
    };
    /// The codes are signed, because a bias would leave a rounding error in the product, which the huge scale of a
    /// block of tiny weights would magnify. See `encode` for how such a block gets its scale.
    const CODES: CodeRange = CodeRange::SIGNED;

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = f16::ONE;
        codes.scales[0] = Self::scale(block[0]);
        for (i, level) in codes.levels[..32].iter_mut().enumerate() {
            *level = LEVELS[usize::from(nibble(&block[MXFP4_QS_OFFSET..], i))];
        }
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let power = s.as_float(s.shift_left(s.bit_field(blocks.read_16_bytes(0)[0], 0, 0xff), 23));
        let scale = s.mul(s.max(power, s.splat(Self::LEAST_POWER)), s.splat(0.5));
        sink.take(blocks.group(blocks.looked_up_nibbles(MXFP4_QS_OFFSET, LEVELS), scale));
    }
}

impl Writable for MXFP4 {
    const USES_IMPORTANCE: bool = false;
    const SUBSTITUTE: &str = "F16";

    #[inline(always)]
    fn encode(_rounder: impl Rounder, values: &[f32], _importance: Option<&[f32]>, bytes: &mut [u8]) {
        for (x, block) in values.as_chunks::<32>().0.iter().zip(bytes.as_chunks_mut::<17>().0) {
            let peak = f32::from_bits(largest_magnitude_bits(x));
            // As in llama-quantize, the logarithm is rounded to f32 before its floor is taken, and the exponent of a
            // tiny peak wraps around to a huge one.
            let e = ((f64::from(peak).log2() as f32).floor() as i32).wrapping_add(125) as u8;
            block[0] = if peak == 0.0 || e == Self::NAN { 0 } else { e };
            let scale = Self::scale(block[0]);
            // A code's low three bits count the midpoints between levels that lie below the weight's magnitude.
            let midpoints = [0.5, 1.5, 2.5, 3.5, 5.0, 7.0, 10.0].map(|midpoint| midpoint * scale);
            let mut stored = [0; 32];
            for (code, &x) in stored.iter_mut().zip(x) {
                let magnitude: u32 = midpoints.iter().map(|&midpoint| u32::from(x.abs() > midpoint)).sum();
                *code = (magnitude + 8 * u32::from(x < -midpoints[0])) as u8;
            }
            write_nibbles(&stored, &mut block[MXFP4_QS_OFFSET..]);
        }
    }
}

impl NVFP4 {
    /// E4M3's NaN, which this format reads as a scale of 0.
    const NAN_SCALE: u8 = 0x7f;
    /// Shifted left by 7, an E4M3's bits are an f16 of 1/256 of its value. This factor makes that half of its value,
    /// which is what [`LEVELS`] needs.
    const FROM_F16: f32 = 128.0;

    /// Returns the factor of [`LEVELS`] for group number `group`. Each lane of `scales` holds the four bytes of one
    /// row's `d`.
    #[inline(always)]
    fn strip_scale<S: Simd>(s: S, scales: S::I, group: u32) -> S::F {
        let byte = s.bit_field(scales, 8 * group, 0xff);
        let scale = s.mul(
            s.low_f16(s.shift_left(s.bit_field(byte, 0, 0x7f), 7)),
            s.splat(Self::FROM_F16),
        );
        let difference = s.to_float(s.xor(byte, s.splat_bits(Self::NAN_SCALE.into())));
        s.select(s.less(s.splat(0.0), difference), scale, s.splat(0.0))
    }
}

impl Format for NVFP4 {
    /// A block has 64 weights in 36 bytes, in groups of 16 that share a scale. The list of f16 scales is empty, since
    /// no scale is stored as a plain f16.
    const LAYOUT: Layout = Layout::new(64, 36, &[]).in_groups_of(16);
    /// Levels run from −12 to 12. With the bias of 12, the matrix product gets bytes from 0 to 24.
    const CODES: CodeRange = CodeRange::around_zero(12);

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = f16::ONE;
        for (scale, &byte) in codes.scales.iter_mut().zip(&block[..NVFP4_QS_OFFSET]) {
            let bits = if byte == Self::NAN_SCALE { 0 } else { byte & 0x7f };
            *scale = f16::from_bits(u16::from(bits) << 7).to_f32() * Self::FROM_F16;
        }
        for (i, level) in codes.levels[..64].iter_mut().enumerate() {
            *level = LEVELS[usize::from(block[NVFP4_QS_OFFSET + i / 16 * 8 + i % 8] >> (i / 8 % 2 * 4) & 0x0f)];
        }
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let scales = blocks.read_16_bytes(0)[0];
        for half in 0..2 {
            let biased_levels = LEVELS.map(|level| level + Self::CODES.bias as i8);
            // These 16 bytes hold two groups. a to d are their low nibbles and e to h their high ones, so the first
            // group is a, b, e and f.
            let [a, b, c, d, e, f, g, h] =
                blocks.looked_up_nibbles(NVFP4_QS_OFFSET + 16 * half as usize, biased_levels);
            let scale = [
                Self::strip_scale(blocks.s, scales, 2 * half),
                Self::strip_scale(blocks.s, scales, 2 * half + 1),
            ];
            sink.take(Group {
                scale,
                ..blocks.group([a, b, e, f, c, d, g, h], scale[0])
            });
        }
    }
}
