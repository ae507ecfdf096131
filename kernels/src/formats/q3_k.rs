//! Q3_K: super-blocks of 256 weights of 3 bits, in 16 sub-blocks (groups) that each have a 6-bit scale.
//!
//! ```text
//! | hmask: [u8; 32] | qs: [u8; 64] | scales: [u8; 12] | d: f16 |      110 bytes
//! 0                 32             96                 108
//!
//! weight = d·(scale − 32)·(code − 4)
//! ```
//!
//! - `qs` has the low two bits of the codes. Each 32 bytes hold 128 codes: the first 32 in bits 0 and 1 of the bytes,
//!   the next 32 in bits 2 and 3, and so on.
//! - Bit j of `hmask[i]` is the third bit of code 32j + i.
//! - For j below 8, `scales[j]` has the low four bits of scale j in its low nibble, and those of scale j + 8 in its
//!   high nibble. For j below 4, `scales[8 + j]` has the top two bits of scales j, j + 4, j + 8 and j + 12.
//!
//! `unpack` defines the layout in scalar code. `unpack_strip` does the same for the matrix product, with one weight row
//! in each SIMD lane, and passes 32 weights of each row at a time to the `sink` that multiplies them. See `format.rs`
//! for the traits.
//!
//! A strip is the consecutive rows of a matrix that are unpacked together, one in each SIMD lane. A group is a
//! sub-block, whose weights share a scale; `blocks.group` and its variants instead bundle 32 weights of each row for
//! the `sink`. A code is the unsigned number stored for a weight, and its level is the integer that the scale
//! multiplies: the code minus a bias of 4. `unpack` yields levels, with the bias already subtracted. `unpack_strip`
//! yields codes, and the matrix product subtracts the bias that `CODES` declares. `bit_field(word, shift, mask)` is
//! `word >> shift & mask` in each lane.

use std::array::from_fn;

use half::f16;

use crate::block::bits::{bit_pair, read_f16, write_bit_pairs, write_f16};
use crate::block::strip::{Blocks, CodeRange, Scaling, Sink, each_byte, for_four_chunks};
use crate::block::{Codes, Layout};
use crate::format::{Calibrated, Format, Writable};
use crate::grid::{Grid, ScaleStorage, Spacing};
use crate::isa::Simd;
use crate::rounding::numbers::{error_weights, group_totals, nearest, peak};
use crate::rounding::{Method, Rounder, round_groups};

/// The byte offset of `hmask` in a block.
const HMASK_OFFSET: usize = 0;
/// The byte offset of `qs` in a block.
const QS_OFFSET: usize = 32;
/// The byte offset of `scales` in a block.
const SCALES_OFFSET: usize = 96;
/// The byte offset of `d` in a block.
const D_OFFSET: usize = 108;

pub(super) struct Q3_K;

impl Format for Q3_K {
    /// A block has 256 weights in 110 bytes, in groups of 16 that share a scale. The list holds the byte offset of the
    /// f16 scale `d`.
    const LAYOUT: Layout = Layout::new(256, 110, &[D_OFFSET]).in_groups_of(16);
    /// Codes run from 0 to 7, and the bias, which is the code for zero, is 4. Each group's scale is an integer multiple
    /// of `d`.
    const CODES: CodeRange = CodeRange::biased(7, 4).scaled(Scaling::SubScales);

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, D_OFFSET);
        codes.scales = from_fn(|group| {
            let low = block[SCALES_OFFSET + group % 8] >> (group / 8 * 4) & 0x0f;
            let high = block[SCALES_OFFSET + 8 + group % 4] >> (group / 4 * 2) & 0b11;
            f32::from(high << 4 | low) - 32.0
        });
        codes.levels = from_fn(|i| {
            let third = block[i % 32] >> (i / 32) & 1;
            (third << 2 | bit_pair(&block[QS_OFFSET..], i)) as i8 - 4
        });
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let hmask = blocks.read_32_bytes(HMASK_OFFSET);
        let d = blocks.last_f16();
        let [_, low_a, low_b, high] = blocks.read_16_bytes(SCALES_OFFSET - 4);
        // Each half of the block is four chunks of 32 weights, whose 2-bit fields share the same 32 bytes.
        for half in 0..2 {
            let qs = blocks.read_32_bytes(QS_OFFSET + 32 * half as usize);
            for_four_chunks::<S>(
                #[inline(always)]
                |chunk| {
                    // Assemble four 6-bit scales, one in each byte. These 32 weights use the two from bit `shift` on.
                    let low = s.bit_field(if chunk < 2 { low_a } else { low_b }, 4 * half, each_byte(0x0f));
                    let scales = s.or(
                        low,
                        s.shift_left(s.bit_field(high, 4 * half + chunk / 2 * 2, each_byte(0b11)), 4),
                    );
                    let shift = chunk % 2 * 16;
                    let codes = blocks.with_high_bits(
                        blocks.byte_fields(qs, 2 * chunk, 0b11),
                        &hmask,
                        4 * half + chunk,
                        2,
                        0b1,
                    );
                    let sub_scales = [
                        blocks.unbiased_field(scales, shift, 0x3f, 32),
                        blocks.unbiased_field(scales, shift + 8, 0x3f, 32),
                    ];
                    sink.take(blocks.group_with_sub_scales(codes, d, sub_scales));
                },
            );
        }
    }
}

