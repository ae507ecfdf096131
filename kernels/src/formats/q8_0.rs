//! Q8_0: blocks of 32 weights, each a signed byte, with one scale.
//!
//! ```text
//! | d: f16 | qs: [i8; 32] |      34 bytes
//!
//! weight[i] = d·qs[i]
//! ```
//!
//! `unpack` defines the format in scalar code. `unpack_strip` does the same for the matrix product, with one weight row
//! in each SIMD lane, and passes the result to the `sink` that multiplies it. See `format.rs` for the traits.
//!
//! A strip is the consecutive rows of a matrix that are unpacked together, one in each SIMD lane. A group is 32
//! consecutive weights of each of those rows, as the `sink` takes them. A level is the integer that `d` multiplies, and
//! a code is its stored form. Here both are the same signed byte, with no bias.

use crate::block::bits::{read_f16, write_f16};
use crate::block::strip::{Blocks, CodeRange, Sink};
use crate::block::{Codes, Layout};
use crate::format::{Calibrated, Format, Writable};
use crate::grid::{Grid, ScaleStorage};
use crate::isa::Simd;
use crate::rounding::{Direct, Rounder};

/// The byte offset of `d` in a block.
const D_OFFSET: usize = 0;
/// The byte offset of `qs` in a block.
const QS_OFFSET: usize = 2;

pub(super) struct Q8_0;

impl Format for Q8_0 {
    /// A block has 32 weights in 34 bytes. The list holds the byte offset of the f16 scale `d`.
    const LAYOUT: Layout = Layout::new(32, 34, &[D_OFFSET]);
    /// The matrix product gets the levels themselves, as signed bytes with no bias.
    const CODES: CodeRange = CodeRange::SIGNED;

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, D_OFFSET);
        codes.levels[..32].copy_from_slice(bytemuck::cast_slice(&block[QS_OFFSET..]));
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        sink.take(blocks.group(blocks.read_32_bytes(QS_OFFSET), blocks.first_f16()));
    }
}

impl Writable for Q8_0 {
    const USES_IMPORTANCE: bool = false;
    const SUBSTITUTE: &str = "F16";

    #[inline(always)]
    fn encode(rounder: impl Rounder, values: &[f32], _importance: Option<&[f32]>, bytes: &mut [u8]) {
        rounder.direct(Direct::Bytes, values, bytes, Self::pack);
    }
}

impl Calibrated for Q8_0 {
    const GRID: Grid = Grid::symmetric(-127.0, 127.0, ScaleStorage::F16);

    fn pack(codes: &Codes, block: &mut [u8]) {
        write_f16(block, D_OFFSET, codes.d);
        block[QS_OFFSET..].copy_from_slice(bytemuck::cast_slice(&codes.levels[..32]));
    }
}
