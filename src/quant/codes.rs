//! One block with its bit packing undone. Every quantized format is a way to store this.

use half::f16;

use super::TensorType as T;
use super::{iq4, low_bit_k, nibble_blocks, q4_k, q6_k, q8_0, ternary};

/// Weight `i`, in group `g`, is `(d·scale[g])·level[i] + m·offset[g]`.
///
/// A format of one group has `scale` and `offset` fixed at 1; one with no offset has `m` fixed at 0.
#[derive(Clone)]
pub(crate) struct Codes {
    ty: T,
    pub d: f16,
    pub m: f16,
    pub scale: [i8; 16],
    pub offset: [i8; 16],
    pub level: [i8; 256],
}

/// How many consecutive weights share a scale.
pub(crate) const fn group_len(ty: T) -> usize {
    match ty {
        T::Q2_K | T::Q3_K | T::Q6_K => 16,
        T::TQ1_0 | T::TQ2_0 => 256,
        _ => 32,
    }
}

impl Codes {
    pub fn new(ty: T) -> Self {
        Self { ty, d: f16::ZERO, m: f16::ZERO, scale: [1; 16], offset: [1; 16], level: [0; 256] }
    }

    pub fn unpack(&mut self, block: &[u8]) {
        match self.ty {
            T::Q4_0 | T::Q4_1 | T::Q5_0 | T::Q5_1 => nibble_blocks::unpack(self.ty, block, self),
            T::Q8_0 => q8_0::unpack(block, self),
            T::IQ4_NL => iq4::unpack_nl(block, self),
            T::IQ4_XS => iq4::unpack_xs(block, self),
            T::Q2_K => low_bit_k::unpack_q2_k(block, self),
            T::Q3_K => low_bit_k::unpack_q3_k(block, self),
            T::Q4_K | T::Q5_K => q4_k::unpack(self.ty, block, self),
            T::Q6_K => q6_k::unpack(block, self),
            T::TQ1_0 => ternary::unpack_tq1_0(block, self),
            T::TQ2_0 => ternary::unpack_tq2_0(block, self),
            other => unreachable!("{other} is not a readable block format"),
        }
    }

    #[inline(always)]
    pub fn pack(&self, block: &mut [u8]) {
        match self.ty {
            T::Q4_0 | T::Q4_1 | T::Q5_0 | T::Q5_1 => nibble_blocks::pack(self.ty, self, block),
            T::Q8_0 => q8_0::pack(self, block),
            T::IQ4_NL => iq4::pack_nl(self, block),
            T::Q4_K | T::Q5_K => q4_k::pack(self.ty, self, block),
            T::Q6_K => q6_k::pack(self, block),
            T::TQ2_0 => ternary::pack_tq2_0(self, block),
            other => unreachable!("{other} is not a writable block format"),
        }
    }

    /// Multiplies all values by `factor`, to within the rounding of an f16.
    pub fn rescale(&mut self, factor: f32) {
        (self.d, self.m) = (f16::from_f32(self.d.to_f32() * factor), f16::from_f32(self.m.to_f32() * factor));
    }

    /// The distance between a group's levels, and the value of its level 0.
    pub fn step_and_origin(&self, group: usize) -> (f32, f32) {
        (self.d.to_f32() * f32::from(self.scale[group]), self.m.to_f32() * f32::from(self.offset[group]))
    }

    pub fn values(&self, values: &mut [f32]) {
        let len = group_len(self.ty);
        for (group, (values, levels)) in values.chunks_exact_mut(len).zip(self.level.chunks_exact(len)).enumerate() {
            let (step, origin) = self.step_and_origin(group);
            for (value, &level) in values.iter_mut().zip(levels) {
                *value = step * f32::from(level) + origin;
            }
        }
    }
}

pub(super) fn read_f16(block: &[u8], at: usize) -> f16 {
    f16::from_le_bytes([block[at], block[at + 1]])
}

#[inline(always)]
pub(super) fn write_f16(block: &mut [u8], at: usize, value: f16) {
    block[at..at + 2].copy_from_slice(&value.to_le_bytes());
}

/// Code `i` of 32 in 16 bytes: the first 16 codes take the low halves, the others the high halves.
pub(super) fn nibble(bytes: &[u8], i: usize) -> u8 {
    (bytes[i % 16] >> (i / 16 * 4)) & 15
}

/// The inverse of [`nibble`], for the low four bits of each code.
#[inline(always)]
pub(super) fn write_nibbles(codes: &[u8; 32], bytes: &mut [u8]) {
    for (i, byte) in bytes[..16].iter_mut().enumerate() {
        *byte = codes[i] & 15 | codes[i + 16] << 4;
    }
}

/// Code `i` of 256 two-bit codes: each run of 32 bytes holds four runs of 32 codes, lowest bits first.
pub(super) fn bit_pair(bytes: &[u8], i: usize) -> u8 {
    (bytes[i / 128 * 32 + i % 32] >> (i / 32 % 4 * 2)) & 3
}

/// The inverse of [`bit_pair`], for the two bits of each code that start at bit `shift`.
#[inline(always)]
pub(super) fn write_bit_pairs(codes: &[u8; 256], shift: u32, bytes: &mut [u8]) {
    for (codes, bytes) in codes.as_chunks::<128>().0.iter().zip(bytes.as_chunks_mut::<32>().0) {
        for (i, byte) in bytes.iter_mut().enumerate() {
            let pair = |run: usize| (codes[32 * run + i] >> shift & 3) << (2 * run);
            *byte = pair(0) | pair(1) | pair(2) | pair(3);
        }
    }
}
