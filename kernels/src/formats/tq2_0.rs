//! TQ2_0: blocks of 256 ternary weights, each −d, 0 or d, stored in two bits.
//!
//! ```text
//! | qs: [u8; 64] | d: f16 |      66 bytes
//!
//! weight = d·(code − 1)
//! ```
//!
//! Each 32 bytes of `qs` hold 128 codes: the first 32 in bits 0 and 1 of the bytes, the next 32 in bits 2 and 3, and so
//! on.
//!
//! `unpack` defines the layout in scalar code. `unpack_strip` does the same for the matrix product, with one weight row
//! in each SIMD lane, and passes 32 weights of each row at a time to the `sink` that multiplies them. See `format.rs`
//! for the traits.
//!
//! A strip is the consecutive rows of a matrix that are unpacked together, one in each SIMD lane. A group is 32
//! consecutive weights of each of those rows, as the `sink` takes them. A code is the unsigned number stored for a
//! weight, and its level is the integer that the scale multiplies: the code minus a bias of 1. `unpack` yields levels,
//! with the bias already subtracted. `unpack_strip` yields codes, and the matrix product subtracts the bias that
//! `CODES` declares.

use half::f16;

use crate::block::bits::{bit_pair, read_f16, write_bit_pairs, write_f16};
use crate::block::strip::{Blocks, CodeRange, Scaling, Sink, for_four_chunks};
use crate::block::{Codes, Layout};
use crate::format::{Format, Writable};
use crate::isa::Simd;
use crate::rounding::Rounder;
use crate::rounding::numbers::{largest_magnitude_bits, reciprocal};

/// The byte offset of `d` in a block.
const D_OFFSET: usize = 64;

pub(super) struct TQ2_0;

impl Format for TQ2_0 {
    /// A block has 256 weights in 66 bytes. The list holds the byte offset of the f16 scale `d`.
    const LAYOUT: Layout = Layout::new(256, 66, &[D_OFFSET]);
    /// Codes run from 0 to 2, and the bias, which is the code for zero, is 1. The bound of 3 is the largest 2-bit
    /// number, and the whole block shares one scale.
    const CODES: CodeRange = CodeRange::biased(3, 1).scaled(Scaling::PerBlock);

    fn unpack(block: &[u8], codes: &mut Codes) {
        codes.d = read_f16(block, D_OFFSET);
        codes.levels = std::array::from_fn(|i| bit_pair(block, i) as i8 - 1);
    }

    #[inline(always)]
    fn unpack_strip<S: Simd>(blocks: Blocks<S>, sink: &mut impl Sink<S>) {
        let d = blocks.last_f16();
        // Each half of the block is four chunks of 32 weights, whose 2-bit fields share the same 32 bytes.
        for half in 0..2 {
            let qs = blocks.read_32_bytes(32 * half);
            for_four_chunks::<S>(
                #[inline(always)]
                |chunk| sink.take(blocks.group(blocks.byte_fields(qs, 2 * chunk, 0b11), d)),
            );
        }
    }
}

/// Quantizes a block for TQ2_0 or TQ1_0. It returns the scale `d`, which is the largest magnitude, and each weight's
/// code: 0 for −d, 1 for 0, and 2 for d.
#[inline(always)]
pub(super) fn round_to_trits(x: &[f32; 256]) -> (f16, [u8; 256]) {
    let d = f32::from_bits(largest_magnitude_bits(x));
    let inv_scale = reciprocal(d).unwrap_or(0.0);
    let mut trits = [0; 256];
    for (trit, x) in trits.iter_mut().zip(x) {
        *trit = 1 + u8::from(x * inv_scale >= 0.5) - u8::from(x * inv_scale <= -0.5);
    }
    (f16::from_f32(d), trits)
}

impl Writable for TQ2_0 {
    const USES_IMPORTANCE: bool = false;
    const SUBSTITUTE: &str = "Q4_0";

    #[inline(always)]
    fn encode(_rounder: impl Rounder, values: &[f32], _importance: Option<&[f32]>, bytes: &mut [u8]) {
        for (x, block) in values.as_chunks().0.iter().zip(bytes.as_chunks_mut::<66>().0) {
            let (d, trits) = round_to_trits(x);
            write_bit_pairs(&trits, 0, &mut block[..D_OFFSET]);
            write_f16(block, D_OFFSET, d);
        }
    }
}
