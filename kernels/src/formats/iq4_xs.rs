//! IQ4_XS: 256 of IQ4_NL's codes, in 8 groups with a 6-bit scale each.
//!
//! ```text
//! | d: f16 | 8 × 2 high scale bits | 8 × 4 low scale bits | 8 × 16 nibble bytes |
//! weight = d·(scale − 32)·LEVELS[code]
//! ```

use super::iq4_nl::{strip_levels, unpack_levels};
use crate::block::bits::read_f16;
use crate::block::strip::{Blocks, CodeRange, Sink};
use crate::block::{Codes, Layout};
use crate::format::Format;
use crate::isa::Simd;

pub(super) struct IQ4_XS;

impl Format for IQ4_XS {
    const LAYOUT: Layout = Layout::new(256, 136, &[0]).in_groups_of(32);
    const CODES: CodeRange = CodeRange::SIGNED;

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, 0);
        for (group, scale) in codes.scales[..8].iter_mut().enumerate() {
            let high = block[2 + group / 4] >> (group % 4 * 2) & 3;
            let low = block[4 + group / 2] >> (group % 2 * 4) & 15;
            *scale = (high << 4 | low) as i8 - 32;
        }
        unpack_levels(&block[8..], &mut codes.levels);
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let s = blocks.s;
        let head = blocks.words(0);
        let d = s.low_f16(head[0]);
        for group in 0..8 {
            let scale = s.or(
                s.field(head[1], 4 * group, 15),
                s.field(head[0], 12 + 2 * group, 3 << 4),
            );
            let levels = strip_levels(blocks, 8 + 16 * group as usize);
            sink.take(blocks.group(levels, blocks.multiple(d, scale, 0, 63, 32.0)));
        }
    }
}
