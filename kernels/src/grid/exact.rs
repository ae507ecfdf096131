//! Recovers the scale and the integer levels of weights that are already quantized, as after quantization-aware
//! training.
//!
//! Such a checkpoint holds `scale·level` for each weight, rounded to F16 or BF16. The usual encoder may choose another
//! scale and so round the weights a second time. The writer therefore first asks [`Grid::find_exact`] for a block that
//! holds them as they are. That works for Q4_0, Q5_0 and Q8_0.

use half::{bf16, f16};

use super::{Grid, Levels, ScaleStorage, Spacing};
use crate::block::Codes;
use crate::rounding::numbers::peak;

/// How far a weight may lie from its level, relative to that level. It allows for two roundings to BF16.
const RELATIVE_TOLERANCE: f32 = 1.0 / 128.0;
/// How far a weight may lie from its level at most, as a share of the distance between levels. 32 weights never all
/// come this close by chance.
const MAX_DISTANCE: f32 = 0.125;
/// How many f16 values are tried on each side of the fitted scale. Weights in BF16 fix their scale no better than that.
const NEIGHBOURS: u16 = 4;

/// How badly a scale and its levels represent a block's values. Less is better, and the first field counts first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Misfit {
    /// Whether the dequantized values differ from the given ones, even when they are rounded to F16 or to BF16.
    is_inexact: bool,
    squared_error: f32,
}

/// A scale and levels that may be the ones that a block's values were made from.
#[derive(Clone, Copy)]
struct Candidate {
    misfit: Misfit,
    scale: f16,
    levels: [f32; 32],
}

impl Grid {
    /// Returns the lowest and the highest level, if the format's blocks are one f16 scale times consecutive integers.
    fn integer_level_range(&self) -> Option<[f32; 2]> {
        match (self.levels, self.spacing, self.storage) {
            (Levels::Uniform(low, high), Spacing::Symmetric { .. }, ScaleStorage::F16) => Some([low, high]),
            _ => None,
        }
    }

    /// Returns the block that holds `values` exactly, apart from their rounding to 16 bits. It returns `None` if there
    /// is no such block, or if the format has minimums, uneven levels or sub-blocks.
    pub fn find_exact(&self, values: &[f32]) -> Option<Codes> {
        let [low, high] = self.integer_level_range()?;
        let values: &[f32; 32] = values.try_into().ok()?;
        let peak = peak(values);
        let mut best: Option<Candidate> = None;
        // The value of largest magnitude may have any level but 0, and each choice implies a scale.
        for peak_level in (low as i32..0).chain(1..=high as i32) {
            let inv_scale = peak_level as f32 / peak;
            let is_near = |x: f32| {
                let level = x.round_ties_even();
                (low..=high).contains(&level)
                    && (x - level).abs() <= (RELATIVE_TOLERANCE * level.abs()).min(MAX_DISTANCE)
            };
            if !values.iter().all(|value| is_near(value * inv_scale)) {
                continue;
            }
            let levels = values.map(|value| (value * inv_scale).round_ties_even());
            // Fit the scale to these levels by least squares, and try the f16 values around it.
            let dot = |a: &[f32; 32]| a.iter().zip(levels).map(|(a, level)| a * level).sum::<f32>();
            let nearest = f16::from_f32(dot(values) / dot(&levels)).to_bits();
            for scale in (nearest.saturating_sub(NEIGHBOURS)..=nearest.saturating_add(NEIGHBOURS)).map(f16::from_bits) {
                let misfit = misfit(values, &levels, scale.to_f32());
                if scale.is_finite() && best.is_none_or(|best| misfit < best.misfit) {
                    best = Some(Candidate { misfit, scale, levels });
                }
            }
        }
        let best = best?;
        let is_close = best.misfit.squared_error.sqrt() <= 4.0 * RELATIVE_TOLERANCE * peak.abs();
        if !is_close {
            return None;
        }
        let mut codes = Codes {
            d: best.scale,
            ..Codes::default()
        };
        codes.levels[..32].copy_from_slice(&best.levels.map(|level| level as i8));
        Some(codes)
    }
}

/// Measures how badly `scale·levels` represents `values`.
fn misfit(values: &[f32; 32], levels: &[f32; 32], scale: f32) -> Misfit {
    let pairs = || values.iter().zip(levels).map(|(&value, level)| (value, level * scale));
    let error: f32 = pairs().map(|(value, dequantized)| (value - dequantized).powi(2)).sum();
    let is_exact = error == 0.0
        || pairs().all(|(value, dequantized)| f16::from_f32(dequantized).to_f32() == value)
        || pairs().all(|(value, dequantized)| bf16::from_f32(dequantized).to_f32() == value);
    Misfit {
        is_inexact: !is_exact,
        squared_error: error,
    }
}
