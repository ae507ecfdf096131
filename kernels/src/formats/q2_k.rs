//! Q2_K: 256 weights of 2 bits, in 16 groups with a 4-bit scale and a 4-bit minimum each.
//!
//! ```text
//! | 16 × (4 minimum bits, 4 scale bits) | 64 bit-pair bytes | d: f16 | dmin: f16 |
//! weight = d·scale·code − dmin·minimum
//! ```

use std::array::from_fn;

use half::f16;

use crate::block::bits::{bit_pair, read_f16, write_bit_pairs, write_f16};
use crate::block::strip::{Blocks, CodeRange, Group, Scaling, Sink, four_runs};
use crate::block::{Codes, Layout};
use crate::format::{Calibrated, Format, Writable};
use crate::grid::{Grid, ScaleStorage};
use crate::isa::Simd;
use crate::rounding::multiples::{self, Negative};
use crate::rounding::numbers::{error_weights, totals};
use crate::rounding::{Loss, Method, Rounder, round_groups};

pub(super) struct Q2_K;

impl Format for Q2_K {
    const LAYOUT: Layout = Layout::new(256, 84, &[80, 82]).in_groups_of(16);
    const CODES: CodeRange = CodeRange::with_minimum(3).scaled(Scaling::ByMultiples);

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, 80);
        codes.dmin = read_f16(block, 82);
        codes.scales = from_fn(|group| f32::from(block[group] & 15));
        codes.minimums = from_fn(|group| -((block[group] >> 4) as i8));
        codes.levels = from_fn(|i| bit_pair(&block[16..], i) as i8);
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let scales = blocks.words(0);
        let units = blocks.words(68)[3];
        let d = s.low_f16(units);
        let dmin = s.sub(s.splat(0.0), blocks.high_f16(units));
        for half in 0..2 {
            let pairs = blocks.run_of_32(16 + 32 * half);
            four_runs::<S>(
                #[inline(always)]
                |run| {
                    let word = scales[2 * half + run as usize / 2];
                    let at = run % 2 * 16;
                    let multiples = [s.field(word, at, 15), s.field(word, at + 8, 15)];
                    sink.take(Group {
                        minimum: [
                            blocks.multiple(dmin, word, at + 4, 15, 0.0),
                            blocks.multiple(dmin, word, at + 12, 15, 0.0),
                        ],
                        ..blocks.halves_with_multiples(blocks.fields(pairs, 2 * run, 3), d, multiples)
                    });
                },
            );
        }
    }
}

impl Writable for Q2_K {
    const USES_IMPORTANCE: bool = true;
    const SUBSTITUTE: &str = "Q4_0";

    #[inline(always)]
    fn encode(rounder: impl Rounder, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
        const PLAIN: Method = Method::Affine {
            top: 3.0,
            first: -0.5,
            increment: 0.1,
            trials: 16,
            loss: Loss::Absolute,
        };
        let (method, weights) = match importance {
            Some(importance) => (
                Method::weighted_affine(3.0),
                error_weights(values, importance, 256, 1.0),
            ),
            None => (PLAIN, values.iter().map(|x| x.abs()).collect()),
        };
        let fits = rounder.fit::<16>(method, values, &weights);
        let blocks = values.as_chunks::<256>().0.iter().zip(fits.as_chunks::<16>().0);
        let mut codes = Codes::default();
        for (index, ((x, fits), block)) in blocks.zip(bytes.chunks_exact_mut(Self::LAYOUT.block_bytes)).enumerate() {
            let wanted = [fits.map(|fit| fit.scale), fits.map(|fit| -fit.minimum)];
            let [(d, scales), (dmin, minimums)] = if importance.is_some() {
                let totals = totals(&weights[256 * index..]);
                wanted.map(|numbers| multiples::weighted(numbers, totals, 15, Negative::Wraps))
            } else {
                wanted.map(|numbers| multiples::plain(numbers, 15))
            };
            codes.d = f16::from_f32(d);
            codes.dmin = f16::from_f32(dmin);
            for group in 0..16 {
                // A negative scale spills into the minimum's bits, as it does in llama-quantize.
                codes.scales[group] = f32::from(scales[group] & 15);
                codes.minimums[group] = -(((minimums[group] | scales[group] >> 4) & 15) as i8);
            }
            round_groups::<16>(rounder, method, fits, x, [0, 3], &mut codes);
            Self::pack(&codes, block);
        }
    }
}

impl Calibrated for Q2_K {
    const GRID: Grid = Grid::affine(3.0, ScaleStorage::Multiples([1.0, 15.0]));

    #[inline(always)]
    fn pack(codes: &Codes, block: &mut [u8]) {
        for (group, byte) in block[..16].iter_mut().enumerate() {
            *byte = codes.minimums[group].unsigned_abs() << 4 | codes.scales[group] as u8;
        }
        write_bit_pairs(bytemuck::cast_ref(&codes.levels), 0, &mut block[16..80]);
        write_f16(block, 80, codes.d);
        write_f16(block, 82, codes.dmin);
    }
}
