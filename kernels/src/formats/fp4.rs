//! MXFP4 and NVFP4: weights that are floats of 4 bits (E2M1), with scales that are floats of 8.
//!
//! ```text
//! MXFP4  | e: u8 | 16 nibble bytes |                       weight = 2^(e − 128)·LEVELS[code]
//! NVFP4  | 4 × scale: E4M3 | 4 × 8 nibble bytes |          weight = scale/2·LEVELS[code]
//! ```

use half::f16;

use crate::block::bits::{nibble, write_nibbles};
use crate::block::strip::{Blocks, CodeRange, Group, Sink};
use crate::block::{Codes, Layout};
use crate::format::{Format, Writable};
use crate::isa::Simd;
use crate::rounding::Rounder;
use crate::rounding::numbers::largest_bits;

/// Twice the values of E2M1, which makes them whole.
const LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

pub(super) struct MXFP4;
pub(super) struct NVFP4;

impl MXFP4 {
    const NAN: u8 = 255;
    /// 2⁻¹²⁷, which is subnormal, and so has no exponent bits of its own.
    const LEAST_POWER: f32 = f32::MIN_POSITIVE / 2.0;

    #[inline(always)]
    fn scale(e: u8) -> f32 {
        f32::from_bits(u32::from(e) << 23).max(Self::LEAST_POWER) / 2.0
    }
}

impl Format for MXFP4 {
    const LAYOUT: Layout = Layout {
        is_broken: Some(|block| block[0] == Self::NAN),
        ..Layout::new(32, 17, &[])
    };
    /// A bias would leave a trace of rounding, which the huge scale of a block of tiny weights would blow up.
    const CODES: CodeRange = CodeRange::SIGNED;

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = f16::ONE;
        codes.scales[0] = Self::scale(block[0]);
        for (i, level) in codes.levels[..32].iter_mut().enumerate() {
            *level = LEVELS[usize::from(nibble(&block[1..], i))];
        }
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let power = s.as_float(s.shift_left(s.field(blocks.words(0)[0], 0, 255), 23));
        let scale = s.mul(s.max(power, s.splat(Self::LEAST_POWER)), s.splat(0.5));
        sink.take(blocks.group(blocks.looked_up_nibbles(1, LEVELS), scale));
    }
}

impl Writable for MXFP4 {
    const USES_IMPORTANCE: bool = false;
    const SUBSTITUTE: &str = "F16";

    #[inline(always)]
    fn encode(_rounder: impl Rounder, values: &[f32], _importance: Option<&[f32]>, bytes: &mut [u8]) {
        for (x, block) in values.as_chunks::<32>().0.iter().zip(bytes.as_chunks_mut::<17>().0) {
            let peak = f32::from_bits(largest_bits(x));
            // As in llama-quantize, the logarithm is rounded before its floor, and that of a tiny peak wraps around.
            let e = ((f64::from(peak).log2() as f32).floor() as i32).wrapping_add(125) as u8;
            block[0] = if peak == 0.0 || e == Self::NAN { 0 } else { e };
            let scale = Self::scale(block[0]);
            let midpoints = [0.5, 1.5, 2.5, 3.5, 5.0, 7.0, 10.0].map(|midpoint| midpoint * scale);
            let mut stored = [0; 32];
            for (code, &x) in stored.iter_mut().zip(x) {
                let magnitude: u32 = midpoints.iter().map(|&midpoint| u32::from(x.abs() > midpoint)).sum();
                *code = (magnitude + 8 * u32::from(x < -midpoints[0])) as u8;
            }
            write_nibbles(&stored, &mut block[1..]);
        }
    }
}

impl NVFP4 {
    /// E4M3's NaN, which stands for 0 here.
    const NO_SCALE: u8 = 0x7f;
    /// Moved up by 7, a scale's bits are an f16 that is this much too small.
    const FROM_F16: f32 = 128.0;

    #[inline(always)]
    fn strip_scale<S: Simd>(s: S, scales: S::I, group: u32) -> S::F {
        let byte = s.field(scales, 8 * group, 255);
        let scale = s.mul(
            s.low_f16(s.shift_left(s.field(byte, 0, 127), 7)),
            s.splat(Self::FROM_F16),
        );
        let difference = s.to_float(s.xor(byte, s.splat_bits(Self::NO_SCALE.into())));
        s.select(s.less(s.splat(0.0), difference), scale, s.splat(0.0))
    }
}

impl Format for NVFP4 {
    const LAYOUT: Layout = Layout::new(64, 36, &[]).in_groups_of(16);
    const CODES: CodeRange = CodeRange::around_zero(12);

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = f16::ONE;
        for (scale, &byte) in codes.scales.iter_mut().zip(&block[..4]) {
            let bits = if byte == Self::NO_SCALE { 0 } else { byte & 127 };
            *scale = f16::from_bits(u16::from(bits) << 7).to_f32() * Self::FROM_F16;
        }
        for (i, level) in codes.levels[..64].iter_mut().enumerate() {
            *level = LEVELS[usize::from(block[4 + i / 16 * 8 + i % 8] >> (i / 8 % 2 * 4) & 15)];
        }
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let scales = blocks.words(0)[0];
        for half in 0..2 {
            let raised = LEVELS.map(|level| level + Self::CODES.bias as i8);
            let [a, b, c, d, e, f, g, h] = blocks.looked_up_nibbles(4 + 16 * half as usize, raised);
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
