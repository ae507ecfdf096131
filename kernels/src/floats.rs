//! The float tensor types F32, F16 and BF16, which store one little-endian number for each weight.
//!
//! This file converts them to and from f32 for `Codec`, and loads them into SIMD vectors for the float matrix products.
//! Conversion to 16 bits rounds to nearest, with ties to even.
#![allow(unsafe_code)]

use half::{bf16, f16};

use crate::isa::{Isa, Simd, with_simd};

/// A tensor type that is not quantized.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Float {
    F32,
    F16,
    BF16,
}

/// Converts each element of `from` into the element of `to` at the same index.
#[inline(always)]
fn convert<From: Copy, To>(from: &[From], to: &mut [To], convert_one: impl Fn(From) -> To) {
    for (to, &from) in to.iter_mut().zip(from) {
        *to = convert_one(from);
    }
}

impl Float {
    /// Returns the size of one number in bytes.
    #[inline(always)]
    pub(crate) const fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
        }
    }

    /// Returns the size of `count` numbers in bytes.
    #[inline(always)]
    pub(crate) const fn bytes_for(self, count: usize) -> usize {
        count * self.bytes()
    }

    /// Returns the smallest magnitude that rounds to infinity in this type.
    pub(crate) const fn limit(self) -> f32 {
        match self {
            Self::F32 => f32::INFINITY,
            Self::F16 => 65520.0,
            Self::BF16 => f32::from_bits(0x7f7f_8000),
        }
    }

    /// Loads one vector of numbers of this type, converted to f32.
    ///
    /// # Safety
    /// `LANES` numbers of this type are readable at `from`.
    #[inline(always)]
    pub(crate) unsafe fn read<S: Simd>(self, s: S, from: *const u8) -> S::F {
        // SAFETY: the caller guarantees that the bytes are readable.
        unsafe {
            match self {
                Self::F32 => from.cast::<S::F>().read_unaligned(),
                Self::F16 => s.read_f16(from),
                Self::BF16 => s.read_bf16(from),
            }
        }
    }

    /// Converts the numbers in `bytes` to f32. SIMD code does the whole vectors, and scalar code the rest.
    pub fn decode(self, isa: Isa, bytes: &[u8], values: &mut [f32]) {
        let converted = match (isa, self) {
            (Isa::Portable(_), _) | (_, Self::F32) => 0,
            _ => with_simd!(@vector isa, |s| widen(s, self, bytes, values)),
        };
        let bytes = &bytes[converted * self.bytes()..];
        let values = &mut values[converted..];
        match self {
            Self::F32 => convert(bytes.as_chunks().0, values, f32::from_le_bytes),
            Self::F16 => convert(bytes.as_chunks().0, values, |pair| f16::from_le_bytes(pair).to_f32()),
            Self::BF16 => convert(bytes.as_chunks().0, values, |pair| bf16::from_le_bytes(pair).to_f32()),
        }
    }

    /// Converts `values` to this type. SIMD code does the whole vectors, and scalar code the rest.
    pub fn encode(self, isa: Isa, values: &[f32], bytes: &mut [u8]) {
        let converted = match (isa, self) {
            (Isa::Portable(_), _) | (_, Self::F32) => 0,
            (_, Self::F16) => with_simd!(@vector isa, |s| narrow_to_f16(s, values, bytes)),
            (_, Self::BF16) => with_simd!(@vector isa, |_s| narrow_to_bf16(values, bytes)),
        };
        let values = &values[converted..];
        let bytes = &mut bytes[converted * self.bytes()..];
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

    /// Returns the index of the first number in `bytes` that is NaN or infinite.
    pub fn first_non_finite(self, bytes: &[u8]) -> Option<usize> {
        fn find<const N: usize>(bytes: &[u8], finite: impl Fn([u8; N]) -> bool) -> Option<usize> {
            let numbers = bytes.as_chunks().0;
            // A pass with no early exit compiles to vector code, and nearly always finds that there is nothing to
            // locate.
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

/// Converts whole vectors of F16 or BF16 to f32, and returns how many values it converted.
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

/// Converts whole vectors of f32 to F16, and returns how many values it converted.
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

/// Converts all `values` to BF16, and returns their count. The values are finite, and with no check for NaN the
/// compiler vectorizes the loop.
#[inline(always)]
fn narrow_to_bf16(values: &[f32], bytes: &mut [u8]) -> usize {
    for (x, to) in values.iter().zip(bytes.as_chunks_mut().0) {
        let bits = x.to_bits();
        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        *to = ((rounded >> 16) as u16).to_le_bytes();
    }
    values.len()
}
