//! IQ4_NL: 32 codes of 4 bits that index a table of unevenly spaced levels.
//!
//! ```text
//! | d: f16 | 16 nibble bytes |      weight = d·LEVELS[code]
//! ```

use half::f16;

use crate::block::bits::{nibble, read_f16, write_f16, write_nibbles};
use crate::block::strip::{Blocks, CodeRange, Sink};
use crate::block::{Codes, Layout};
use crate::format::{Format, Writable};
use crate::grid::{Grid, Levels, ScaleStorage, Spacing};
use crate::isa::Simd;
use crate::rounding::iq4::{LEVELS, nearest_code};
use crate::rounding::numbers::{error_weights, reciprocal};
use crate::rounding::{Method, Rounder};

pub(super) struct IQ4_NL;

/// The levels of each 16 nibble bytes.
pub(super) fn unpack_levels(nibbles: &[u8], levels: &mut [i8]) {
    for (i, level) in levels.iter_mut().enumerate() {
        *level = LEVELS[usize::from(nibble(&nibbles[i / 32 * 16..], i % 32))];
    }
}

/// The levels of the 16 nibble bytes at `at`.
#[inline(always)]
pub(super) fn strip_levels<S: Simd>(blocks: Blocks<S>, at: usize) -> [S::I; 8] {
    let mut codes = blocks.nibbles(blocks.words(at));
    for code in &mut codes {
        *code = blocks.s.look_up(*code, LEVELS);
    }
    codes
}

impl Format for IQ4_NL {
    const LAYOUT: Layout = Layout::new(32, 18, &[0]);
    const CODES: CodeRange = CodeRange::SIGNED;

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, 0);
        unpack_levels(&block[2..], &mut codes.levels[..32]);
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        sink.take(blocks.group(strip_levels(blocks, 2), blocks.first_f16()));
    }
}

impl Writable for IQ4_NL {
    const USES_IMPORTANCE: bool = true;
    const SUBSTITUTE: &str = "F16";
    const GRID: Option<Grid> = Some(Grid {
        levels: Levels::Iq4,
        spacing: Spacing::Symmetric { reach: [100.0, 150.0] },
        storage: ScaleStorage::F16,
    });

    fn pack(codes: &Codes, block: &mut [u8]) {
        write_f16(block, 0, codes.d);
        write_nibbles(
            &std::array::from_fn(|i| nearest_code(f32::from(codes.levels[i]))),
            &mut block[2..],
        );
    }

    #[inline(always)]
    fn encode(rounder: impl Rounder, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
        let weights = match importance {
            None => values.iter().map(|x| x * x).collect(),
            Some(importance) => error_weights(values, importance, 32, 2.0),
        };
        let fits = rounder.fit::<32>(Method::Table, values, &weights);
        let blocks = bytes.chunks_exact_mut(Self::LAYOUT.block_bytes);
        for ((x, fit), block) in values.as_chunks::<32>().0.iter().zip(fits).zip(blocks) {
            let gain = reciprocal(fit.scale).unwrap_or(0.0);
            let mut stored = [0; 32];
            for (code, x) in stored.iter_mut().zip(x) {
                *code = nearest_code(gain * x);
            }
            write_f16(block, 0, f16::from_f32(fit.scale));
            write_nibbles(&stored, &mut block[2..]);
        }
    }
}
