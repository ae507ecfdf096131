//! F32, F16 and BF16: one little-endian number for each weight. Narrowing rounds to nearest, ties to even.
#![allow(unsafe_code)]

use half::{bf16, f16};

use crate::isa::{Isa, Simd, with_simd};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Float {
    F32,
    F16,
    BF16,
}

#[inline(always)]
fn convert<From: Copy, To>(from: &[From], to: &mut [To], one: impl Fn(From) -> To) {
    for (to, &from) in to.iter_mut().zip(from) {
        *to = one(from);
    }
}

impl Float {
    #[inline(always)]
    pub(crate) const fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
        }
    }

    #[inline(always)]
    pub(crate) const fn bytes_for(self, count: usize) -> usize {
        count * self.bytes()
    }

    /// The smallest magnitude that becomes infinite.
    pub(crate) const fn limit(self) -> f32 {
        match self {
            Self::F32 => f32::INFINITY,
            Self::F16 => 65520.0,
            Self::BF16 => f32::from_bits(0x7f7f_8000),
        }
    }

    /// # Safety
    /// `LANES` numbers of this type are readable at `from`.
    #[inline(always)]
    pub(crate) unsafe fn read<S: Simd>(self, s: S, from: *const u8) -> S::F {
        // SAFETY: the caller vouches for the bytes.
        unsafe {
            match self {
                Self::F32 => from.cast::<S::F>().read_unaligned(),
                Self::F16 => s.read_f16(from),
                Self::BF16 => s.read_bf16(from),
            }
        }
    }

    pub fn decode(self, isa: Isa, bytes: &[u8], values: &mut [f32]) {
        let done = match (isa, self) {
            (Isa::Portable(_), _) | (_, Self::F32) => 0,
            _ => with_simd!(@vector isa, |s| widen(s, self, bytes, values)),
        };
        let bytes = &bytes[done * self.bytes()..];
        let values = &mut values[done..];
        match self {
            Self::F32 => convert(bytes.as_chunks().0, values, f32::from_le_bytes),
            Self::F16 => convert(bytes.as_chunks().0, values, |pair| f16::from_le_bytes(pair).to_f32()),
            Self::BF16 => convert(bytes.as_chunks().0, values, |pair| bf16::from_le_bytes(pair).to_f32()),
        }
    }

    pub fn encode(self, isa: Isa, values: &[f32], bytes: &mut [u8]) {
        let done = match (isa, self) {
            (Isa::Portable(_), _) | (_, Self::F32) => 0,
            (_, Self::F16) => with_simd!(@vector isa, |s| narrow_to_f16(s, values, bytes)),
            (_, Self::BF16) => with_simd!(@vector isa, |_s| narrow_to_bf16(values, bytes)),
        };
        let values = &values[done..];
        let bytes = &mut bytes[done * self.bytes()..];
        match self {
            Self::F32 => convert(values, bytes.as_chunks_mut().0, f32::to_le_bytes),
            Self::F16 => convert(values, bytes.as_chunks_mut().0, |value| {
                f16::from_f32(value).to_le_bytes()
            }),
            Self::BF16 => convert(values, bytes.as_chunks_mut().0, |value| {
                bf16::from_f32(value).to_le_bytes()
            }),
        }
    }

    /// The position of the first number that is NaN or infinite.
    pub fn first_non_finite(self, bytes: &[u8]) -> Option<usize> {
        fn find<const N: usize>(bytes: &[u8], finite: impl Fn([u8; N]) -> bool) -> Option<usize> {
            let numbers = bytes.as_chunks().0;
            // A pass with no early exit compiles to vector code, and nearly always settles it.
            let all_finite = numbers.iter().fold(true, |all, &number| all & finite(number));
            if all_finite {
                None
            } else {
                numbers.iter().position(|&number| !finite(number))
            }
        }
        match self {
            Self::F32 => find(bytes, |number| f32::from_le_bytes(number).is_finite()),
            Self::F16 => find(bytes, |number| f16::from_le_bytes(number).is_finite()),
            Self::BF16 => find(bytes, |number| bf16::from_le_bytes(number).is_finite()),
        }
    }
}

// Each of these returns how many values it did, which leaves less than a vector's worth.

#[inline(always)]
fn widen<S: Simd>(s: S, float: Float, bytes: &[u8], values: &mut [f32]) -> usize {
    for (from, to) in bytes.chunks_exact(2 * S::LANES).zip(values.chunks_exact_mut(S::LANES)) {
        s.prefetch(from.as_ptr().wrapping_add(4096));
        // SAFETY: `from` holds `LANES` numbers of two bytes.
        let vector = unsafe {
            if float == Float::F16 {
                s.read_f16(from.as_ptr())
            } else {
                s.read_bf16(from.as_ptr())
            }
        };
        s.store(vector, to);
    }
    values.len() / S::LANES * S::LANES
}

#[inline(always)]
fn narrow_to_f16<S: Simd>(s: S, values: &[f32], bytes: &mut [u8]) -> usize {
    for (from, to) in values
        .chunks_exact(S::LANES)
        .zip(bytes.as_chunks_mut().0.chunks_exact_mut(S::LANES))
    {
        s.store_f16(s.load(from), to);
    }
    values.len() / S::LANES * S::LANES
}

/// With no NaN to look out for, this is a loop that the compiler vectorizes.
#[inline(always)]
fn narrow_to_bf16(values: &[f32], bytes: &mut [u8]) -> usize {
    for (x, to) in values.iter().zip(bytes.as_chunks_mut().0) {
        let bits = x.to_bits();
        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        *to = ((rounded >> 16) as u16).to_le_bytes();
    }
    values.len()
}
