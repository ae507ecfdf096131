//! Q4_K and Q5_K: 256 weights of 4 or 5 bits, in 8 groups with a 6-bit scale and a 6-bit minimum each.
//!
//! ```text
//! Q4_K  | d: f16 | dmin: f16 | 12 scale bytes |                    | 128 code bytes |
//! Q5_K  | d: f16 | dmin: f16 | 12 scale bytes | 32 fifth-bit bytes | 128 code bytes |
//! weight = d·scale·code − dmin·minimum
//!
//! scale byte j      (j < 4):  | top 2 bits of scale[j+4]   | scale[j]   |
//! scale byte j + 4:           | top 2 bits of minimum[j+4] | minimum[j] |
//! scale byte j + 8:           | low 4 bits of minimum[j+4] | low 4 bits of scale[j+4] |
//! ```
//!
//! Each 32 code bytes hold one group in their low halves and the next in their high halves. Bit g of fifth-bit byte i
//! belongs to weight i of group g.

use half::f16;

use crate::block::bits::{read_f16, write_f16};
use crate::block::strip::{Blocks, CodeRange, Group, Scaling, Sink, each_byte};
use crate::block::{Codes, Layout};
use crate::format::{Calibrated, Format, Writable};
use crate::grid::{Grid, ScaleStorage};
use crate::isa::Simd;
use crate::rounding::multiples::{self, Negative};
use crate::rounding::numbers::{error_weights, mean_square, totals};
use crate::rounding::{Loss, Method, Rounder, round_groups};

pub(super) struct EightGroups<const HAS_FIFTH_BITS: bool>;

pub(super) type Q4_K = EightGroups<false>;
pub(super) type Q5_K = EightGroups<true>;

impl<const HAS_FIFTH_BITS: bool> EightGroups<HAS_FIFTH_BITS> {
    const TOP: u8 = if HAS_FIFTH_BITS { 31 } else { 15 };
    const CODES_AT: usize = if HAS_FIFTH_BITS { 48 } else { 16 };

    /// The search, and how much each value's error counts in it, when there is no importance matrix.
    #[inline(always)]
    fn plain_search(values: &[f32]) -> (Method, Vec<f32>) {
        let mut weights = Vec::with_capacity(values.len());
        for x in values.as_chunks::<32>().0 {
            let rms = mean_square(x).sqrt();
            weights.extend(x.iter().map(|x| rms + x.abs()));
        }
        let (first, trials) = if HAS_FIFTH_BITS { (-0.5, 16) } else { (-1.0, 21) };
        (
            Method::Affine {
                top: Self::TOP.into(),
                first,
                increment: 0.1,
                trials,
                loss: Loss::Squared,
            },
            weights,
        )
    }
}

impl<const HAS_FIFTH_BITS: bool> Format for EightGroups<HAS_FIFTH_BITS> {
    const LAYOUT: Layout = Layout::new(256, Self::CODES_AT + 128, &[0, 2]).in_groups_of(32);
    const CODES: CodeRange = CodeRange::with_minimum(Self::TOP).scaled(Scaling::ByMultiples);

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, 0);
        codes.dmin = read_f16(block, 2);
        for j in 0..4 {
            let [scale, minimum, shared] = [block[4 + j], block[8 + j], block[12 + j]];
            codes.scales[j] = f32::from(scale & 63);
            codes.minimums[j] = -((minimum & 63) as i8);
            codes.scales[j + 4] = f32::from(scale >> 6 << 4 | shared & 15);
            codes.minimums[j + 4] = -((minimum >> 6 << 4 | shared >> 4) as i8);
        }
        codes.levels = std::array::from_fn(|i| {
            let fifth = if HAS_FIFTH_BITS {
                block[16 + i % 32] >> (i / 32) & 1
            } else {
                0
            };
            let low = block[Self::CODES_AT + i / 64 * 32 + i % 32] >> (i / 32 % 2 * 4) & 15;
            (fifth << 4 | low) as i8
        });
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let [units, scales, minimums, shared] = blocks.words(0);
        let d = s.low_f16(units);
        let dmin = s.sub(s.splat(0.0), blocks.high_f16(units));
        let later_scales = s.or(s.field(shared, 0, each_byte(15)), s.field(scales, 2, each_byte(3 << 4)));
        let later_minimums = s.or(
            s.field(shared, 4, each_byte(15)),
            s.field(minimums, 2, each_byte(3 << 4)),
        );
        let fifth_bits = blocks.run_of_32(16);
        for pair in 0..4 {
            let bytes = blocks.run_of_32(Self::CODES_AT + 32 * pair as usize);
            let (scales, minimums) = if pair < 2 {
                (scales, minimums)
            } else {
                (later_scales, later_minimums)
            };
            for group in 2 * pair..2 * pair + 2 {
                let mut codes = blocks.fields(bytes, group % 2 * 4, 15);
                if HAS_FIFTH_BITS {
                    codes = blocks.with_high_bits(codes, &fifth_bits, group, 4, 1);
                }
                let minimum = blocks.multiple(dmin, minimums, group % 4 * 8, 63, 0.0);
                let multiple = s.field(scales, group % 4 * 8, 63);
                sink.take(Group {
                    minimum: [minimum; 2],
                    ..blocks.halves_with_multiples(codes, d, [multiple; 2])
                });
            }
        }
    }
}

