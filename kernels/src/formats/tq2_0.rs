//! TQ2_0: 256 weights that are each −d, 0 or d.
//!
//! ```text
//! | 64 bit-pair bytes | d: f16 |      weight = d·(code − 1)
//! ```

use half::f16;

use crate::block::bits::{bit_pair, read_f16, write_bit_pairs, write_f16};
use crate::block::strip::{Blocks, CodeRange, Sink, four_runs};
use crate::block::{Codes, Layout};
use crate::format::{Format, Writable};
use crate::grid::Grid;
use crate::isa::Simd;
use crate::rounding::Rounder;
use crate::rounding::numbers::{largest_bits, reciprocal};

pub(super) struct TQ2_0;

impl Format for TQ2_0 {
    const LAYOUT: Layout = Layout::new(256, 66, &[64]);
    const CODES: CodeRange = CodeRange::biased(3, 1);

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, 64);
        codes.levels = std::array::from_fn(|i| bit_pair(block, i) as i8 - 1);
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let d = blocks.last_f16();
        for half in 0..2 {
            let pairs = blocks.run_of_32(32 * half);
            four_runs::<S>(
                #[inline(always)]
                |run| sink.take(blocks.group(blocks.fields(pairs, 2 * run, 3), d)),
            );
        }
    }
}

impl Writable for TQ2_0 {
    const USES_IMPORTANCE: bool = false;
    const SUBSTITUTE: &str = "Q4_0";
    /// Ternary weights are kept exactly, so there is nothing to improve.
    const GRID: Option<Grid> = None;

    #[inline(always)]
    fn pack(codes: &Codes, block: &mut [u8]) {
        write_bit_pairs(&codes.levels.map(|level| (level + 1) as u8), 0, &mut block[..64]);
        write_f16(block, 64, codes.d);
    }

    #[inline(always)]
    fn encode(_rounder: impl Rounder, values: &[f32], _importance: Option<&[f32]>, bytes: &mut [u8]) {
        let mut codes = Codes::default();
        for (x, block) in values
            .as_chunks::<256>()
            .0
            .iter()
            .zip(bytes.chunks_exact_mut(Self::LAYOUT.block_bytes))
        {
            let d = f32::from_bits(largest_bits(x));
            let gain = reciprocal(d).unwrap_or(0.0);
            for (level, x) in codes.levels.iter_mut().zip(x) {
                *level = i8::from(x * gain >= 0.5) - i8::from(x * gain <= -0.5);
            }
            codes.d = f16::from_f32(d);
            Self::pack(&codes, block);
        }
    }
}
