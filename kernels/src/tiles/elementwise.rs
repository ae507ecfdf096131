//! Norms, activations and softmax over one row.

use super::float::STRIP;
use crate::isa::{Isa, MAX_LANES, Simd, with_simd};
use crate::rounding::numbers::largest_bits;

/// In generation, a cache in bytes streams from memory, and is fetched this far ahead.
const WIDEN_AHEAD: usize = 2048;

/// A row cut into vectors. The last is filled up with `filler`.
#[inline(always)]
fn load_part<S: Simd>(s: S, row: &[f32], at: usize, filler: f32) -> S::F {
    if at + S::LANES <= row.len() {
        return s.load(&row[at..]);
    }
    let mut lanes = [filler; MAX_LANES];
    lanes[..row.len() - at].copy_from_slice(&row[at..]);
    s.load(&lanes)
}

#[inline(always)]
fn store_part<S: Simd>(s: S, vector: S::F, row: &mut [f32], at: usize) {
    match row.len() - at {
        left if left >= S::LANES => s.store(vector, &mut row[at..]),
        left => row[at..].copy_from_slice(&s.lanes(vector)[..left]),
    }
}

/// eˣ to about one part in 10⁷. Exactly 0 below −87, and finite however large x is. NaN stays NaN.
#[inline(always)]
fn exp<S: Simd>(s: S, x: S::F) -> S::F {
    // x = n·ln 2 + r. Ln 2 comes in two parts, so that n times the first is exact.
    let clamped = s.max(s.splat(-87.0), s.min(s.splat(88.0), x));
    let shifter = s.splat(12_582_912.0 + 127.0);
    let biased = s.mul_add(clamped, s.splat(std::f32::consts::LOG2_E), shifter);
    let n = s.sub(biased, shifter);
    let r = s.mul_add(
        n,
        s.splat(2.121_944_4e-4),
        s.mul_add(n, s.splat(-355.0 / 512.0), clamped),
    );
    let mut series = s.splat(1.0 / 720.0);
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = s.mul_add(series, r, s.splat(coefficient));
    }
    let two_to_n = s.as_float(s.shift_left(s.to_bits(biased), 23));
    s.select(s.less(x, s.splat(-87.0)), s.splat(0.0), s.mul(series, two_to_n))
}

#[inline(always)]
fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sum = s.splat(0.0);
    for at in (0..a.len()).step_by(S::LANES) {
        sum = s.mul_add(load_part(s, a, at, 0.0), load_part(s, b, at, 0.0), sum);
    }
    s.sum(sum)
}

impl Isa {
    pub fn dot(self, a: &[f32], b: &[f32]) -> f32 {
        assert_eq!(a.len(), b.len());
        with_simd!(self, |s| dot(s, a, b))
    }

    /// `x = weight ⊙ x / sqrt(mean(x²) + epsilon)`
    pub fn rms_norm(self, x: &mut [f32], weight: &[f32], epsilon: f32) {
        assert_eq!(x.len(), weight.len());
        with_simd!(self, |s| {
            let gain = 1.0 / (dot(s, x, x) / x.len() as f32 + epsilon).sqrt();
            for (x, weight) in x.iter_mut().zip(weight) {
                *x = *x * gain * weight;
            }
        })
    }

    /// `gate = gate·sigmoid(linear·gate + cubic·gate³) ⊙ up`, which is the form of both SiLU and GELU.
    pub fn gate(self, [linear, cubic]: [f32; 2], gate: &mut [f32], up: &[f32]) {
        #[inline(always)]
        fn apply<S: Simd>(s: S, linear: f32, cubic: f32, gate: &mut [f32], up: &[f32]) {
            for at in (0..gate.len()).step_by(S::LANES) {
                let z = load_part(s, gate, at, 0.0);
                let negated = s.mul(z, s.mul_add(s.mul(z, s.splat(-cubic)), z, s.splat(-linear)));
                let activated = s.div(z, s.add(s.splat(1.0), exp(s, negated)));
                store_part(s, s.mul(activated, load_part(s, up, at, 0.0)), gate, at);
            }
        }
        assert_eq!(gate.len(), up.len());
        with_simd!(self, |s| apply(s, linear, cubic, gate, up))
    }

    /// Each run of 32 `codes` times the next of `scales`.
    pub fn widen_by_blocks(self, codes: &[i8], scales: &[f32], out: &mut [f32]) {
        with_simd!(self, |s| {
            let blocks = codes.as_chunks::<32>().0.iter().zip(scales);
            for (out, (codes, scale)) in out.as_chunks_mut::<32>().0.iter_mut().zip(blocks) {
                s.prefetch(codes.as_ptr().wrapping_add(WIDEN_AHEAD).cast());
                for (out, &code) in out.iter_mut().zip(codes) {
                    *out = f32::from(code) * scale;
                }
            }
        })
    }

    /// For rows of [`STRIP`] numbers: each 32 rows of `codes` times the next row of `scales`.
    pub fn widen_by_columns(self, codes: &[i8], scales: &[f32], out: &mut [f32]) {
        with_simd!(self, |s| {
            let rows = out
                .as_chunks_mut::<STRIP>()
                .0
                .iter_mut()
                .zip(codes.as_chunks::<STRIP>().0);
            for (row, (out, codes)) in rows.enumerate() {
                s.prefetch(codes.as_ptr().wrapping_add(WIDEN_AHEAD).cast());
                let scales = &scales.as_chunks::<STRIP>().0[row / 32];
                for column in 0..STRIP {
                    out[column] = f32::from(codes[column]) * scales[column];
                }
            }
        })
    }

    /// The largest magnitude; NaN if there is one.
    pub fn largest_magnitude(self, values: &[f32]) -> f32 {
        with_simd!(self, |_s| f32::from_bits(largest_bits(values)))
    }

    /// The greatest of `x` and `floor`.
    pub fn max(self, x: &[f32], floor: f32) -> f32 {
        #[inline(always)]
        fn find<S: Simd>(s: S, x: &[f32], floor: f32) -> f32 {
            let mut max = s.splat(floor);
            for at in (0..x.len()).step_by(S::LANES) {
                max = s.max(load_part(s, x, at, floor), max);
            }
            s.reduce(max, |a, b| if a > b { a } else { b })
        }
        with_simd!(self, |s| find(s, x, floor))
    }

    /// `x = exp(x − shift)`. Returns the sum.
    pub fn exponentiate(self, x: &mut [f32], shift: f32) -> f32 {
        #[inline(always)]
        fn apply<S: Simd>(s: S, x: &mut [f32], shift: f32) -> f32 {
            let mut sum = s.splat(0.0);
            for at in (0..x.len()).step_by(S::LANES) {
                let power = exp(s, s.sub(load_part(s, x, at, f32::NEG_INFINITY), s.splat(shift)));
                store_part(s, power, x, at);
                sum = s.add(sum, power);
            }
            s.sum(sum)
        }
        with_simd!(self, |s| apply(s, x, shift))
    }
}
