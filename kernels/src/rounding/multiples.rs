//! Rounds the scales, or the minimums, of a block's groups to 6-bit multiples of one unit.

use super::numbers::{NEGLIGIBLE, nearest};

/// Eight non-negative numbers as 6-bit multiples of one unit, which the largest sets.
#[inline(always)]
pub(crate) fn plain(numbers: [f32; 8]) -> (f32, [u8; 8]) {
    let largest = numbers
        .iter()
        .fold(0.0, |largest, &x| if x > largest { x } else { largest });
    let gain = if largest > 0.0 { 63.0 / largest } else { 0.0 };
    (largest / 63.0, numbers.map(|x| (nearest(gain * x) as u8).min(63)))
}

/// The same by weighted least squares: try a few units, then improve one multiple at a time.
pub(crate) fn weighted(numbers: [f32; 8], weights: [f32; 8]) -> (f32, [u8; 8]) {
    let largest = numbers.iter().fold(0.0f32, |largest, &x| largest.max(x));
    if largest < NEGLIGIBLE {
        return (0.0, [0; 8]);
    }
    let round = |gain: f32| numbers.map(|x| nearest(gain * x).min(63) as f32);
    let sum = |term: &dyn Fn(usize) -> f32| (0..8).fold(0.0, |sum, i| sum + term(i));
    let error = |gain: &f32| {
        let unit = 1.0 / gain;
        let multiples = round(*gain);
        let miss = |i: usize| numbers[i] - unit * multiples[i];
        sum(&|i| weights[i] * miss(i) * miss(i))
    };
    let gains = [0i8, -4, -3, -2, -1, 1, 2, 3, 4].map(|k| (0.1 * f32::from(k) + 63.0) / largest);
    let errors = gains.each_ref().map(error);
    let mut multiples = round(gains[(0..9).fold(0, |best, k| if errors[k] < errors[best] { k } else { best })]);

    let along = |i: usize, multiple: f32| weights[i] * numbers[i] * multiple;
    let norm = |i: usize, multiple: f32| weights[i] * multiple * multiple;
    let mut p = sum(&|i| along(i, multiples[i]));
    let mut q = sum(&|i| norm(i, multiples[i]));
    for _sweep in 0..5 {
        let before = multiples;
        for (i, multiple) in multiples.iter_mut().enumerate() {
            let others_p = p - along(i, *multiple);
            let others_q = q - norm(i, *multiple);
            let candidate = nearest(numbers[i] * others_q / others_p).min(63) as f32;
            let new_p = others_p + along(i, candidate);
            let new_q = others_q + norm(i, candidate);
            if others_p > 0.0 && others_q > 0.0 && candidate != *multiple && new_p * new_p * q > p * p * new_q {
                *multiple = candidate;
                p = new_p;
                q = new_q;
            }
        }
        if multiples == before {
            break;
        }
    }
    (
        if q > 0.0 { p / q } else { 0.0 },
        multiples.map(|multiple| multiple as u8),
    )
}
