//! IQ4_XS: 256 of IQ4_NL's codes, in 8 groups with a 6-bit scale each.
//!
//! ```text
//! | d: f16 | 8 × 2 high scale bits | 8 × 4 low scale bits | 8 × 16 nibble bytes |
//! weight = d·(scale − 32)·LEVELS[code]
//! ```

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

pub(super) struct IQ4_XS;

impl Format for IQ4_XS {
    const LAYOUT: Layout = Layout::new(256, 136, &[0]).in_groups_of(32);
    const CODES: CodeRange = CodeRange::SIGNED;

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, 0);
        for (group, scale) in codes.scales[..8].iter_mut().enumerate() {
            let stored = read_bits(block, 16 + 2 * group, 2) << 4 | read_bits(block, 32 + 4 * group, 4);
            *scale = f32::from(stored) - 32.0;
        }
        unpack_levels(&block[8..], &mut codes.levels);
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let head = blocks.words(0);
        let d = s.low_f16(head[0]);
        for group in 0..8 {
            let scale = s.or(
                s.field(head[1], 4 * group, 15),
                s.field(head[0], 12 + 2 * group, 3 << 4),
            );
            let levels = blocks.looked_up_nibbles(8 + 16 * group as usize, LEVELS);
            sink.take(blocks.group(levels, blocks.multiple(d, scale, 0, 63, 32.0)));
        }
    }
}

#[inline(always)]
fn write_scales(d: f16, scales: &[f32], block: &mut [u8]) {
    write_f16(block, 0, d);
    block[2..8].fill(0);
    for (group, scale) in scales[..8].iter().enumerate() {
        let stored = (scale + 32.0) as u16;
        write_bits(block, 16 + 2 * group, 2, stored >> 4);
        write_bits(block, 32 + 4 * group, 4, stored);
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
        let fits = rounder.fit::<32>(Method::Table, values, &weights);
        let blocks = values.as_chunks::<256>().0.iter().zip(fits.as_chunks::<8>().0);
        for ((x, fits), block) in blocks.zip(bytes.chunks_exact_mut(Self::LAYOUT.block_bytes)) {
            let wanted = fits.map(|fit| fit.scale);
            // The codes go by the unit before it is rounded to an f16.
            let d = -peak(&wanted) / 32.0;
            let gain = reciprocal(d).unwrap_or(0.0);
            let scales = wanted.map(|scale| nearest(gain * scale).clamp(-32, 31) as f32);
            write_scales(f16::from_f32(d), &scales, block);
            for (group, x) in x.as_chunks().0.iter().enumerate() {
                write_nearest(
                    x,
                    reciprocal(d * scales[group]).unwrap_or(0.0),
                    &mut block[8 + 16 * group..],
                );
            }
        }
    }
}

impl Calibrated for IQ4_XS {
    const GRID: Grid = Grid {
        storage: ScaleStorage::Multiples([-32.0, 31.0]),
        ..IQ4_NL::GRID
    };

    fn pack(codes: &Codes, block: &mut [u8]) {
        write_scales(codes.d, &codes.scales, block);
        for (group, levels) in codes.levels.as_chunks().0.iter().enumerate() {
            write_nearest(&levels.map(f32::from), 1.0, &mut block[8 + 16 * group..]);
        }
    }
}
