//! IQ4_NL: blocks of 32 weights of 4 bits, whose codes index a table of unevenly spaced (non-linear) levels.
//!
//! ```text
//! | d: f16 | qs: [u8; 16] |      18 bytes
//!
//! weight = d·LEVELS[code]
//! ```
//!
//! `qs[i]` has code i in its low nibble and code i + 16 in its high nibble. IQ4_XS packs its codes in the same way, and
//! shares the two functions that do so.
//!
//! `unpack` defines the layout in scalar code. `unpack_strip` does the same for the matrix product, with one weight row
//! in each SIMD lane, and passes 32 weights of each row at a time to the `sink` that multiplies them. See `format.rs`
//! for the traits.
//!
//! A strip is the consecutive rows of a matrix that are unpacked together, one in each SIMD lane. A group is 32
//! consecutive weights of each of those rows, as the `sink` takes them. A code is the stored 4-bit index, and its level
//! is `LEVELS[code]`, the integer that the scale multiplies. Both functions yield levels, so there is no bias to
//! subtract.

use half::f16;

use crate::block::bits::{nibble, read_f16, write_f16, write_nibbles};
use crate::block::strip::{Blocks, CodeRange, Sink};
use crate::block::{Codes, Layout};
use crate::format::{Calibrated, Format, Writable};
use crate::grid::{Grid, Levels, ScaleStorage, Spacing};
use crate::isa::Simd;
use crate::rounding::iq4::{LEVELS, nearest_code};
use crate::rounding::numbers::{error_weights, reciprocal};
use crate::rounding::{Method, Rounder};

/// The byte offset of `d` in a block.
const D_OFFSET: usize = 0;
/// The byte offset of `qs` in a block.
const QS_OFFSET: usize = 2;

pub(super) struct IQ4_NL;

/// Looks up the level of each code in `qs`, of which every 16 bytes hold 32 weights.
pub(super) fn unpack_levels(qs: &[u8], levels: &mut [i8]) {
    for (i, level) in levels.iter_mut().enumerate() {
        *level = LEVELS[usize::from(nibble(&qs[i / 32 * 16..], i % 32))];
    }
}

/// Rounds `inv_scale·x` to the nearest levels, and packs their codes into the first 16 bytes of `qs`.
#[inline(always)]
pub(super) fn write_nearest(x: &[f32; 32], inv_scale: f32, qs: &mut [u8]) {
    let mut stored = [0; 32];
    for (code, x) in stored.iter_mut().zip(x) {
        *code = nearest_code(inv_scale * x);
    }
    write_nibbles(&stored, qs);
}

impl Format for IQ4_NL {
    /// A block has 32 weights in 18 bytes. The list holds the byte offset of the f16 scale `d`.
    const LAYOUT: Layout = Layout::new(32, 18, &[D_OFFSET]);
    /// The matrix product gets the levels themselves, as signed bytes with no bias.
    const CODES: CodeRange = CodeRange::SIGNED;

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, D_OFFSET);
        unpack_levels(&block[QS_OFFSET..], &mut codes.levels[..32]);
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        sink.take(blocks.group(blocks.looked_up_nibbles(QS_OFFSET, LEVELS), blocks.first_f16()));
    }
}

impl Writable for IQ4_NL {
    const USES_IMPORTANCE: bool = true;
    const SUBSTITUTE: &str = "F16";

    #[inline(always)]
    fn encode(rounder: impl Rounder, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
        let weights = match importance {
            None => values.iter().map(|x| x * x).collect(),
            Some(importance) => error_weights(values, importance, 32, 2.0),
        };
        let fits = rounder.fit::<32>(Method::Iq4, values, &weights);
        let blocks = bytes.chunks_exact_mut(Self::LAYOUT.block_bytes);
        for ((x, fit), block) in values.as_chunks::<32>().0.iter().zip(fits).zip(blocks) {
            write_f16(block, D_OFFSET, f16::from_f32(fit.scale));
            write_nearest(x, reciprocal(fit.scale).unwrap_or(0.0), &mut block[QS_OFFSET..]);
        }
    }
}

impl Calibrated for IQ4_NL {
    const GRID: Grid = Grid {
        levels: Levels::Iq4,
        spacing: Spacing::Symmetric {
            peak_range: [100.0, 150.0],
        },
        storage: ScaleStorage::F16,
    };

    fn pack(codes: &Codes, block: &mut [u8]) {
        write_f16(block, D_OFFSET, codes.d);
        write_nearest(
            &std::array::from_fn(|i| codes.levels[i].into()),
            1.0,
            &mut block[QS_OFFSET..],
        );
    }
}
