//! TQ2_0: 256 weights that are each −d, 0 or d.
//!
//! ```text
//! | 64 bit-pair bytes | d: f16 |      weight = d·(code − 1)
//! ```

use half::f16;

use crate::block::bits::{bit_pair, read_f16, write_bit_pairs, write_f16};
use crate::block::strip::{Blocks, CodeRange, Scaling, Sink, four_runs};
use crate::block::{Codes, Layout};
use crate::format::{Format, Writable};
use crate::isa::Simd;
use crate::rounding::Rounder;
use crate::rounding::numbers::{largest_bits, reciprocal};

pub(super) struct TQ2_0;

impl Format for TQ2_0 {
    const LAYOUT: Layout = Layout::new(256, 66, &[64]);
    const CODES: CodeRange = CodeRange::biased(3, 1).scaled(Scaling::ByBlock);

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

/// The scale, and each weight's level plus 1.
#[inline(always)]
pub(super) fn round_to_trits(x: &[f32; 256]) -> (f16, [u8; 256]) {
    let d = f32::from_bits(largest_bits(x));
    let gain = reciprocal(d).unwrap_or(0.0);
    let mut trits = [0; 256];
    for (trit, x) in trits.iter_mut().zip(x) {
        *trit = 1 + u8::from(x * gain >= 0.5) - u8::from(x * gain <= -0.5);
    }
    (f16::from_f32(d), trits)
}

impl Writable for TQ2_0 {
    const USES_IMPORTANCE: bool = false;
    const SUBSTITUTE: &str = "Q4_0";

    #[inline(always)]
    fn encode(_rounder: impl Rounder, values: &[f32], _importance: Option<&[f32]>, bytes: &mut [u8]) {
        for (x, block) in values.as_chunks().0.iter().zip(bytes.as_chunks_mut::<66>().0) {
            let (d, trits) = round_to_trits(x);
            write_bit_pairs(&trits, 0, &mut block[..64]);
            write_f16(block, 64, d);
        }
    }
}
