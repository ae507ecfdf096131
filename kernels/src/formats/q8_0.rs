//! Q8_0: 32 weights of 8 bits.
//!
//! ```text
//! | d: f16 | 32 × i8 |      weight = d·code
//! ```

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
        sink.take(blocks.group(blocks.run_of_32(2), blocks.first_f16()));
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
