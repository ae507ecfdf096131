//! The second level of quantization in Q2_K, Q4_K and Q5_K: it rounds the scales, or the mins, of a super-block's
//! sub-blocks.
//!
//! The input is the float that was fitted for each sub-block. The output is one super-scale, which becomes ggml's `d`
//! or `dmin`, and for each sub-block a small integer that multiplies it, its sub-scale. Both functions give
//! llama-quantize's results to the bit.

use super::numbers::{NEGLIGIBLE, nearest};

/// What becomes of the sub-scale of a fitted scale that is negative, which is rare.
#[derive(Clone, Copy)]
pub(crate) enum Negative {
    BecomesZero,
    /// It is taken modulo 256, as llama-quantize is known to do for Q2_K. Parts of the search then see the wrapped
    /// number too.
    Wraps,
}

/// Returns the super-scale at which the largest of `numbers` has the sub-scale `max_sub_scale`, and the sub-scale of
/// each number, modulo 256. llama-quantize does this when it has no importance matrix.
#[inline(always)]
pub(crate) fn by_maximum<const N: usize>(numbers: [f32; N], max_sub_scale: u8) -> (f32, [u8; N]) {
    let max_sub_scale = f32::from(max_sub_scale);
    let largest = numbers
        .iter()
        .fold(0.0, |largest, &x| if x > largest { x } else { largest });
    let inv_scale = if largest > 0.0 { max_sub_scale / largest } else { 0.0 };
    (largest / max_sub_scale, numbers.map(|x| nearest(inv_scale * x) as u8))
}

/// Returns a super-scale and the sub-scale of each of `numbers`, fitted by least squares with these `weights`.
/// llama-quantize does this with an importance matrix, in `make_qp_quants`.
pub(crate) fn by_least_squares<const N: usize>(
    numbers: [f32; N],
    weights: [f32; N],
    max_sub_scale: u8,
    negative: Negative,
) -> (f32, [u8; N]) {
    let largest = numbers.iter().fold(0.0f32, |largest, &x| largest.max(x));
    if largest < NEGLIGIBLE {
        return (0.0, [0; N]);
    }
    let stored = |sub_scale: f32| match negative {
        Negative::Wraps if sub_scale < 0.0 => f32::from(sub_scale as i32 as u8),
        _ => sub_scale,
    };
    let round = |x: f32| nearest(x).min(max_sub_scale.into()) as f32;
    let sum = |term: &dyn Fn(usize) -> f32| (0..N).fold(0.0, |sum, i| sum + term(i));

    // First try nine super-scales around the one that the largest number sets, and keep the one with the least error.
    let inv_scales =
        [0i8, -4, -3, -2, -1, 1, 2, 3, 4].map(|k| (0.1 * f32::from(k) + f32::from(max_sub_scale)) / largest);
    let super_scales = inv_scales.map(|inv_scale| 1.0 / inv_scale);
    let mut errors = [0.0; 9];
    for (x, weight) in numbers.into_iter().zip(weights) {
        let mut sub_scales = inv_scales.map(|inv_scale| round(inv_scale * x));
        sub_scales[0] = stored(sub_scales[0]);
        for k in 0..9 {
            let residual = x - super_scales[k] * sub_scales[k];
            errors[k] += weight * residual * residual;
        }
    }
    let mut best = 0;
    for k in 1..9 {
        if errors[k] < errors[best] {
            best = k;
        }
    }
    let inv_scale = inv_scales[best];
    let signed = numbers.map(|x| round(inv_scale * x));

    // Then change one sub-scale l at a time. With `sum_lx = Σ w·x·l` and `sum_ll = Σ w·l²`, the best super-scale is
    // `sum_lx / sum_ll`, and its error falls as `sum_lx² / sum_ll` rises.
    let lx_term = |i: usize, sub_scale: f32| weights[i] * numbers[i] * sub_scale;
    let ll_term = |i: usize, sub_scale: f32| weights[i] * sub_scale * sub_scale;
    let mut sum_lx = sum(&|i| lx_term(i, signed[i]));
    let mut sum_ll = sum(&|i| ll_term(i, signed[i]));
    let mut sub_scales = signed.map(stored);
    for _sweep in 0..5 {
        let mut has_changed = false;
        for (i, sub_scale) in sub_scales.iter_mut().enumerate() {
            let others_lx = sum_lx - lx_term(i, *sub_scale);
            let others_ll = sum_ll - ll_term(i, *sub_scale);
            let candidate = round(numbers[i] * others_ll / others_lx);
            let new_lx = others_lx + lx_term(i, candidate);
            let new_ll = others_ll + ll_term(i, candidate);
            if others_lx > 0.0
                && others_ll > 0.0
                && candidate != *sub_scale
                && new_lx * new_lx * sum_ll > sum_lx * sum_lx * new_ll
            {
                *sub_scale = stored(candidate);
                sum_lx = new_lx;
                sum_ll = new_ll;
                has_changed = true;
            }
        }
        if !has_changed {
            break;
        }
    }
    let super_scale = if sum_ll > 0.0 { sum_lx / sum_ll } else { 0.0 };
    (super_scale, sub_scales.map(|sub_scale| sub_scale as u8))
}
