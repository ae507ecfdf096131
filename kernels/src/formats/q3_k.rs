//! Q3_K: 256 weights of 3 bits, in 16 groups with a 6-bit scale each.
//!
//! ```text
//! | 32 third-bit bytes | 64 bit-pair bytes | 8 low scale bytes | 4 high scale bytes | d: f16 |
//! weight = d·(scale − 32)·(code − 4)
//! ```

use std::array::from_fn;

use half::f16;

use crate::block::bits::{bit_pair, read_f16, write_bit_pairs, write_f16};
use crate::block::strip::{Blocks, CodeRange, Scaling, Sink, each_byte, four_runs};
use crate::block::{Codes, Layout};
use crate::format::{Calibrated, Format, Writable};
use crate::grid::{Grid, ScaleStorage, Spacing};
use crate::isa::Simd;
use crate::rounding::numbers::{error_weights, nearest, peak, totals};
use crate::rounding::{Method, Rounder, round_groups};

pub(super) struct Q3_K;

impl Format for Q3_K {
    const LAYOUT: Layout = Layout::new(256, 110, &[108]).in_groups_of(16);
    const CODES: CodeRange = CodeRange::biased(7, 4).scaled(Scaling::ByMultiples);

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, 108);
        codes.scales = from_fn(|group| {
            let low = block[96 + group % 8] >> (group / 8 * 4) & 15;
            let high = block[104 + group % 4] >> (group / 4 * 2) & 3;
            f32::from(high << 4 | low) - 32.0
        });
        codes.levels = from_fn(|i| {
            let third = block[i % 32] >> (i / 32) & 1;
            (third << 2 | bit_pair(&block[32..], i)) as i8 - 4
        });
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let third_bits = blocks.run_of_32(0);
        let d = blocks.last_f16();
        let [_, low_a, low_b, high] = blocks.words(92);
        for half in 0..2 {
            let pairs = blocks.run_of_32(32 + 32 * half as usize);
            four_runs::<S>(
                #[inline(always)]
                |run| {
                    let low = s.field(if run < 2 { low_a } else { low_b }, 4 * half, each_byte(15));
                    let scales = s.or(
                        low,
                        s.shift_left(s.field(high, 4 * half + run / 2 * 2, each_byte(3)), 4),
                    );
                    let at = run % 2 * 16;
                    let codes =
                        blocks.with_high_bits(blocks.fields(pairs, 2 * run, 3), &third_bits, 4 * half + run, 2, 1);
                    let multiples = [
                        blocks.whole_number(scales, at, 63, 32),
                        blocks.whole_number(scales, at + 8, 63, 32),
                    ];
                    sink.take(blocks.halves_with_multiples(codes, d, multiples));
                },
            );
        }
    }
}

/// Sets the unit and the scales so that the largest of `wanted` is −32 units.
#[inline(always)]
fn round_scales_plainly(wanted: &[f32; 16], codes: &mut Codes) {
    let largest = peak(wanted);
    (codes.d, codes.scales) = if largest == 0.0 {
        (f16::ZERO, [-32.0; 16])
    } else {
        let gain = -32.0 / largest;
        let scales = wanted.map(|scale| nearest(gain * scale).clamp(-32, 31) as f32);
        (f16::from_f32(1.0 / gain), scales)
    };
}

impl Writable for Q3_K {
    const USES_IMPORTANCE: bool = true;
    const SUBSTITUTE: &str = "Q4_0";

    #[inline(always)]
    fn encode(rounder: impl Rounder, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
        const FOR_SCALES: Method = Method::Symmetric(32.0);
        let (method, weights) = match importance {
            Some(importance) => (Method::Symmetric(4.0), error_weights(values, importance, 256, 2.0)),
            None => (Method::Polished(4.0), values.iter().map(|x| x * x).collect()),
        };
        let fits = rounder.fit::<16>(method, values, &weights);
        let wanted = Vec::from_iter(fits.iter().map(|fit| fit.scale));
        // With importance, a block's scales are themselves rounded like a group.
        let unit_fits = importance.map(|_| {
            let totals = Vec::from_iter(weights.chunks_exact(256).flat_map(totals::<16>));
            rounder.fit::<16>(FOR_SCALES, &wanted, &totals)
        });

        let blocks = values.as_chunks::<256>().0.iter().zip(wanted.as_chunks::<16>().0);
        let mut codes = Codes::default();
        for (index, ((x, wanted), block)) in blocks.zip(bytes.chunks_exact_mut(Self::LAYOUT.block_bytes)).enumerate() {
            if let Some(unit_fits) = &unit_fits {
                let mut scales = [0; 16];
                unit_fits[index].levels(FOR_SCALES, wanted, &mut scales);
                codes.scales = scales.map(f32::from);
                codes.d = f16::from_f32(unit_fits[index].scale);
            } else {
                round_scales_plainly(wanted, &mut codes);
            }
            round_groups::<16>(rounder, method, &fits[16 * index..], x, [-4, 3], &mut codes);
            Self::pack(&codes, block);
        }
    }
}

impl Calibrated for Q3_K {
    const GRID: Grid = Grid {
        spacing: Spacing::Symmetric { reach: [2.8, 5.4] },
        ..Grid::symmetric(-4.0, 3.0, ScaleStorage::Multiples([-32.0, 31.0]))
    };

    #[inline(always)]
    fn pack(codes: &Codes, block: &mut [u8]) {
        let stored = codes.levels.map(|level| (level + 4) as u8);
        for (i, third_bits) in block[..32].iter_mut().enumerate() {
            *third_bits = (0..8).fold(0, |bits, run| bits | (stored[32 * run + i] >> 2) << run);
        }
        write_bit_pairs(&stored, 0, &mut block[32..96]);
        let scales = codes.scales.map(|scale| (scale + 32.0) as u8);
        for (j, byte) in block[96..104].iter_mut().enumerate() {
            *byte = scales[j] & 15 | scales[j + 8] << 4;
        }
        for (j, byte) in block[104..108].iter_mut().enumerate() {
            *byte = (0..4).fold(0, |bits, run| bits | (scales[4 * run + j] >> 4) << (2 * run));
        }
        write_f16(block, 108, codes.d);
    }
}
