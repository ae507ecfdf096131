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

use crate::block::bits::{read_f16, write_f16};
use crate::block::strip::{Blocks, CodeRange, Sink};
use crate::block::{Codes, Layout};
use crate::format::{Calibrated, Format, Writable};
use crate::grid::{Grid, ScaleStorage};
use crate::isa::Simd;
use crate::rounding::{Direct, Rounder};

pub(super) struct Q8_0;

impl Format for Q8_0 {
    const LAYOUT: Layout = Layout::new(32, 34, &[0]);
    const CODES: CodeRange = CodeRange::SIGNED;

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, 0);
        codes.levels[..32].copy_from_slice(bytemuck::cast_slice(&block[2..]));
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        sink.take(blocks.group(blocks.read_32_bytes(2), blocks.first_f16()));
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
        write_f16(block, 0, codes.d);
        block[2..].copy_from_slice(bytemuck::cast_slice(&codes.levels[..32]));
    }
}
