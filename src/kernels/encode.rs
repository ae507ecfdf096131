//! `quant::encode` and `quant::decode` at full speed, with the same bytes.

use super::Isa;
use super::search::{Lanes, extremes, peak};
use super::simd::{MAX_LANES, Simd};
use crate::quant::direct::{code_count, has_offset};
use crate::quant::search::Scalar;
use crate::quant::{self, TensorType as T};

impl Isa {
    /// See [`quant::encode`].
    pub fn encode(self, ty: T, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
        assert_eq!(bytes.len(), ty.bytes_for(values.len()));
        let importance = importance.filter(|_| quant::uses_importance(ty));
        let done = match (self, ty, importance) {
            (Isa::Portable(_), ..) => 0,
            (_, T::F16, _) => with_simd!(self, |s| narrow_to_f16(s, values, bytes)),
            (_, T::BF16, _) => with_simd!(self, |_s| narrow_to_bf16(values, bytes)),
            (_, T::Q4_0, None) => with_simd!(self, |s| direct(s, T::Q4_0, values, bytes)),
            (_, T::Q4_1, None) => with_simd!(self, |s| direct(s, T::Q4_1, values, bytes)),
            (_, T::Q5_0, None) => with_simd!(self, |s| direct(s, T::Q5_0, values, bytes)),
            (_, T::Q5_1, None) => with_simd!(self, |s| direct(s, T::Q5_1, values, bytes)),
            (_, T::Q8_0, None) => with_simd!(self, |s| direct(s, T::Q8_0, values, bytes)),
            _ => return with_simd!(self, |s| quant::encode(Lanes(s), ty, values, importance, bytes)),
        };
        quant::encode(Scalar, ty, &values[done..], importance, &mut bytes[ty.bytes_for(done)..]);
    }

    /// See [`quant::decode`].
    pub fn decode(self, ty: T, bytes: &[u8], values: &mut [f32]) {
        assert_eq!(bytes.len(), ty.bytes_for(values.len()));
        let done = if matches!(ty, T::F16 | T::BF16) { with_simd!(self, |s| widen(s, ty, bytes, values)) } else { 0 };
        quant::decode(ty, &bytes[ty.bytes_for(done)..], &mut values[done..]);
    }

    /// The largest magnitude; NaN if there is one.
    pub fn largest_magnitude(self, values: &[f32]) -> f32 {
        with_simd!(self, |_s| f32::from_bits(largest_bits(values)))
    }
}

/// The bits of the largest magnitude. They order as magnitudes do, with NaN above all.
#[inline(always)]
pub(super) fn largest_bits(values: &[f32]) -> u32 {
    values.iter().fold(0, |largest, x| x.abs().to_bits().max(largest))
}

// Each of these returns how many values it did, which leaves less than a vector's worth.

#[inline(always)]
fn widen<S: Simd>(s: S, ty: T, bytes: &[u8], values: &mut [f32]) -> usize {
    for (from, to) in bytes.chunks_exact(2 * S::LANES).zip(values.chunks_exact_mut(S::LANES)) {
        s.prefetch(from.as_ptr().wrapping_add(4096));
        // SAFETY: `from` holds `LANES` numbers of two bytes.
        s.store(unsafe { if ty == T::F16 { s.read_f16(from.as_ptr()) } else { s.read_bf16(from.as_ptr()) } }, to);
    }
    values.len() / S::LANES * S::LANES
}

#[inline(always)]
fn narrow_to_f16<S: Simd>(s: S, values: &[f32], bytes: &mut [u8]) -> usize {
    for (from, to) in values.chunks_exact(S::LANES).zip(bytes.as_chunks_mut().0.chunks_exact_mut(S::LANES)) {
        s.store_f16(s.load(from), to);
    }
    values.len() / S::LANES * S::LANES
}

