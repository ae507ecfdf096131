//! Q3_K: 256 weights of 3 bits, in 16 groups with a 6-bit scale each.
//!
//! ```text
//! | 32 third-bit bytes | 64 bit-pair bytes | 8 low scale bytes | 4 high scale bytes | d: f16 |
//! weight = d·(scale − 32)·(code − 4)
//! ```

use std::array::from_fn;

use crate::block::bits::{bit_pair, read_f16};
use crate::block::strip::{Blocks, CodeRange, Group, Sink, each_byte};
use crate::block::{Codes, Layout};
use crate::format::Format;
use crate::isa::Simd;

pub(super) struct Q3_K;

impl Format for Q3_K {
    const LAYOUT: Layout = Layout::new(256, 110, &[108]).in_groups_of(16);
    const CODES: CodeRange = CodeRange::biased(7, 4);

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, 108);
        codes.scales = from_fn(|group| {
            let low = block[96 + group % 8] >> (group / 8 * 4) & 15;
            let high = block[104 + group % 4] >> (group / 4 * 2) & 3;
            (high << 4 | low) as i8 - 32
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
            for run in 0..4 {
                let low = s.field(if run < 2 { low_a } else { low_b }, 4 * half, each_byte(15));
                let scales = s.or(
                    low,
                    s.shift_left(s.field(high, 4 * half + run / 2 * 2, each_byte(3)), 4),
                );
                let at = run % 2 * 16;
                let codes = blocks.with_high_bits(blocks.fields(pairs, 2 * run, 3), &third_bits, 4 * half + run, 2, 1);
                let scale = [
                    blocks.multiple(d, scales, at, 63, 32.0),
                    blocks.multiple(d, scales, at + 8, 63, 32.0),
                ];
                sink.take(Group {
                    scale,
                    ..blocks.group(codes, d)
                });
            }
        }
    }
}
