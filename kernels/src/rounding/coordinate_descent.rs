//! The search for a sub-block's scale that llama-quantize uses for Q3_K when it has no importance matrix
//! (`make_q3_quants`).
//!
//! It rounds each weight x to an integer level l once, and then changes one level at a time for as long as that lowers
//! the error. With the error weights w, let `sum_lx = Σ w·x·l` and `sum_ll = Σ w·l²`. The best scale for the levels is
//! `sum_lx / sum_ll`, and its error falls as `sum_lx² / sum_ll` rises.
//!
//! This scalar code defines the result, and `simd/coordinate_descent.rs` gives the same bits faster.

use super::numbers::{NEGLIGIBLE, nearest, peak};
use super::search::Fit;

/// How many times the search goes over all the weights of a sub-block.
pub(super) const SWEEPS: usize = 5;

/// Fits a scale to the sub-block `x`, and leaves its levels, from −n to n − 1, in `levels`. `w(i)` is the weight of the
/// squared error of `x[i]`.
pub(super) fn coordinate_descent(x: &[f32], w: impl Fn(usize) -> f32, n: f32, levels: &mut [i8]) -> Fit {
    let peak = peak(x);
    if peak.abs() < NEGLIGIBLE {
        levels.fill(-n as i8);
        return Fit::default();
    }
    let round = |x: f32| nearest(x).clamp(-n as i32, n as i32 - 1) as i8;
    let lx_term = |i: usize, level: i8| w(i) * x[i] * f32::from(level);
    let ll_term = |i: usize, level: i8| w(i) * f32::from(level) * f32::from(level);
    let mut sum_lx = 0.0;
    let mut sum_ll = 0.0;
    for (i, level) in levels.iter_mut().enumerate() {
        *level = round(-n / peak * x[i]);
        sum_lx += lx_term(i, *level);
        sum_ll += ll_term(i, *level);
    }
    for _sweep in 0..SWEEPS {
        for (i, level) in levels.iter_mut().enumerate() {
            // Round this weight at the scale that is best for all the others, and keep the new level if the error
            // falls.
            let others_lx = sum_lx - lx_term(i, *level);
            let others_ll = sum_ll - ll_term(i, *level);
            let candidate = round(x[i] * others_ll / others_lx);
            let new_lx = others_lx + lx_term(i, candidate);
            let new_ll = others_ll + ll_term(i, candidate);
            if others_lx > 0.0
                && candidate != *level
                && new_ll > 0.0
                && new_lx * new_lx * sum_ll > sum_lx * sum_lx * new_ll
            {
                *level = candidate;
                sum_lx = new_lx;
                sum_ll = new_ll;
            }
        }
    }
    Fit {
        scale: if sum_ll > 0.0 { sum_lx / sum_ll } else { 0.0 },
        ..Fit::default()
    }
}
