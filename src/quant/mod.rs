//! The block formats, in safe scalar code. This module defines what is correct; `kernels` only makes it fast.
//!
//! Encoding reproduces llama-quantize's bytes, so each f32 operation is rounded on its own, in the order written.
//! Do not regroup the arithmetic, and do not use `mul_add`.

pub(crate) mod codes;
pub(crate) mod direct;
mod floats;
mod interleave;
mod iq4;
mod low_bit_k;
mod nibble_blocks;
mod q4_k;
mod q6_k;
mod q8_0;
pub(crate) mod search;
mod ternary;
#[cfg(test)]
pub(crate) mod tests;
mod types;

use codes::Codes;
pub(crate) use floats::F16_LIMIT;
pub(crate) use interleave::{deinterleave, interleave};
pub(crate) use iq4::LEVELS as IQ4_LEVELS;
use search::Search;
pub use types::TensorType;

use TensorType as T;

/// The types that [`encode`] writes.
pub(crate) const WRITABLE: &[T] = &[
    T::F32,
    T::F16,
    T::BF16,
    T::Q4_0,
    T::Q4_1,
    T::Q5_0,
    T::Q5_1,
    T::Q8_0,
    T::IQ4_NL,
    T::Q4_K,
    T::Q5_K,
    T::Q6_K,
    T::TQ2_0,
];

/// Whether [`decode`] reads this type.
pub(crate) fn is_readable(ty: T) -> bool {
    WRITABLE.contains(&ty) || matches!(ty, T::Q2_K | T::Q3_K | T::IQ4_XS | T::TQ1_0)
}

/// Whether an importance matrix changes how this type is encoded.
pub(crate) fn uses_importance(ty: T) -> bool {
    matches!(ty, T::Q4_0 | T::Q4_1 | T::Q5_0 | T::Q5_1 | T::IQ4_NL | T::Q4_K | T::Q5_K | T::Q6_K)
}

/// Decodes whole blocks of a readable type.
pub(crate) fn decode(ty: T, bytes: &[u8], values: &mut [f32]) {
    assert_eq!(bytes.len(), ty.bytes_for(values.len()));
    if ty.is_float() {
        return floats::decode(ty, bytes, values);
    }
    let mut codes = Codes::new(ty);
    for (block, values) in bytes.chunks_exact(ty.block_bytes()).zip(values.chunks_exact_mut(ty.block_len())) {
        codes.unpack(block);
        codes.values(values);
    }
}

/// Encodes `values`, which are finite, as a writable type. With `importance` (one entry per column), they are whole
/// rows; without, whole blocks.
// Inlined, like the encoders below it, so that each instruction set compiles its own copy of the rounding loops.
#[inline(always)]
pub(crate) fn encode(search: impl Search, ty: T, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
    assert_eq!(bytes.len(), ty.bytes_for(values.len()));
    match (ty, importance) {
        (T::F32 | T::F16 | T::BF16, _) => floats::encode(ty, values, bytes),
        (T::Q4_0 | T::Q4_1 | T::Q5_0 | T::Q5_1, Some(importance)) => {
            nibble_blocks::encode_weighted(search, ty, values, importance, bytes);
        }
        (T::IQ4_NL, _) => iq4::encode(search, values, importance, bytes),
        (T::Q4_K | T::Q5_K, _) => q4_k::encode(search, ty, values, importance, bytes),
        (T::Q6_K, _) => q6_k::encode(search, values, importance, bytes),
        (T::TQ2_0, _) => ternary::encode(values, bytes),
        _ => direct::encode(ty, values, bytes),
    }
}

/// The byte offsets of a block's f16 scales, for the types whose layout ggmill knows that far.
pub(crate) fn scale_offsets(ty: T) -> &'static [usize] {
    match ty {
        T::Q4_0 | T::Q5_0 | T::Q8_0 | T::IQ4_NL | T::IQ4_XS => &[0],
        T::IQ2_XXS | T::IQ2_XS | T::IQ2_S | T::IQ3_XXS | T::IQ3_S | T::IQ1_S => &[0],
        T::Q4_1 | T::Q5_1 | T::Q4_K | T::Q5_K => &[0, 2],
        T::Q4_0_4_4 | T::Q4_0_4_8 => &[0, 2, 4, 6],
        T::Q4_0_8_8 => &[0, 2, 4, 6, 8, 10, 12, 14],
        T::Q2_K => &[80, 82],
        T::Q3_K => &[108],
        T::Q6_K => &[208],
        T::TQ1_0 => &[52],
        T::TQ2_0 => &[64],
        _ => &[],
    }
}

/// The position of the first weight that is NaN or infinite, or whose block has such a scale.
pub(crate) fn first_non_finite(ty: T, bytes: &[u8]) -> Option<usize> {
    if ty.is_float() {
        return floats::first_non_finite(ty, bytes);
    }
    let offsets = scale_offsets(ty);
    let broken = |block: &[u8]| offsets.iter().any(|&at| block[at + 1] & 0x7c == 0x7c);
    let rows = ty.interleaved_rows();
    bytes.chunks_exact(rows * ty.block_bytes().max(1)).position(broken).map(|record| record * rows * ty.block_len())
}
