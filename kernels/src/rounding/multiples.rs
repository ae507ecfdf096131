//! Rounds the scales, or the minimums, of a block's groups to small multiples of one unit.

use super::numbers::{NEGLIGIBLE, nearest};

/// What becomes of the multiple of a fitted scale that is negative, which is rare.
#[derive(Clone, Copy)]
pub(crate) enum Negative {
    BecomesZero,
    /// Modulo 256, as llama-quantize is known to do for Q2_K. Parts of the search then see the wrapped number too.
    Wraps,
}

/// The unit that makes the largest of `numbers` `top` units, and their multiples of it, modulo 256.
#[inline(always)]
pub(crate) fn plain<const N: usize>(numbers: [f32; N], top: u8) -> (f32, [u8; N]) {
    let top = f32::from(top);
    let largest = numbers
        .iter()
        .fold(0.0, |largest, &x| if x > largest { x } else { largest });
    let gain = if largest > 0.0 { top / largest } else { 0.0 };
    (largest / top, numbers.map(|x| nearest(gain * x) as u8))
}

/// The same by weighted least squares: try a few units, then improve one multiple at a time.
pub(crate) fn weighted<const N: usize>(
    numbers: [f32; N],
    weights: [f32; N],
    top: u8,
    negative: Negative,
) -> (f32, [u8; N]) {
    let largest = numbers.iter().fold(0.0f32, |largest, &x| largest.max(x));
    if largest < NEGLIGIBLE {
        return (0.0, [0; N]);
    }
    let stored = |multiple: f32| match negative {
        Negative::Wraps if multiple < 0.0 => f32::from(multiple as i32 as u8),
        _ => multiple,
    };
    let round = |x: f32| nearest(x).min(top.into()) as f32;
    let sum = |term: &dyn Fn(usize) -> f32| (0..N).fold(0.0, |sum, i| sum + term(i));

    let gains = [0i8, -4, -3, -2, -1, 1, 2, 3, 4].map(|k| (0.1 * f32::from(k) + f32::from(top)) / largest);
    let units = gains.map(|gain| 1.0 / gain);
    let mut errors = [0.0; 9];
    for (x, weight) in numbers.into_iter().zip(weights) {
        let mut multiples = gains.map(|gain| round(gain * x));
        multiples[0] = stored(multiples[0]);
        for k in 0..9 {
            let miss = x - units[k] * multiples[k];
            errors[k] += weight * miss * miss;
        }
    }
    let gain = gains[(0..9).fold(0, |best, k| if errors[k] < errors[best] { k } else { best })];
    let signed = numbers.map(|x| round(gain * x));

    let along = |i: usize, multiple: f32| weights[i] * numbers[i] * multiple;
    let norm = |i: usize, multiple: f32| weights[i] * multiple * multiple;
    let mut p = sum(&|i| along(i, signed[i]));
    let mut q = sum(&|i| norm(i, signed[i]));
    let mut multiples = signed.map(stored);
    for _sweep in 0..5 {
        let mut has_changed = false;
        for (i, multiple) in multiples.iter_mut().enumerate() {
            let others_p = p - along(i, *multiple);
            let others_q = q - norm(i, *multiple);
            let candidate = round(numbers[i] * others_q / others_p);
            let new_p = others_p + along(i, candidate);
            let new_q = others_q + norm(i, candidate);
            if others_p > 0.0 && others_q > 0.0 && candidate != *multiple && new_p * new_p * q > p * p * new_q {
                *multiple = stored(candidate);
                p = new_p;
                q = new_q;
                has_changed = true;
            }
        }
        if !has_changed {
            break;
        }
    }
    let unit = if q > 0.0 { p / q } else { 0.0 };
    (unit, multiples.map(|multiple| multiple as u8))
}
