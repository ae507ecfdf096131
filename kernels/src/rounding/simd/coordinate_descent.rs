//! The SIMD form of `rounding/coordinate_descent.rs`, which fits the scale of a Q3_K sub-block by changing one level at
//! a time.
//!
//! Each 32-bit lane holds a different sub-block, so `x[i]` is weight i of every sub-block, and `w[i]` is the weight of
//! its squared error. For the integer levels l, `sum_lx` is `Σ w·x·l` and `sum_ll` is `Σ w·l²`. The best scale is
//! `sum_lx / sum_ll`, and its error falls as `sum_lx² / sum_ll` rises. The results are those of the scalar code, to the
//! bit.

use super::search::{Fits, nearest_level, peak};
use crate::isa::Simd;
use crate::rounding::coordinate_descent::SWEEPS;
use crate::rounding::numbers::NEGLIGIBLE;

/// Fits a scale to the sub-block in each lane, for levels from −n to n − 1.
#[inline(always)]
pub(super) fn coordinate_descent<S: Simd, const N: usize>(s: S, x: &[S::F; N], w: &[S::F; N], n: f32) -> Fits<S> {
    let zero = s.splat(0.0);
    let peak = peak(s, x);
    let inv_scale = s.div(s.splat(-n), peak);
    let mut levels = *x;
    let mut sum_lx = zero;
    let mut sum_ll = zero;
    for i in 0..N {
        levels[i] = nearest_level(s, s.mul(inv_scale, x[i]), [-n, n - 1.0]);
        sum_lx = s.add(sum_lx, s.mul(s.mul(w[i], x[i]), levels[i]));
        sum_ll = s.add(sum_ll, s.mul(s.mul(w[i], levels[i]), levels[i]));
    }
    for _sweep in 0..SWEEPS {
        let mut has_changed = false;
        for i in 0..N {
            let wx = s.mul(w[i], x[i]);
            // Round this weight at the scale that is best for all the others.
            let others_lx = s.sub(sum_lx, s.mul(wx, levels[i]));
            let others_ll = s.sub(sum_ll, s.mul(s.mul(w[i], levels[i]), levels[i]));
            let candidate = nearest_level(s, s.div(s.mul(x[i], others_ll), others_lx), [-n, n - 1.0]);
            let change = s.select(s.less(zero, others_lx), s.abs(s.sub(candidate, levels[i])), zero);
            // Most steps change no lane's level. With this branch, the CPU can start the next step without waiting for
            // this one.
            if !s.any(s.less(zero, change)) {
                continue;
            }
            let new_lx = s.add(others_lx, s.mul(wx, candidate));
            let new_ll = s.add(others_ll, s.mul(s.mul(w[i], candidate), candidate));
            let is_allowed = s.less(zero, s.min(change, new_ll));
            // NaN makes the comparison false in the lanes that must not change.
            let new_score = s.select(is_allowed, s.mul(s.mul(new_lx, new_lx), sum_ll), s.splat(f32::NAN));
            let is_better = s.less(s.mul(s.mul(sum_lx, sum_lx), new_ll), new_score);
            levels[i] = s.select(is_better, candidate, levels[i]);
            sum_lx = s.select(is_better, new_lx, sum_lx);
            sum_ll = s.select(is_better, new_ll, sum_ll);
            has_changed |= s.any(is_better);
        }
        if !has_changed {
            break;
        }
    }
    let scale = s.select(s.less(zero, sum_ll), s.div(sum_lx, sum_ll), zero);
    Fits {
        scale: s.select(s.less(s.abs(peak), s.splat(NEGLIGIBLE)), zero, scale),
        ..Fits::zero(s)
    }
}
