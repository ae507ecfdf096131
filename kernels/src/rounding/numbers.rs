//! Small numeric steps that the encoders share, each done exactly as llama-quantize does it.
//!
//! Ties, signs of zero and the order of sums all reach the output bytes, so none of these may be replaced by a function
//! that is only mathematically equal.

/// A group whose largest magnitude is below this is treated as all zero.
pub(crate) const NEGLIGIBLE: f32 = 1e-15;

/// Returns the value of largest magnitude, with its sign. The earliest wins a tie, and all zeros give +0.
pub(crate) fn peak(x: &[f32]) -> f32 {
    x.iter()
        .fold(0.0f32, |peak, &x| if x.abs() > peak.abs() { x } else { peak })
}

/// Returns the least and the greatest value. The earliest wins a tie, which decides the sign of a zero.
pub(crate) fn extremes(x: &[f32]) -> (f32, f32) {
    x.iter().fold((x[0], x[0]), |(min, max), &x| {
        (if x < min { x } else { min }, if x > max { x } else { max })
    })
}

/// Returns the mean of the squares, summed from first to last.
#[inline(always)]
pub(crate) fn mean_square(x: &[f32]) -> f32 {
    x.iter().fold(0.0, |sum, x| sum + x * x) / x.len() as f32
}

/// Clamps `x` as `f32::clamp` does, but without its checks, in a form that compiles to two vector instructions.
#[inline(always)]
pub(crate) fn clamp(x: f32, low: f32, high: f32) -> f32 {
    let x = if x > low { x } else { low };
    if x < high { x } else { high }
}

/// The number 1.5·2²³. Adding it to a float leaves that float's nearest integer, plus 2²², in the mantissa.
pub(crate) const ROUNDING_MAGIC: f32 = 12_582_912.0;

/// Returns the nearest integer, with ties to even, for magnitudes below 2²², as ggml's `nearest_int` does.
///
/// The result is read from the mantissa, which unlike a cast compiles to vector code. NaN gives 0, and infinity gives a
/// negative multiple of 256.
#[inline(always)]
pub(crate) fn nearest(x: f32) -> i32 {
    ((x + ROUNDING_MAGIC).to_bits() & 0x7f_ffff) as i32 - 0x40_0000
}

/// Returns 1/d, or 0 if d is 0. It returns `None` if d is so small that 1/d overflows: d is then 0 as an f16, and the
/// block's codes mean nothing.
#[inline(always)]
pub(crate) fn reciprocal(d: f32) -> Option<f32> {
    if d == 0.0 {
        return Some(0.0);
    }
    let inverse = 1.0 / d;
    if inverse.is_finite() { Some(inverse) } else { None }
}

/// Returns the weight of each value's squared error under an importance matrix: `importance[column]·sqrt(σ² + x²)`.
///
/// σ² is `variance_factor` times the mean square of the `chunk_len` values that x is among. It keeps the errors of
/// small values from counting for nothing. `values` are whole rows, and `importance` has one entry for each column.
#[inline(always)]
pub(crate) fn error_weights(values: &[f32], importance: &[f32], chunk_len: usize, variance_factor: f32) -> Vec<f32> {
    let mut weights = Vec::with_capacity(values.len());
    for (x, importance) in values
        .chunks_exact(chunk_len)
        .zip(importance.chunks_exact(chunk_len).cycle())
    {
        let sigma2 = variance_factor * mean_square(x);
        weights.extend(
            x.iter()
                .zip(importance)
                .map(|(x, importance)| importance * (sigma2 + x * x).sqrt()),
        );
    }
    weights
}

/// Sums the error weights of each of the `N` sub-blocks in the first 256 of `weights`.
#[inline(always)]
pub(crate) fn group_totals<const N: usize>(weights: &[f32]) -> [f32; N] {
    std::array::from_fn(|group| weights[group * 256 / N..][..256 / N].iter().sum())
}

/// Returns the bits of the largest magnitude. As integers, the bits are ordered as the magnitudes are, with NaN above
/// all, and a maximum of integers compiles to vector code.
#[inline(always)]
pub(crate) fn largest_magnitude_bits(values: &[f32]) -> u32 {
    values.iter().fold(0, |largest, x| x.abs().to_bits().max(largest))
}
