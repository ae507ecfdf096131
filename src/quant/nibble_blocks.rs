//! Q4_0, Q4_1, Q5_0 and Q5_1: 32 weights of 4 or 5 bits, with or without an offset.
//!
//! ```text
//! Q4_0  | d: f16 |                          | 16 nibble bytes |    weight = d·(code − 8)
//! Q4_1  | d: f16 | m: f16 |                 | 16 nibble bytes |    weight = d·code + m
//! Q5_0  | d: f16 |        | fifth bits: u32 | 16 nibble bytes |    weight = d·(code − 16)
//! Q5_1  | d: f16 | m: f16 | fifth bits: u32 | 16 nibble bytes |    weight = d·code + m
//! ```

use half::f16;

use super::TensorType as T;
use super::codes::{Codes, nibble, read_f16, write_f16, write_nibbles};
use super::search::{Fit, Method, Search, mean_square};

pub(crate) const fn has_offset(ty: T) -> bool {
    matches!(ty, T::Q4_1 | T::Q5_1)
}

pub(crate) const fn code_count(ty: T) -> i8 {
    if matches!(ty, T::Q5_0 | T::Q5_1) { 32 } else { 16 }
}

/// The stored code of level 0.
const fn bias(ty: T) -> i8 {
    if has_offset(ty) { 0 } else { code_count(ty) / 2 }
}

pub(super) fn unpack(ty: T, block: &[u8], codes: &mut Codes) {
    let (head, nibbles) = block.split_at(block.len() - 16);
    codes.d = read_f16(head, 0);
    if has_offset(ty) {
        codes.m = read_f16(head, 2);
    }
    let fifth_bits = head.last_chunk().filter(|_| code_count(ty) == 32).map_or(0, |&bits| u32::from_le_bytes(bits));
    for (i, level) in codes.level[..32].iter_mut().enumerate() {
        *level = (nibble(nibbles, i) | ((fifth_bits >> i & 1) as u8) << 4) as i8 - bias(ty);
    }
}

#[inline(always)]
pub(super) fn pack(ty: T, codes: &Codes, block: &mut [u8]) {
    let (head, nibbles) = block.split_at_mut(block.len() - 16);
    let stored: [u8; 32] = std::array::from_fn(|i| (codes.level[i] + bias(ty)) as u8);
    write_f16(head, 0, codes.d);
    if has_offset(ty) {
        write_f16(head, 2, codes.m);
    }
    if let Some(bits) = head.last_chunk_mut().filter(|_| code_count(ty) == 32) {
        *bits = (0..32).fold(0u32, |bits, i| bits | u32::from(stored[i] >> 4 & 1) << i).to_le_bytes();
    }
    write_nibbles(&stored, nibbles);
}

/// With an importance matrix, each block's grid is searched for. Without one, see `direct`.
#[inline(always)]
pub(super) fn encode_weighted(search: impl Search, ty: T, values: &[f32], importance: &[f32], bytes: &mut [u8]) {
    let count = f32::from(code_count(ty));
    let method = if has_offset(ty) { Method::weighted_affine(count - 1.0) } else { Method::Symmetric(count / 2.0) };
    let mut weights = Vec::with_capacity(values.len());
    for row in values.chunks_exact(importance.len()) {
        let spread = mean_square(row);
        weights.extend(row.iter().zip(importance).map(|(x, v)| v * (spread + x * x).sqrt()));
    }
    let fits: Vec<Fit> = search.fit::<32>(method, values, &weights);

    let mut codes = Codes::new(ty);
    for ((x, fit), block) in values.as_chunks::<32>().0.iter().zip(fits).zip(bytes.chunks_exact_mut(ty.block_bytes())) {
        codes.d = f16::from_f32(fit.step);
        codes.m = f16::from_f32(fit.origin);
        fit.levels(method, x, &mut codes.level[..32]);
        pack(ty, &codes, block);
    }
}
