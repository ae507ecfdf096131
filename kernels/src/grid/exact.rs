//! Finds the grid that weights already lie on, as after quantization-aware training.

use half::{bf16, f16};

use super::{Grid, Levels, ScaleStorage, Spacing};
use crate::block::Codes;
use crate::rounding::numbers::peak;

/// How far a weight may lie from its level, for each unit of that level: two roundings to BF16.
const RELATIVE_TOLERANCE: f32 = 1.0 / 128.0;
/// And in any case, in steps of the grid. By chance, 32 weights never all come this close.
const MAX_MISS: f32 = 0.125;
/// Weights in BF16 fix their scale only to within this many of F16's steps.
const NEIGHBOURS: u16 = 4;

impl Grid {
    /// The levels of a format whose blocks are one scale times whole numbers.
    fn whole_levels(&self) -> Option<[f32; 2]> {
        match (self.levels, self.spacing, self.storage) {
            (Levels::Even(low, high), Spacing::Symmetric { .. }, ScaleStorage::F16) => Some([low, high]),
            _ => None,
        }
    }

    /// The block that holds `values` exactly, but for their rounding to 16 bits. `None` if there is no such block, or if
    /// the format has minimums, uneven levels or several groups.
    pub fn find_exact(&self, values: &[f32]) -> Option<Codes> {
        let [low, high] = self.whole_levels()?;
        let values: &[f32; 32] = values.try_into().ok()?;
        let peak = peak(values);
        let mut best: Option<((bool, f32), f16, [f32; 32])> = None;
        for peak_level in (low as i32..0).chain(1..=high as i32) {
            let gain = peak_level as f32 / peak;
            let is_near = |x: f32| {
                let level = x.round_ties_even();
                (low..=high).contains(&level) && (x - level).abs() <= (RELATIVE_TOLERANCE * level.abs()).min(MAX_MISS)
            };
            if !values.iter().all(|value| is_near(value * gain)) {
                continue;
            }
            let levels = values.map(|value| (value * gain).round_ties_even());
            let dot = |a: &[f32; 32]| a.iter().zip(levels).map(|(a, level)| a * level).sum::<f32>();
            let nearest = f16::from_f32(dot(values) / dot(&levels)).to_bits();
            for scale in (nearest.saturating_sub(NEIGHBOURS)..=nearest.saturating_add(NEIGHBOURS)).map(f16::from_bits) {
                let misfit = misfit(values, &levels, scale.to_f32());
                if scale.is_finite() && best.is_none_or(|(least, ..)| misfit < least) {
                    best = Some((misfit, scale, levels));
                }
            }
        }
        let (_, d, levels) = best.filter(|((_, error), ..)| error.sqrt() <= 4.0 * RELATIVE_TOLERANCE * peak.abs())?;
        let mut codes = Codes { d, ..Codes::default() };
        codes.levels[..32].copy_from_slice(&levels.map(|level| level as i8));
        Some(codes)
    }
}

/// Whether the grid fails to give `values` back in either 16-bit type, and the squared error.
fn misfit(values: &[f32; 32], levels: &[f32; 32], scale: f32) -> (bool, f32) {
    let pairs = || values.iter().zip(levels).map(|(&value, level)| (value, level * scale));
    let error: f32 = pairs().map(|(value, held)| (value - held).powi(2)).sum();
    let gives_back = error == 0.0
        || pairs().all(|(value, held)| f16::from_f32(held).to_f32() == value)
        || pairs().all(|(value, held)| bf16::from_f32(held).to_f32() == value);
    (!gives_back, error)
}
