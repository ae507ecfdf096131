//! Small steps of rounding, each done exactly as llama-quantize does it.

/// A group whose largest magnitude is below this is treated as all zero.
pub(crate) const NEGLIGIBLE: f32 = 1e-15;

/// The value of largest magnitude, with its sign. The earliest wins a tie, and all zeros give +0.
pub(crate) fn peak(x: &[f32]) -> f32 {
    x.iter()
        .fold(0.0f32, |peak, &x| if x.abs() > peak.abs() { x } else { peak })
}

/// The least and the greatest value. The earliest wins a tie, which decides the sign of a zero.
pub(crate) fn extremes(x: &[f32]) -> (f32, f32) {
    x.iter().fold((x[0], x[0]), |(min, max), &x| {
        (if x < min { x } else { min }, if x > max { x } else { max })
    })
}

#[inline(always)]
pub(crate) fn mean_square(x: &[f32]) -> f32 {
    x.iter().fold(0.0, |sum, x| sum + x * x) / x.len() as f32
}

/// `f32::clamp` without its checks, in the form that compiles to two vector instructions.
#[inline(always)]
pub(crate) fn clamp(x: f32, low: f32, high: f32) -> f32 {
    let x = if x > low { x } else { low };
    if x < high { x } else { high }
}

/// 1.5·2²³. Adding it leaves a number's nearest integer in the mantissa, 2²² above zero.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// The nearest integer, ties to even, for magnitudes below 2²². It is read from the mantissa, which unlike
/// a cast compiles to vector code. NaN gives 0, and infinity a multiple of 256 below zero.
#[inline(always)]
pub(crate) fn nearest(x: f32) -> i32 {
    ((x + ROUNDER).to_bits() & 0x7f_ffff) as i32 - 0x40_0000
}

/// 1/d, or 0 where d is 0. `None` where d is so small that 1/d overflows: its f16 form is then 0, and the codes mean
/// nothing.
#[inline(always)]
pub(crate) fn reciprocal(d: f32) -> Option<f32> {
    if d == 0.0 {
        Some(0.0)
    } else {
        Some(1.0 / d).filter(|r| r.is_finite())
    }
}

/// How much each value's error counts under an importance matrix: its column's importance, and more where the value is
/// large. `spread` times the mean square of each `run` values keeps the small ones from counting for nothing.
#[inline(always)]
pub(crate) fn error_weights(values: &[f32], importance: &[f32], run: usize, spread: f32) -> Vec<f32> {
    let mut weights = Vec::with_capacity(values.len());
    for (x, importance) in values.chunks_exact(run).zip(importance.chunks_exact(run).cycle()) {
        let floor = spread * mean_square(x);
        weights.extend(
            x.iter()
                .zip(importance)
                .map(|(x, importance)| importance * (floor + x * x).sqrt()),
        );
    }
    weights
}

/// The sum of each of the `N` groups of the block that `weights` start with.
#[inline(always)]
pub(crate) fn totals<const N: usize>(weights: &[f32]) -> [f32; N] {
    std::array::from_fn(|group| weights[group * 256 / N..][..256 / N].iter().sum())
}

/// The bits of the largest magnitude. They order as magnitudes do, with NaN above all, and a maximum of integers
/// compiles to vector code.
#[inline(always)]
pub(crate) fn largest_bits(values: &[f32]) -> u32 {
    values.iter().fold(0, |largest, x| x.abs().to_bits().max(largest))
}
