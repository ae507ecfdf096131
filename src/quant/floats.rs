//! F32, F16 and BF16: one little-endian number per weight. Narrowing rounds to nearest, ties to even.

use half::{bf16, f16};

use super::TensorType as T;

/// The smallest magnitude that becomes infinite in F16.
pub(crate) const F16_LIMIT: f32 = 65520.0;

fn convert<From: Copy, To>(from: &[From], to: &mut [To], one: impl Fn(From) -> To) {
    for (to, &from) in to.iter_mut().zip(from) {
        *to = one(from);
    }
}

pub(super) fn decode(ty: T, bytes: &[u8], values: &mut [f32]) {
    match ty {
        T::F32 => convert(bytes.as_chunks().0, values, f32::from_le_bytes),
        T::F16 => convert(bytes.as_chunks().0, values, |pair| f16::from_le_bytes(pair).to_f32()),
        _ => convert(bytes.as_chunks().0, values, |pair| bf16::from_le_bytes(pair).to_f32()),
    }
}

pub(super) fn encode(ty: T, values: &[f32], bytes: &mut [u8]) {
    match ty {
        T::F32 => convert(values, bytes.as_chunks_mut().0, f32::to_le_bytes),
        T::F16 => convert(values, bytes.as_chunks_mut().0, |value| f16::from_f32(value).to_le_bytes()),
        _ => convert(values, bytes.as_chunks_mut().0, |value| bf16::from_f32(value).to_le_bytes()),
    }
}

pub(super) fn first_non_finite(ty: T, bytes: &[u8]) -> Option<usize> {
    fn find<const N: usize>(bytes: &[u8], finite: impl Fn([u8; N]) -> bool) -> Option<usize> {
        let numbers = bytes.as_chunks().0;
        // A pass with no early exit compiles to vector code, and nearly always settles it.
        let all_finite = numbers.iter().fold(true, |all, &number| all & finite(number));
        if all_finite { None } else { numbers.iter().position(|&number| !finite(number)) }
    }
    match ty {
        T::F32 => find(bytes, |number| f32::from_le_bytes(number).is_finite()),
        T::F16 => find(bytes, |number| f16::from_le_bytes(number).is_finite()),
        _ => find(bytes, |number| bf16::from_le_bytes(number).is_finite()),
    }
}
