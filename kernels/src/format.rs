//! All that ggmill must know of a block format. No item has a default, so leaving one out is a compile error.

use crate::block::strip::{Blocks, CodeRange, Sink};
use crate::block::{Codes, Layout};
use crate::grid::Grid;
use crate::isa::Simd;
use crate::rounding::Rounder;

/// A format that ggmill reads and runs.
pub(crate) trait Format {
    const LAYOUT: Layout;
    /// The codes that [`Format::unpack_strip`] gives.
    const CODES: CodeRange;

    /// Decodes one block of a plain row. This defines the format.
    fn unpack(block: &[u8], codes: &mut Codes);

    /// The same for the kernels: hands `sink` each 32 weights of the blocks, in order. Must be `#[inline(always)]`.
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>);
}

/// A format that ggmill also writes.
pub(crate) trait Writable: Format {
    /// Whether an importance matrix changes what [`Writable::encode`] does.
    const USES_IMPORTANCE: bool;
    /// The type that llama-quantize takes instead, for rows that this one's blocks do not divide.
    const SUBSTITUTE: &'static str;
    /// Rounds finite `values`; as llama-quantize does, unless the format has a codebook. With `importance` (one entry for
    /// each column), they are whole rows; without, whole blocks. Must be `#[inline(always)]`, so that each instruction
    /// set compiles its own loops.
    fn encode(rounder: impl Rounder, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]);
}

/// A format whose weights are rounded one by one, so that calibration can choose each.
pub(crate) trait Calibrated: Writable {
    /// The grids that it tries for a group.
    const GRID: Grid;

    /// The inverse of [`Format::unpack`].
    fn pack(codes: &Codes, block: &mut [u8]);
}
