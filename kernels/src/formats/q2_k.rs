//! Q2_K: super-blocks of 256 weights of 2 bits, in 16 sub-blocks (groups) that each have a 4-bit scale and a 4-bit min.
//!
//! ```text
//! | scales: [u8; 16] | qs: [u8; 64] | d: f16 | dmin: f16 |      84 bytes
//! 0                  16             80       82
//!
//! weight = d·scale·code − dmin·min
//! ```
//!
//! `scales[g]` has group g's scale in its low nibble and its min in its high nibble. Each 32 bytes of `qs` hold 128
//! codes: the first 32 in bits 0 and 1 of the bytes, the next 32 in bits 2 and 3, and so on.
//!
//! `unpack` defines the layout in scalar code. `unpack_strip` does the same for the matrix product, with one weight row
//! in each SIMD lane, and passes 32 weights of each row at a time to the `sink` that multiplies them. See `format.rs`
//! for the traits.
//!
//! A strip is the consecutive rows of a matrix that are unpacked together, one in each SIMD lane. A group is a
//! sub-block, whose weights share a scale; `blocks.group` and its variants instead bundle 32 weights of each row for
//! the `sink`. A code is the unsigned number stored for a weight, and its level is the integer that the scale
//! multiplies. The two are equal here, since the min takes the place of a bias. `bit_field(word, shift, mask)` is `word
//! >> shift & mask` in each lane.

use std::array::from_fn;

use half::f16;

use crate::block::bits::{bit_pair, read_f16, write_bit_pairs, write_f16};
use crate::block::strip::{Blocks, CodeRange, Group, Scaling, Sink, for_four_chunks};
use crate::block::{Codes, Layout};
use crate::format::{Calibrated, Format, Writable};
use crate::grid::{Grid, ScaleStorage};
use crate::isa::Simd;
use crate::rounding::numbers::{error_weights, group_totals};
use crate::rounding::sub_scales::{self, Negative};
use crate::rounding::{Loss, Method, Rounder, round_groups};

/// The byte offset of `qs` in a block.
const QS_OFFSET: usize = 16;
/// The byte offset of `d` in a block.
const D_OFFSET: usize = 80;
/// The byte offset of `dmin` in a block.
const DMIN_OFFSET: usize = 82;

pub(super) struct Q2_K;

impl Format for Q2_K {
    /// A block has 256 weights in 84 bytes, in groups of 16 that share a scale. The list holds the byte offsets of the
    /// f16 scales `d` and `dmin`.
    const LAYOUT: Layout = Layout::new(256, 84, &[D_OFFSET, DMIN_OFFSET]).in_groups_of(16);
    /// Codes run from 0 to 3, and 0 stands for the group's min. Each group's scale is an integer multiple of `d`.
    const CODES: CodeRange = CodeRange::with_minimum(3).scaled(Scaling::SubScales);

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, D_OFFSET);
        codes.dmin = read_f16(block, DMIN_OFFSET);
        codes.scales = from_fn(|group| f32::from(block[group] & 0x0f));
        codes.minimums = from_fn(|group| -((block[group] >> 4) as i8));
        codes.levels = from_fn(|i| bit_pair(&block[QS_OFFSET..], i) as i8);
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let scales = blocks.read_16_bytes(0);
        let d_and_dmin = blocks.read_16_bytes(D_OFFSET - 12)[3];
        let d = s.low_f16(d_and_dmin);
        let dmin = s.sub(s.splat(0.0), blocks.high_f16(d_and_dmin));
        // Each half of the block is four chunks of 32 weights, whose 2-bit fields share the same 32 bytes.
        for half in 0..2 {
            let qs = blocks.read_32_bytes(QS_OFFSET + 32 * half);
            for_four_chunks::<S>(
                #[inline(always)]
                |chunk| {
                    // These 32 weights are two groups, whose two bytes of `scales` start at bit `shift` of this word.
                    let word = scales[2 * half + chunk as usize / 2];
                    let shift = chunk % 2 * 16;
                    let sub_scales = [s.bit_field(word, shift, 0x0f), s.bit_field(word, shift + 8, 0x0f)];
                    sink.take(Group {
                        minimum: [
                            blocks.scale_from_field(dmin, word, shift + 4, 0x0f, 0.0),
                            blocks.scale_from_field(dmin, word, shift + 12, 0x0f, 0.0),
                        ],
                        ..blocks.group_with_sub_scales(blocks.byte_fields(qs, 2 * chunk, 0b11), d, sub_scales)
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
        // llama-quantize uses this search when it has no importance matrix.
        const WITHOUT_IMPORTANCE: Method = Method::Affine {
            max_level: 3.0,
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
            None => (WITHOUT_IMPORTANCE, values.iter().map(|x| x.abs()).collect()),
        };
        let fits = rounder.fit::<16>(method, values, &weights);
        let blocks = values.as_chunks::<256>().0.iter().zip(fits.as_chunks::<16>().0);
        let mut codes = Codes::default();
        for (index, ((x, fits), block)) in blocks.zip(bytes.chunks_exact_mut(Self::LAYOUT.block_bytes)).enumerate() {
            // Quantize the fitted scales and mins to 4 bits, and then round the weights again with those.
            let fitted = [fits.map(|fit| fit.scale), fits.map(|fit| -fit.minimum)];
            let [(d, scales), (dmin, minimums)] = if importance.is_some() {
                let group_totals = group_totals(&weights[256 * index..]);
                fitted.map(|numbers| sub_scales::by_least_squares(numbers, group_totals, 15, Negative::Wraps))
            } else {
                fitted.map(|numbers| sub_scales::by_maximum(numbers, 15))
            };
            codes.d = f16::from_f32(d);
            codes.dmin = f16::from_f32(dmin);
            for group in 0..16 {
                // A negative scale spills into the minimum's bits, as it does in llama-quantize.
                codes.scales[group] = f32::from(scales[group] & 0x0f);
                codes.minimums[group] = -(((minimums[group] | scales[group] >> 4) & 0x0f) as i8);
            }
            round_groups::<16>(rounder, method, fits, x, [0, 3], &mut codes);
            Self::pack(&codes, block);
        }
    }
}

impl Calibrated for Q2_K {
    const GRID: Grid = Grid::affine(3.0, ScaleStorage::SubScales([1.0, 15.0]));

    #[inline(always)]
    fn pack(codes: &Codes, block: &mut [u8]) {
        for (group, byte) in block[..QS_OFFSET].iter_mut().enumerate() {
            *byte = codes.minimums[group].unsigned_abs() << 4 | codes.scales[group] as u8;
        }
        write_bit_pairs(bytemuck::cast_ref(&codes.levels), 0, &mut block[QS_OFFSET..D_OFFSET]);
        write_f16(block, D_OFFSET, codes.d);
        write_f16(block, DMIN_OFFSET, codes.dmin);
    }
}
