//! The SIMD form of `rounding/direct.rs`: round-to-nearest encoding of Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0, with no search.
//!
//! Each 32-bit lane holds a different block of 32 weights, so `x[i]` is weight i of every block. The bytes are exactly
//! those of the scalar code. The blocks are packed here too, in ggml's order: `d`, any `m`, any `qh`, and `qs`.

use super::search::{extremes, peak};
use crate::isa::{MAX_LANES, Simd};
use crate::rounding::direct::Direct;

/// Encodes as many blocks as fill whole vectors, and returns how many values that was. The caller encodes the rest.
#[inline(always)]
pub(super) fn encode<S: Simd>(s: S, direct: Direct, values: &[f32], bytes: &mut [u8]) -> usize {
    let batch = 32 * S::LANES;
    let head_bytes = if let Direct::Affine(_) = direct { 4 } else { 2 };
    let mut x = [s.splat(0.0); 32];
    for (values, blocks) in values
        .chunks_exact(batch)
        .zip(bytes.chunks_exact_mut(S::LANES * direct.block_bytes()))
    {
        s.load_groups(values, &mut x);
        let (d, m) = round_in_place(s, direct, &mut x);
        let words = pack_words(s, direct, &x);
        let mut scales = [[[0; 2]; MAX_LANES]; 2];
        s.store_f16(d, &mut scales[0]);
        s.store_f16(m, &mut scales[1]);
        let words: &[[u8; 4]] = bytemuck::cast_slice(&words);
        // Copy each lane's scales and words into that lane's block.
        for (lane, block) in blocks.chunks_exact_mut(direct.block_bytes()).enumerate() {
            let (head, tail) = block.split_at_mut(head_bytes);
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

/// Packs the codes into the 32-bit words that follow a block's scales. Q8_0 has eight words of bytes. The others have
/// four words of nibbles (`qs`), which in Q5_0 and Q5_1 follow one word of fifth bits (`qh`).
#[inline(always)]
fn pack_words<S: Simd>(s: S, direct: Direct, codes: &[S::F; 32]) -> [S::I; 8] {
    // Put four codes into each word first, so that the later steps work on four at once.
    let mut words = [s.splat_bits(0); 8];
    for (word, codes) in words.iter_mut().zip(codes.as_chunks::<4>().0) {
        for (byte, &code) in (0..4).zip(codes) {
            *word = s.or(*word, s.shift_left(s.bit_field(s.truncate(code), 0, 255), 8 * byte));
        }
    }
    let (Direct::Symmetric(count) | Direct::Affine(count)) = direct else {
        return words;
    };
    let has_fifth_bits = count == 32;
    let mut packed = [s.splat_bits(0); 8];
    if has_fifth_bits {
        for (j, &word) in (0..8).zip(&words) {
            // The four fifth bits are 8 bits apart. Copies of them, shifted by 7, 14 and 21, bring them side by side.
            let bits = s.bit_field(word, 4, 0x0101_0101);
            let twice = s.or(bits, s.shift_right(bits, 7));
            packed[0] = s.or(
                packed[0],
                s.shift_left(s.bit_field(s.or(twice, s.shift_right(twice, 14)), 0, 15), 4 * j),
            );
        }
    }
    for j in 0..4 {
        let low = s.bit_field(words[j], 0, 0x0f0f_0f0f);
        let high = s.bit_field(words[j + 4], 0, 0x0f0f_0f0f);
        packed[usize::from(has_fifth_bits) + j] = s.or(low, s.shift_left(high, 4));
    }
    packed
}

/// Replaces each block's values by numbers that truncate to its stored codes, and returns its scale and its minimum.
#[inline(always)]
fn round_in_place<S: Simd>(s: S, direct: Direct, x: &mut [S::F; 32]) -> (S::F, S::F) {
    let zero = s.splat(0.0);
    let (d, minimum) = match direct {
        Direct::Symmetric(count) => (s.div(peak(s, x), s.splat(-f32::from(count / 2))), zero),
        Direct::Affine(count) => {
            let (min, max) = extremes(s, x);
            (s.div(s.sub(max, min), s.splat(f32::from(count - 1))), min)
        }
        Direct::Bytes => (s.div(s.abs(peak(s, x)), s.splat(127.0)), zero),
    };
    let reciprocal = s.div(s.splat(1.0), d);
    let inv_scale = s.finite_or(reciprocal, zero);
    // Where d is not zero but 1/d overflows, the scalar code stores code 0 throughout a symmetric block.
    let overflowed = s.less(
        s.splat(f32::MAX),
        s.select(s.less(zero, s.abs(d)), s.abs(reciprocal), zero),
    );
    for code in x {
        *code = match direct {
            Direct::Symmetric(count) => {
                let centre = s.select(overflowed, zero, s.splat(f32::from(count / 2) + 0.5));
                s.min(s.add(s.mul(*code, inv_scale), centre), s.splat(f32::from(count - 1)))
            }
            Direct::Affine(count) => {
                let scaled = s.mul(s.sub(*code, minimum), inv_scale);
                s.min(s.add(scaled, s.splat(0.5)), s.splat(f32::from(count - 1)))
            }
            Direct::Bytes => {
                // Adding the float just below a half, with the value's sign, makes truncation round to nearest, with
                // ties away from zero.
                let scaled = s.mul(*code, inv_scale);
                let sign = s.bit_field(s.to_bits(scaled), 0, 1 << 31);
                s.add(
                    scaled,
                    s.as_float(s.or(sign, s.splat_bits(0.5f32.next_down().to_bits()))),
                )
            }
        };
    }
    (d, minimum)
}
