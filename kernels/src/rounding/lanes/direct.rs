//! Rounding with no search, with a block in each lane.

use super::search::{extremes, peak};
use crate::isa::{MAX_LANES, Simd};
use crate::rounding::direct::Direct;

/// Returns how many values it did, which leaves fewer blocks than there are lanes.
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

/// The 32-bit words that follow a block's scales: eight of codes, or any fifth bits and then four of nibbles.
#[inline(always)]
fn pack_words<S: Simd>(s: S, direct: Direct, codes: &[S::F; 32]) -> [S::I; 8] {
    // Four codes to a word first, so that the rest works on all four at once.
    let mut words = [s.splat_bits(0); 8];
    for (word, codes) in words.iter_mut().zip(codes.as_chunks::<4>().0) {
        for (byte, &code) in (0..4).zip(codes) {
            *word = s.or(*word, s.shift_left(s.field(s.truncate(code), 0, 255), 8 * byte));
        }
    }
    let (Direct::Symmetric(count) | Direct::Affine(count)) = direct else {
        return words;
    };
    let has_fifth_bits = count == 32;
    let mut packed = [s.splat_bits(0); 8];
    if has_fifth_bits {
        for (j, &word) in (0..8).zip(&words) {
            // Copies of the word, 7 bits apart, bring its four fifth bits together.
            let bits = s.field(word, 4, 0x0101_0101);
            let twice = s.or(bits, s.shift_right(bits, 7));
            packed[0] = s.or(
                packed[0],
                s.shift_left(s.field(s.or(twice, s.shift_right(twice, 14)), 0, 15), 4 * j),
            );
        }
    }
    for j in 0..4 {
        let low = s.field(words[j], 0, 0x0f0f_0f0f);
        let high = s.field(words[j + 4], 0, 0x0f0f_0f0f);
        packed[usize::from(has_fifth_bits) + j] = s.or(low, s.shift_left(high, 4));
    }
    packed
}

/// Replaces a block's values by numbers that truncate to its stored codes. Returns its scale and minimum.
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
    let gain = s.finite_or(reciprocal, zero);
    let overflowed = s.less(
        s.splat(f32::MAX),
        s.select(s.less(zero, s.abs(d)), s.abs(reciprocal), zero),
    );
    for code in x {
        *code = match direct {
            Direct::Symmetric(count) => {
                let centre = s.select(overflowed, zero, s.splat(f32::from(count / 2) + 0.5));
                s.min(s.add(s.mul(*code, gain), centre), s.splat(f32::from(count - 1)))
            }
            Direct::Affine(count) => {
                let scaled = s.mul(s.sub(*code, minimum), gain);
                s.min(s.add(scaled, s.splat(0.5)), s.splat(f32::from(count - 1)))
            }
            Direct::Bytes => {
                // Adding the float just below a half, with the value's sign, makes truncation round ties away from zero.
                let scaled = s.mul(*code, gain);
                let sign = s.field(s.to_bits(scaled), 0, 1 << 31);
                s.add(
                    scaled,
                    s.as_float(s.or(sign, s.splat_bits(0.5f32.next_down().to_bits()))),
                )
            }
        };
    }
    (d, minimum)
}
