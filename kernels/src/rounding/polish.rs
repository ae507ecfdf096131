//! Rounds a group once, and then changes one level at a time for as long as that lowers the error.

use super::numbers::{NEGLIGIBLE, nearest, peak};
use super::search::Fit;

pub(super) const SWEEPS: usize = 5;

/// For levels from −n to n − 1, which it leaves in `levels`. Squared errors count `w` times.
pub(super) fn polish(x: &[f32], w: impl Fn(usize) -> f32, n: f32, levels: &mut [i8]) -> Fit {
    let peak = peak(x);
    if peak.abs() < NEGLIGIBLE {
        levels.fill(-n as i8);
        return Fit::default();
    }
    let round = |x: f32| nearest(x).clamp(-n as i32, n as i32 - 1) as i8;
    let along = |i: usize, level: i8| w(i) * x[i] * f32::from(level);
    let norm = |i: usize, level: i8| w(i) * f32::from(level) * f32::from(level);
    let mut p = 0.0;
    let mut q = 0.0;
    for (i, level) in levels.iter_mut().enumerate() {
        *level = round(-n / peak * x[i]);
        p += along(i, *level);
        q += norm(i, *level);
    }
    for _sweep in 0..SWEEPS {
        for (i, level) in levels.iter_mut().enumerate() {
            let others_p = p - along(i, *level);
            let others_q = q - norm(i, *level);
            let candidate = round(x[i] * others_q / others_p);
            let new_p = others_p + along(i, candidate);
            let new_q = others_q + norm(i, candidate);
            if others_p > 0.0 && candidate != *level && new_q > 0.0 && new_p * new_p * q > p * p * new_q {
                *level = candidate;
                p = new_p;
                q = new_q;
            }
        }
    }
    Fit {
        scale: if q > 0.0 { p / q } else { 0.0 },
        ..Fit::default()
    }
}
