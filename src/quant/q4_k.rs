//! Q4_K and Q5_K: 256 weights of 4 or 5 bits, in 8 groups with a 6-bit scale and a 6-bit offset each.
//!
//! ```text
//! Q4_K  | d: f16 | m: f16 | 12 scale bytes |                    | 128 code bytes |
//! Q5_K  | d: f16 | m: f16 | 12 scale bytes | 32 fifth-bit bytes | 128 code bytes |
//! weight = d·scale·code − m·offset
//!
//! scale byte j      (j < 4):  | top 2 bits of scale[j+4]  | scale[j]  |
//! scale byte j + 4:           | top 2 bits of offset[j+4] | offset[j] |
//! scale byte j + 8:           | low 4 bits of offset[j+4] | low 4 bits of scale[j+4] |
//! ```
//!
//! Each 32 code bytes hold one group in their low halves and the next in their high halves. Bit g of fifth-bit byte i
//! belongs to weight i of group g.

use half::f16;

use super::TensorType as T;
use super::codes::{Codes, read_f16, write_f16};
use super::search::{Method, Search, mean_square, nearest};

pub(super) fn unpack(ty: T, block: &[u8], codes: &mut Codes) {
    (codes.d, codes.m) = (read_f16(block, 0), read_f16(block, 2));
    for j in 0..4 {
        let (scales, offsets, shared) = (block[4 + j], block[8 + j], block[12 + j]);
        codes.scale[j] = (scales & 63) as i8;
        codes.offset[j] = -((offsets & 63) as i8);
        codes.scale[j + 4] = (scales >> 6 << 4 | shared & 15) as i8;
        codes.offset[j + 4] = -((offsets >> 6 << 4 | shared >> 4) as i8);
    }
    let low_bits = &block[block.len() - 128..];
    codes.level = std::array::from_fn(|i| {
        let fifth = if ty == T::Q5_K { block[16 + i % 32] >> (i / 32) & 1 } else { 0 };
        (fifth << 4 | low_bits[i / 64 * 32 + i % 32] >> (i / 32 % 2 * 4) & 15) as i8
    });
}

#[inline(always)]
pub(super) fn pack(ty: T, codes: &Codes, block: &mut [u8]) {
    write_f16(block, 0, codes.d);
    write_f16(block, 2, codes.m);
    let (scale, offset) = (codes.scale.map(|scale| scale as u8), codes.offset.map(i8::unsigned_abs));
    for j in 0..4 {
        block[4 + j] = scale[j + 4] >> 4 << 6 | scale[j];
        block[8 + j] = offset[j + 4] >> 4 << 6 | offset[j];
        block[12 + j] = offset[j + 4] << 4 | scale[j + 4] & 15;
    }
    let stored: &[u8; 256] = bytemuck::cast_ref(&codes.level);
    let (head, low_bits) = block.split_at_mut(block.len() - 128);
    for (stored, low_bits) in stored.as_chunks::<64>().0.iter().zip(low_bits.as_chunks_mut::<32>().0) {
        for (i, byte) in low_bits.iter_mut().enumerate() {
            *byte = stored[i] & 15 | stored[i + 32] << 4;
        }
    }
    if ty == T::Q5_K {
        for (i, byte) in head[16..48].iter_mut().enumerate() {
            *byte = (0..8).fold(0, |bits, group| bits | (stored[32 * group + i] >> 4) << group);
        }
    }
}

/// Eight non-negative numbers as 6-bit multiples of one unit, which the largest sets.
#[inline(always)]
fn plain_multiples(numbers: [f32; 8]) -> (f32, [u8; 8]) {
    let largest = numbers.iter().fold(0.0, |largest, &x| if x > largest { x } else { largest });
    let gain = if largest > 0.0 { 63.0 / largest } else { 0.0 };
    (largest / 63.0, numbers.map(|x| (nearest(gain * x) as u8).min(63)))
}

