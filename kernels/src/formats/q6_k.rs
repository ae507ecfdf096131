//! Q6_K: super-blocks of 256 weights of 6 bits, in 16 sub-blocks (groups) that each have a signed 8-bit scale.
//!
//! ```text
//! | ql: [u8; 128] | qh: [u8; 64] | scales: [i8; 16] | d: f16 |      210 bytes
//! 0               128            192                208
//!
//! weight = d·scale·(code − 32)
//! ```
//!
//! - `ql` has the low four bits of the codes. Each 64 bytes hold 64 codes in their low nibbles, and the next 64 in
//!   their high nibbles.
//! - `qh` has the top two bits. Each 32 bytes hold 128 codes: the first 32 in bits 0 and 1 of the bytes, the next 32 in
//!   bits 2 and 3, and so on.
//!
//! `unpack` defines the layout in scalar code. `unpack_strip` does the same for the matrix product, with one weight row
//! in each SIMD lane, and passes 32 weights of each row at a time to the `sink` that multiplies them. See `format.rs`
//! for the traits.
//!
//! A strip is the consecutive rows of a matrix that are unpacked together, one in each SIMD lane. A group is a
//! sub-block, whose weights share a scale; `blocks.group` and its variants instead bundle 32 weights of each row for
//! the `sink`. A code is the unsigned number stored for a weight, and its level is the integer that the scale
//! multiplies: the code minus a bias of 32. `unpack` yields levels, with the bias already subtracted. `unpack_strip`
//! yields codes, and the matrix product subtracts the bias that `CODES` declares.

use half::f16;

use crate::block::bits::{bit_pair, read_f16, write_bit_pairs, write_f16};
use crate::block::strip::{Blocks, CodeRange, Scaling, Sink, each_byte, for_four_chunks};
use crate::block::{Codes, Layout};
use crate::format::{Calibrated, Format, Writable};
use crate::grid::{Grid, ScaleStorage};
use crate::isa::Simd;
use crate::rounding::numbers::{NEGLIGIBLE, nearest, peak};
use crate::rounding::{Method, Rounder, round_groups};

/// The byte offset of `qh` in a block.
const QH_OFFSET: usize = 128;
/// The byte offset of `scales` in a block.
const SCALES_OFFSET: usize = 192;
/// The byte offset of `d` in a block.
const D_OFFSET: usize = 208;

pub(super) struct Q6_K;

impl Format for Q6_K {
    /// A block has 256 weights in 210 bytes, in groups of 16 that share a scale. The list holds the byte offset of the
    /// f16 scale `d`.
    const LAYOUT: Layout = Layout::new(256, 210, &[D_OFFSET]).in_groups_of(16);
    /// Codes run from 0 to 63, and the bias, which is the code for zero, is 32. Each group's scale is an integer
    /// multiple of `d`.
    const CODES: CodeRange = CodeRange::biased(63, 32).scaled(Scaling::SubScales);

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, D_OFFSET);
        codes.scales = std::array::from_fn(|group| f32::from(block[SCALES_OFFSET + group] as i8));
        codes.levels = std::array::from_fn(|i| {
            let low = block[i / 128 * 64 + i % 64] >> (i / 64 % 2 * 4) & 0x0f;
            (bit_pair(&block[QH_OFFSET..], i) << 4 | low) as i8 - 32
        });
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let scales = blocks.read_16_bytes(SCALES_OFFSET);
        let d = blocks.last_f16();
        // Each half of the block is four chunks of 32 weights, whose 2-bit fields share the same 32 bytes.
        for half in 0..2 {
            let ql = [blocks.read_32_bytes(64 * half), blocks.read_32_bytes(64 * half + 32)];
            let qh = blocks.read_32_bytes(QH_OFFSET + 32 * half);
            for_four_chunks::<S>(
                #[inline(always)]
                |chunk| {
                    let low = blocks.byte_fields(ql[chunk as usize % 2], chunk / 2 * 4, 0x0f);
                    let codes = blocks.with_high_bits(low, &qh, 2 * chunk, 4, 0b11);
                    // Flipping the top bit of a signed byte adds 128 to it, which is subtracted again in 32 bits.
                    let word = s.xor(scales[2 * half + chunk as usize / 2], s.splat_bits(each_byte(0x80)));
                    let shift = chunk % 2 * 16;
                    let sub_scales = [
                        blocks.unbiased_field(word, shift, 0xff, 128),
                        blocks.unbiased_field(word, shift + 8, 0xff, 128),
                    ];
                    sink.take(blocks.group_with_sub_scales(codes, d, sub_scales));
                },
            );
        }
    }
}

impl Writable for Q6_K {
    const USES_IMPORTANCE: bool = true;
    const SUBSTITUTE: &str = "Q8_0";

    #[inline(always)]
    fn encode(rounder: impl Rounder, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
        const METHOD: Method = Method::Symmetric(32.0);
        let weights = match importance {
            None => values.iter().map(|x| x * x).collect(),
            Some(importance) => importance.repeat(values.len() / importance.len()),
        };
        let fits = rounder.fit::<16>(METHOD, values, &weights);
        let blocks = bytes.chunks_exact_mut(Self::LAYOUT.block_bytes);
        let mut codes = Codes::default();
        let inputs = values.as_chunks::<256>().0.iter().zip(fits.as_chunks::<16>().0);
        for ((x, fits), block) in inputs.zip(blocks) {
            // The fitted scale of largest magnitude becomes −128, and the weights are then rounded again.
            let largest = peak(&fits.map(|fit| fit.scale));
            if largest.abs() < NEGLIGIBLE {
                block.fill(0);
                continue;
            }
            let inv_scale = -128.0 / largest;
            codes.d = f16::from_f32(1.0 / inv_scale);
            codes.scales = fits.map(|fit| f32::from(nearest(inv_scale * fit.scale).min(127) as i8));
            round_groups::<16>(rounder, METHOD, fits, x, [-32, 31], &mut codes);
            Self::pack(&codes, block);
        }
    }
}

impl Calibrated for Q6_K {
    const GRID: Grid = Grid::symmetric(-32.0, 31.0, ScaleStorage::SubScales([-128.0, 127.0]));

    #[inline(always)]
    fn pack(codes: &Codes, block: &mut [u8]) {
        let stored = codes.levels.map(|level| (level + 32) as u8);
        for (stored, ql) in stored.as_chunks::<128>().0.iter().zip(block.as_chunks_mut::<64>().0) {
            for (i, byte) in ql.iter_mut().enumerate() {
                *byte = stored[i] & 0x0f | stored[i + 64] << 4;
            }
        }
        write_bit_pairs(&stored, 4, &mut block[QH_OFFSET..SCALES_OFFSET]);
        block[SCALES_OFFSET..D_OFFSET].copy_from_slice(&codes.scales.map(|scale| scale as i8 as u8));
        write_f16(block, D_OFFSET, codes.d);
    }
}
