//! Q6_K: 256 weights of 6 bits, in 16 groups with a signed 8-bit scale each.
//!
//! ```text
//! | 128 low-bit bytes | 64 bit-pair bytes (the top two bits) | 16 × scale: i8 | d: f16 |
//! weight = d·scale·(code − 32)
//! ```
//!
//! Each 64 low-bit bytes hold 64 codes in their low halves and the next 64 in their high halves.

use half::f16;

use crate::block::bits::{bit_pair, read_f16, write_bit_pairs, write_f16};
use crate::block::strip::{Blocks, CodeRange, Scaling, Sink, each_byte, four_runs};
use crate::block::{Codes, Layout};
use crate::format::{Calibrated, Format, Writable};
use crate::grid::{Grid, ScaleStorage};
use crate::isa::Simd;
use crate::rounding::numbers::{NEGLIGIBLE, nearest, peak};
use crate::rounding::{Method, Rounder, round_groups};

pub(super) struct Q6_K;

impl Format for Q6_K {
    const LAYOUT: Layout = Layout::new(256, 210, &[208]).in_groups_of(16);
    const CODES: CodeRange = CodeRange::biased(63, 32).scaled(Scaling::ByMultiples);

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, 208);
        codes.scales = std::array::from_fn(|group| f32::from(block[192 + group] as i8));
        codes.levels = std::array::from_fn(|i| {
            let low = block[i / 128 * 64 + i % 64] >> (i / 64 % 2 * 4) & 15;
            (bit_pair(&block[128..], i) << 4 | low) as i8 - 32
        });
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let scales = blocks.words(192);
        let d = blocks.last_f16();
        for half in 0..2 {
            let low = [blocks.run_of_32(64 * half), blocks.run_of_32(64 * half + 32)];
            let high = blocks.run_of_32(128 + 32 * half);
            four_runs::<S>(
                #[inline(always)]
                |run| {
                    let low = blocks.fields(low[run as usize % 2], run / 2 * 4, 15);
                    let codes = blocks.with_high_bits(low, &high, 2 * run, 4, 3);
                    // With its top bit flipped, a signed byte counts from −128.
                    let word = s.xor(scales[2 * half + run as usize / 2], s.splat_bits(each_byte(128)));
                    let at = run % 2 * 16;
                    let multiples = [
                        blocks.whole_number(word, at, 255, 128),
                        blocks.whole_number(word, at + 8, 255, 128),
                    ];
                    sink.take(blocks.halves_with_multiples(codes, d, multiples));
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
        for ((x, fits), block) in values
            .as_chunks::<256>()
            .0
            .iter()
            .zip(fits.as_chunks::<16>().0)
            .zip(blocks)
        {
            let largest = peak(&fits.map(|fit| fit.scale));
            if largest.abs() < NEGLIGIBLE {
                block.fill(0);
                continue;
            }
            let gain = -128.0 / largest;
            codes.d = f16::from_f32(1.0 / gain);
            codes.scales = fits.map(|fit| f32::from(nearest(gain * fit.scale).min(127) as i8));
            round_groups::<16>(rounder, METHOD, fits, x, [-32, 31], &mut codes);
            Self::pack(&codes, block);
        }
    }
}

impl Calibrated for Q6_K {
    const GRID: Grid = Grid::symmetric(-32.0, 31.0, ScaleStorage::Multiples([-128.0, 127.0]));

    #[inline(always)]
    fn pack(codes: &Codes, block: &mut [u8]) {
        let stored = codes.levels.map(|level| (level + 32) as u8);
        for (stored, low_bits) in stored.as_chunks::<128>().0.iter().zip(block.as_chunks_mut::<64>().0) {
            for (i, byte) in low_bits.iter_mut().enumerate() {
                *byte = stored[i] & 15 | stored[i + 64] << 4;
            }
        }
        write_bit_pairs(&stored, 4, &mut block[128..192]);
        block[192..208].copy_from_slice(&codes.scales.map(|scale| scale as i8 as u8));
        write_f16(block, 208, codes.d);
    }
}