/// The same by weighted least squares: try a few units, then improve one multiple at a time.
fn weighted_multiples(numbers: [f32; 8], weights: [f32; 8]) -> (f32, [u8; 8]) {
    let largest = numbers.iter().fold(0.0f32, |largest, &x| largest.max(x));
    if largest < super::search::NEGLIGIBLE {
        return (0.0, [0; 8]);
    }
    let round = |gain: f32| numbers.map(|x| nearest(gain * x).min(63) as f32);
    let sum = |term: &dyn Fn(usize) -> f32| (0..8).fold(0.0, |sum, i| sum + term(i));
    let error = |gain: &f32| {
        let (unit, multiples) = (1.0 / gain, round(*gain));
        let miss = |i: usize| numbers[i] - unit * multiples[i];
        sum(&|i| weights[i] * miss(i) * miss(i))
    };
    let gains = [0i8, -4, -3, -2, -1, 1, 2, 3, 4].map(|k| (0.1 * f32::from(k) + 63.0) / largest);
    let errors = gains.each_ref().map(error);
    let mut multiples = round(gains[(0..9).fold(0, |best, k| if errors[k] < errors[best] { k } else { best })]);

    let along = |i: usize, multiple: f32| weights[i] * numbers[i] * multiple;
    let norm = |i: usize, multiple: f32| weights[i] * multiple * multiple;
    let (mut p, mut q) = (sum(&|i| along(i, multiples[i])), sum(&|i| norm(i, multiples[i])));
    for _sweep in 0..5 {
        let before = multiples;
        for (i, multiple) in multiples.iter_mut().enumerate() {
            let (others_p, others_q) = (p - along(i, *multiple), q - norm(i, *multiple));
            let candidate = nearest(numbers[i] * others_q / others_p).min(63) as f32;
            let (new_p, new_q) = (others_p + along(i, candidate), others_q + norm(i, candidate));
            if others_p > 0.0 && others_q > 0.0 && candidate != *multiple && new_p * new_p * q > p * p * new_q {
                (*multiple, p, q) = (candidate, new_p, new_q);
            }
        }
        if multiples == before {
            break;
        }
    }
    (if q > 0.0 { p / q } else { 0.0 }, multiples.map(|multiple| multiple as u8))
}

#[inline(always)]
pub(super) fn encode(search: impl Search, ty: T, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
    let top: u8 = if ty == T::Q4_K { 15 } else { 31 };
    let blocks = values.as_chunks::<256>().0;
    let mut weights = Vec::with_capacity(values.len());
    let method = if let Some(importance) = importance {
        for (x, v) in blocks.iter().zip(importance.chunks_exact(256).cycle()) {
            let spread = 2.0 * mean_square(x);
            weights.extend(x.iter().zip(v).map(|(x, v)| v * (spread + x * x).sqrt()));
        }
        Method::weighted_affine(top.into())
    } else {
        for x in values.as_chunks::<32>().0 {
            let rms = mean_square(x).sqrt();
            weights.extend(x.iter().map(|x| rms + x.abs()));
        }
        let (first, trials) = if ty == T::Q4_K { (-1.0, 21) } else { (-0.5, 16) };
        Method::Affine { top: top.into(), first, pace: 0.1, trials }
    };
    let fits = search.fit::<32>(method, values, &weights);

    let mut codes = Codes::new(ty);
    for (index, (fits, block)) in
        fits.as_chunks::<8>().0.iter().zip(bytes.chunks_exact_mut(ty.block_bytes())).enumerate()
    {
        let (steps, offsets) = (fits.map(|fit| fit.step), fits.map(|fit| -fit.origin));
        let ((d, scales), (m, offsets)) = if importance.is_some() {
            let totals = std::array::from_fn(|group| weights[256 * index + 32 * group..][..32].iter().sum());
            (weighted_multiples(steps, totals), weighted_multiples(offsets, totals))
        } else {
            (plain_multiples(steps), plain_multiples(offsets))
        };
        (codes.d, codes.m) = (f16::from_f32(d), f16::from_f32(m));
        for (group, x) in blocks[index].as_chunks::<32>().0.iter().enumerate() {
            (codes.scale[group], codes.offset[group]) = (scales[group] as i8, -(offsets[group] as i8));
            let (step, origin) = codes.step_and_origin(group);
            let levels = &mut codes.level[32 * group..][..32];
            if step == 0.0 {
                fits[group].levels(method, x, levels);
            } else {
                search.round(x, (step, origin), [0, top as i8], levels);
            }
        }
        pack(ty, &codes, block);
    }
}
