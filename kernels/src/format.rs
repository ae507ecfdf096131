//! The traits that a block format (a ggml quantization type) implements.
//!
//! Each file in `formats/` implements [`Format`], and [`Writable`] and [`Calibrated`] if ggmill can do more than read
//! the type. `codec.rs` turns those implementations into the function pointers that the root crate calls. No item has a
//! default, so leaving one out is a compile error.

use crate::block::strip::{Blocks, CodeRange, Sink};
use crate::block::{Codes, Layout};
use crate::grid::Grid;
use crate::isa::Simd;
use crate::rounding::Rounder;

/// A format that ggmill can decode and multiply.
pub(crate) trait Format {
    /// The sizes of the format's blocks, and where their scales are stored.
    const LAYOUT: Layout;
    /// The range and the meaning of the codes (ggml's quants) that [`Format::unpack_strip`] produces.
    const CODES: CodeRange;

    /// Unpacks one block of a row that is not interleaved. This scalar code defines the format.
    fn unpack(block: &[u8], codes: &mut Codes);

    /// Unpacks one block from each of several rows (a strip) for the matrix product, with one row in each SIMD lane.
    ///
    /// It passes the weights to `sink` in order, 32 at a time, and `sink` multiplies them with the activations. An
    /// implementation must be `#[inline(always)]`, or it is compiled without the instruction set.
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>);
}

/// A format that ggmill can also quantize to.
pub(crate) trait Writable: Format {
    /// Whether an importance matrix changes what [`Writable::encode`] does.
    const USES_IMPORTANCE: bool;
    /// The type that llama-quantize falls back to when a row's length is no multiple of this format's block length.
    const SUBSTITUTE: &'static str;
    /// Quantizes finite `values` into `bytes`. The bytes are llama-quantize's, unless the format has a codebook.
    ///
    /// With `importance` (the importance matrix's entry for each column), `values` are whole rows; without it, they are
    /// whole blocks. `rounder` provides the searches for scales, in scalar or in SIMD code. An implementation must be
    /// `#[inline(always)]`, so that each instruction set compiles its own loops.
    fn encode(rounder: impl Rounder, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]);
}

/// A format in which each weight is rounded on its own, so that calibration can choose the code of each.
pub(crate) trait Calibrated: Writable {
    /// The levels and scales that the format can store, from which calibration draws its candidates for a sub-block.
    const GRID: Grid;

    /// Packs `codes` into the bytes of one block. This is the inverse of [`Format::unpack`].
    fn pack(codes: &Codes, block: &mut [u8]);
}