/// Sets `d` and the 6-bit scales so that the one of largest magnitude among `fitted` becomes −32. llama-quantize does
/// this when it has no importance matrix.
#[inline(always)]
fn round_scales_by_maximum(fitted: &[f32; 16], codes: &mut Codes) {
    let largest = peak(fitted);
    (codes.d, codes.scales) = if largest == 0.0 {
        (f16::ZERO, [-32.0; 16])
    } else {
        let inv_scale = -32.0 / largest;
        let scales = fitted.map(|scale| nearest(inv_scale * scale).clamp(-32, 31) as f32);
        (f16::from_f32(1.0 / inv_scale), scales)
    };
}

impl Writable for Q3_K {
    const USES_IMPORTANCE: bool = true;
    const SUBSTITUTE: &str = "Q4_0";

    #[inline(always)]
    fn encode(rounder: impl Rounder, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
        const SCALE_SEARCH: Method = Method::Symmetric(32.0);
        let (method, weights) = match importance {
            Some(importance) => (Method::Symmetric(4.0), error_weights(values, importance, 256, 2.0)),
            None => (Method::CoordinateDescent(4.0), values.iter().map(|x| x * x).collect()),
        };
        let fits = rounder.fit::<16>(method, values, &weights);
        let fitted: Vec<f32> = fits.iter().map(|fit| fit.scale).collect();
        // With an importance matrix, each block's 16 scales are themselves quantized by the search, as one group.
        let scale_fits = if importance.is_some() {
            let group_totals: Vec<f32> = weights.chunks_exact(256).flat_map(group_totals::<16>).collect();
            Some(rounder.fit::<16>(SCALE_SEARCH, &fitted, &group_totals))
        } else {
            None
        };

        let blocks = values.as_chunks::<256>().0.iter().zip(fitted.as_chunks::<16>().0);
        let mut codes = Codes::default();
        for (index, ((x, fitted), block)) in blocks.zip(bytes.chunks_exact_mut(Self::LAYOUT.block_bytes)).enumerate() {
            if let Some(scale_fits) = &scale_fits {
                let mut scales = [0; 16];
                scale_fits[index].levels(SCALE_SEARCH, fitted, &mut scales);
                codes.scales = scales.map(f32::from);
                codes.d = f16::from_f32(scale_fits[index].scale);
            } else {
                round_scales_by_maximum(fitted, &mut codes);
            }
            round_groups::<16>(rounder, method, &fits[16 * index..], x, [-4, 3], &mut codes);
            Self::pack(&codes, block);
        }
    }
}

impl Calibrated for Q3_K {
    const GRID: Grid = Grid {
        spacing: Spacing::Symmetric { peak_range: [2.8, 5.4] },
        ..Grid::symmetric(-4.0, 3.0, ScaleStorage::SubScales([-32.0, 31.0]))
    };

    #[inline(always)]
    fn pack(codes: &Codes, block: &mut [u8]) {
        let stored = codes.levels.map(|level| (level + 4) as u8);
        for (i, hmask) in block[..QS_OFFSET].iter_mut().enumerate() {
            *hmask = (0..8).fold(0, |bits, chunk| bits | (stored[32 * chunk + i] >> 2) << chunk);
        }
        write_bit_pairs(&stored, 0, &mut block[QS_OFFSET..SCALES_OFFSET]);
        let scales = codes.scales.map(|scale| (scale + 32.0) as u8);
        for (j, byte) in block[SCALES_OFFSET..SCALES_OFFSET + 8].iter_mut().enumerate() {
            *byte = scales[j] & 0x0f | scales[j + 8] << 4;
        }
        for (j, byte) in block[SCALES_OFFSET + 8..D_OFFSET].iter_mut().enumerate() {
            *byte = (0..4).fold(0, |bits, chunk| bits | (scales[4 * chunk + j] >> 4) << (2 * chunk));
        }
        write_f16(block, D_OFFSET, codes.d);
    }
}