impl<const HAS_FIFTH_BITS: bool> Writable for EightGroups<HAS_FIFTH_BITS> {
    const USES_IMPORTANCE: bool = true;
    const SUBSTITUTE: &'static str = if HAS_FIFTH_BITS { "Q5_1" } else { "Q5_0" };

    #[inline(always)]
    fn encode(rounder: impl Rounder, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
        let (method, weights) = match importance {
            Some(importance) => (
                Method::weighted_affine(Self::TOP.into()),
                error_weights(values, importance, 256, 2.0),
            ),
            None => Self::plain_search(values),
        };
        let fits = rounder.fit::<32>(method, values, &weights);
        let blocks = fits
            .as_chunks::<8>()
            .0
            .iter()
            .zip(bytes.chunks_exact_mut(Self::LAYOUT.block_bytes));
        let mut codes = Codes::default();
        for (index, (fits, block)) in blocks.enumerate() {
            let wanted = [fits.map(|fit| fit.scale), fits.map(|fit| -fit.minimum)];
            let [(d, scales), (dmin, minimums)] = if importance.is_some() {
                let totals = totals(&weights[256 * index..]);
                wanted.map(|numbers| multiples::weighted(numbers, totals, 63, Negative::BecomesZero))
            } else {
                [multiples::plain(wanted[0], 63), multiples::plain(wanted[1], 63)]
            };
            codes.d = f16::from_f32(d);
            codes.dmin = f16::from_f32(dmin);
            for group in 0..8 {
                codes.scales[group] = f32::from(scales[group].min(63));
                codes.minimums[group] = -(minimums[group].min(63) as i8);
            }
            let x = &values[256 * index..][..256];
            round_groups::<32>(rounder, method, fits, x, [0, Self::TOP as i8], &mut codes);
            Self::pack(&codes, block);
        }
    }
}

impl<const HAS_FIFTH_BITS: bool> Calibrated for EightGroups<HAS_FIFTH_BITS> {
    const GRID: Grid = Grid::affine(Self::TOP as f32, ScaleStorage::Multiples([1.0, 63.0]));

    #[inline(always)]
    fn pack(codes: &Codes, block: &mut [u8]) {
        write_f16(block, 0, codes.d);
        write_f16(block, 2, codes.dmin);
        let scales = codes.scales.map(|scale| scale as u8);
        let minimums = codes.minimums.map(i8::unsigned_abs);
        for j in 0..4 {
            block[4 + j] = scales[j + 4] >> 4 << 6 | scales[j];
            block[8 + j] = minimums[j + 4] >> 4 << 6 | minimums[j];
            block[12 + j] = minimums[j + 4] << 4 | scales[j + 4] & 15;
        }
        let stored: &[u8; 256] = bytemuck::cast_ref(&codes.levels);
        let (head, low_bits) = block.split_at_mut(Self::CODES_AT);
        for (stored, low_bits) in stored.as_chunks::<64>().0.iter().zip(low_bits.as_chunks_mut::<32>().0) {
            for (i, byte) in low_bits.iter_mut().enumerate() {
                *byte = stored[i] & 15 | stored[i + 32] << 4;
            }
        }
        for (i, fifth_bits) in head[16..].iter_mut().enumerate() {
            *fifth_bits = (0..8).fold(0, |bits, group| bits | (stored[32 * group + i] >> 4) << group);
        }
    }
}
