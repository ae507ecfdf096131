//! Q2_K: 256 weights of 2 bits, in 16 groups with a 4-bit scale and a 4-bit minimum each.
//!
//! ```text
//! | 16 × (4 minimum bits, 4 scale bits) | 64 bit-pair bytes | d: f16 | dmin: f16 |
//! weight = d·scale·code − dmin·minimum
//! ```

use std::array::from_fn;

use crate::block::bits::{bit_pair, read_f16};
use crate::block::strip::{Blocks, CodeRange, Group, Sink};
use crate::block::{Codes, Layout};
use crate::format::Format;
use crate::isa::Simd;

pub(super) struct Q2_K;

impl Format for Q2_K {
    const LAYOUT: Layout = Layout::new(256, 84, &[80, 82]).in_groups_of(16);
    const CODES: CodeRange = CodeRange::with_minimum(3);

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, 80);
        codes.dmin = read_f16(block, 82);
        codes.scales = from_fn(|group| (block[group] & 15) as i8);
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
            for run in 0..4 {
                let word = scales[2 * half + run as usize / 2];
                let at = run % 2 * 16;
                sink.take(Group {
                    codes: blocks.fields(pairs, 2 * run, 3),
                    scale: [
                        blocks.multiple(d, word, at, 15, 0.0),
                        blocks.multiple(d, word, at + 8, 15, 0.0),
                    ],
                    minimum: [
                        blocks.multiple(dmin, word, at + 4, 15, 0.0),
                        blocks.multiple(dmin, word, at + 12, 15, 0.0),
                    ],
                });
            }
        }
    }
}