/// With no NaN to look out for, this is a loop that the compiler vectorizes.
#[inline(always)]
fn narrow_to_bf16(values: &[f32], bytes: &mut [u8]) -> usize {
    for (x, to) in values.iter().zip(bytes.as_chunks_mut().0) {
        let bits = x.to_bits();
        *to = ((bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16).to_le_bytes();
    }
    values.len()
}

/// `quant::direct`, with a block in each lane.
#[inline(always)]
fn direct<S: Simd>(s: S, ty: T, values: &[f32], bytes: &mut [u8]) -> usize {
    let (batch, mut x) = (32 * S::LANES, [s.splat(0.0); 32]);
    for (values, blocks) in values.chunks_exact(batch).zip(bytes.chunks_exact_mut(ty.bytes_for(batch))) {
        s.load_groups(values, &mut x);
        let (d, m) = round_in_place(s, ty, &mut x);

        let words = pack_words(s, ty, &x);
        let mut scales = [[[0; 2]; MAX_LANES]; 2];
        s.store_f16(d, &mut scales[0]);
        s.store_f16(m, &mut scales[1]);
        let words: &[[u8; 4]] = bytemuck::cast_slice(&words);
        for (lane, block) in blocks.chunks_exact_mut(ty.block_bytes()).enumerate() {
            let (head, tail) = block.split_at_mut(if has_offset(ty) { 4 } else { 2 });
            for (scale, lanes) in head.as_chunks_mut().0.iter_mut().zip(&scales) {
                *scale = lanes[lane];
            }
            for (index, word) in tail.as_chunks_mut().0.iter_mut().enumerate() {
                *word = words[index * S::LANES + lane];
            }
        }
    }
    values.len() / batch * batch
}

/// The 32-bit words that follow a block's scales: eight of codes, or any fifth bits and then four of nibbles.
#[inline(always)]
fn pack_words<S: Simd>(s: S, ty: T, codes: &[S::F; 32]) -> [S::I; 8] {
    // Four codes to a word first, so that the rest works on all four at once.
    let mut words = [s.splat_bits(0); 8];
    for (word, codes) in words.iter_mut().zip(codes.as_chunks::<4>().0) {
        for (byte, &code) in (0..4).zip(codes) {
            *word = s.or(*word, s.shift_left(s.field(s.truncate(code), 0, 255), 8 * byte));
        }
    }
    if ty == T::Q8_0 {
        return words;
    }
    let (mut packed, has_fifth_bits) = ([s.splat_bits(0); 8], code_count(ty) == 32);
    if has_fifth_bits {
        for (j, &word) in (0..8).zip(&words) {
            // Copies of the word, 7 bits apart, bring its four fifth bits together.
            let bits = s.field(word, 4, 0x0101_0101);
            let twice = s.or(bits, s.shift_right(bits, 7));
            packed[0] = s.or(packed[0], s.shift_left(s.field(s.or(twice, s.shift_right(twice, 14)), 0, 15), 4 * j));
        }
    }
    for j in 0..4 {
        let (low, high) = (s.field(words[j], 0, 0x0f0f_0f0f), s.field(words[j + 4], 0, 0x0f0f_0f0f));
        packed[usize::from(has_fifth_bits) + j] = s.or(low, s.shift_left(high, 4));
    }
    packed
}

/// Replaces a block's values by numbers that truncate to its stored codes. Returns its scale and offset.
#[inline(always)]
fn round_in_place<S: Simd>(s: S, ty: T, x: &mut [S::F; 32]) -> (S::F, S::F) {
    let (zero, count) = (s.splat(0.0), f32::from(code_count(ty)));
    let (d, m) = if ty == T::Q8_0 {
        (s.div(s.abs(peak(s, x)), s.splat(127.0)), zero)
    } else if has_offset(ty) {
        let (min, max) = extremes(s, x);
        (s.div(s.sub(max, min), s.splat(count - 1.0)), min)
    } else {
        (s.div(peak(s, x), s.splat(-count / 2.0)), zero)
    };
    let reciprocal = s.div(s.splat(1.0), d);
    let gain = s.finite_or(reciprocal, zero);
    let overflowed = s.less(s.splat(f32::MAX), s.select(s.less(zero, s.abs(d)), s.abs(reciprocal), zero));
    let centre = s.select(overflowed, zero, s.splat(count / 2.0 + 0.5));

    for code in x {
        let x = *code;
        *code = if ty == T::Q8_0 {
            // Adding the float just below a half, with the value's sign, makes truncation round ties away from zero.
            let scaled = s.mul(x, gain);
            let sign = s.field(s.to_bits(scaled), 0, 1 << 31);
            s.add(scaled, s.as_float(s.or(sign, s.splat_bits(0.5f32.next_down().to_bits()))))
        } else if has_offset(ty) {
            s.min(s.add(s.mul(s.sub(x, m), gain), s.splat(0.5)), s.splat(count - 1.0))
        } else {
            s.min(s.add(s.mul(x, gain), centre), s.splat(count - 1.0))
        };
    }
    (d, m)
}
