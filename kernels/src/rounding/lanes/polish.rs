//! Polishing, with a group in each lane.

use super::search::{Fits, nearest_level, peak};
use crate::isa::Simd;
use crate::rounding::numbers::NEGLIGIBLE;
use crate::rounding::polish::SWEEPS;

#[inline(always)]
pub(super) fn polish<S: Simd, const N: usize>(s: S, x: &[S::F; N], w: &[S::F; N], n: f32) -> Fits<S> {
    let zero = s.splat(0.0);
    let peak = peak(s, x);
    let gain = s.div(s.splat(-n), peak);
    let mut levels = *x;
    let mut p = zero;
    let mut q = zero;
    for i in 0..N {
        levels[i] = nearest_level(s, s.mul(gain, x[i]), [-n, n - 1.0]);
        p = s.add(p, s.mul(s.mul(w[i], x[i]), levels[i]));
        q = s.add(q, s.mul(s.mul(w[i], levels[i]), levels[i]));
    }
    for _sweep in 0..SWEEPS {
        let mut has_changed = false;
        for i in 0..N {
            let wx = s.mul(w[i], x[i]);
            let others_p = s.sub(p, s.mul(wx, levels[i]));
            let others_q = s.sub(q, s.mul(s.mul(w[i], levels[i]), levels[i]));
            let candidate = nearest_level(s, s.div(s.mul(x[i], others_q), others_p), [-n, n - 1.0]);
            let change = s.select(s.less(zero, others_p), s.abs(s.sub(candidate, levels[i])), zero);
            // Most steps change nothing, and with this branch the next need not wait for them.
            if !s.any(s.less(zero, change)) {
                continue;
            }
            let new_p = s.add(others_p, s.mul(wx, candidate));
            let new_q = s.add(others_q, s.mul(s.mul(w[i], candidate), candidate));
            let is_allowed = s.less(zero, s.min(change, new_q));
            let merit = s.select(is_allowed, s.mul(s.mul(new_p, new_p), q), s.splat(f32::NAN));
            let is_better = s.less(s.mul(s.mul(p, p), new_q), merit);
            levels[i] = s.select(is_better, candidate, levels[i]);
            p = s.select(is_better, new_p, p);
            q = s.select(is_better, new_q, q);
            has_changed |= s.any(is_better);
        }
        if !has_changed {
            break;
        }
    }
    let scale = s.select(s.less(zero, q), s.div(p, q), zero);
    Fits {
        scale: s.select(s.less(s.abs(peak), s.splat(NEGLIGIBLE)), zero, scale),
        ..Fits::zero(s)
    }
}
