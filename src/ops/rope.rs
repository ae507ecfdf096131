//! Rotary position embedding (RoPE; Su et al., arXiv 2104.09864), with linear or YaRN (arXiv 2309.00071) scaling.
//!
//! RoPE rotates pair `i` of a query's or key's dimensions by the angle `position · base^(−2i / dims)`. The engine
//! builds one [`RopeTable`] for a batch, and every layer with the same RoPE settings applies it to its heads.

use std::ops::Range;

use super::Rows;
use crate::arch::{Rope, RopePairs, Yarn};

/// One sequence's tokens in a batch, as far as RoPE needs to know them.
pub(crate) struct RopeSequence<'a> {
    pub positions: Range<usize>,
    /// The model's frequency factors, such as its `rope_freqs` tensor. Each pair's angle is divided by its factor.
    pub freq_factors: Option<&'a [f32]>,
}

/// The cosines and sines of the rotation angles for every token of a batch.
pub(crate) struct RopeTable {
    /// The settings that the table was computed for.
    pub rope: Rope,
    /// For each token, the cosines of all pairs and then their sines. `[tokens, rotated dimensions]`
    cos_sin: Rows,
}

impl RopeTable {
    /// Computes the table for the tokens of `sequences`, one sequence after another.
    pub fn new(rope: Rope, sequences: &[RopeSequence]) -> Self {
        let pairs = rope.dims / 2;
        let freq_scales: Vec<f32> = (0..pairs).map(|pair| freq_scale(rope, pair)).collect();
        let magnitude = match rope.yarn {
            Some(_) => rope.attention_factor * Yarn::magnitude(rope.factor, 1.0),
            None => rope.attention_factor,
        };
        let theta_ratio = rope.base.powf(-2.0 / rope.dims as f32);

        let tokens = sequences.iter().map(|sequence| sequence.positions.len()).sum();
        let mut cos_sin = Rows::scratch(tokens, rope.dims);
        let mut rows = cos_sin.rows_mut();
        for sequence in sequences {
            let freq_factors = match sequence.freq_factors {
                Some(factors) if rope.uses_divisors => factors,
                _ => &[],
            };
            for (position, row) in sequence.positions.clone().zip(&mut rows) {
                // The powers of the base come from repeated multiplication, so that far positions round as they do in
                // llama.cpp.
                let mut theta = position as f32;
                for (pair, freq_scale) in freq_scales.iter().enumerate() {
                    let scale = freq_scale / freq_factors.get(pair).unwrap_or(&1.0);
                    let (sin, cos) = (theta * scale).sin_cos();
                    row[pair] = cos * magnitude;
                    row[pairs + pair] = sin * magnitude;
                    theta *= theta_ratio;
                }
            }
        }
        Self { rope, cos_sin }
    }

    /// Rotates one query or key head of the token in row `token` of the batch. Dimensions beyond `rope.dims` are left
    /// as they are.
    pub fn rotate(&self, token: usize, pairing: RopePairs, head: &mut [f32]) {
        self.rotate_in_direction(1.0, token, pairing, head);
    }

    /// Applies the transpose of [`Self::rotate`], which takes a gradient back through it.
    pub fn rotate_back(&self, token: usize, pairing: RopePairs, head: &mut [f32]) {
        self.rotate_in_direction(-1.0, token, pairing, head);
    }

    /// Rotates by each angle times `direction`, which is 1 or −1.
    #[inline(always)]
    fn rotate_in_direction(&self, direction: f32, token: usize, pairing: RopePairs, head: &mut [f32]) {
        let (cosines, sines) = self.cos_sin.row(token).split_at(self.rope.dims / 2);
        let angles = cosines.iter().zip(sines);
        match pairing {
            // Dimension 2i is paired with 2i + 1, which is llama.cpp's normal mode.
            RopePairs::Adjacent => {
                for ([x, y], (&cos, &sin)) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                    rotate_pair(x, y, cos, direction * sin);
                }
            }
            // Dimension i is paired with i + dims/2, which is llama.cpp's NeoX mode.
            RopePairs::Halves => {
                let (first_half, second_half) = head.split_at_mut(cosines.len());
                for ((x, y), (&cos, &sin)) in first_half.iter_mut().zip(second_half).zip(angles) {
                    rotate_pair(x, y, cos, direction * sin);
                }
            }
        }
    }
}

#[inline]
fn rotate_pair(x: &mut f32, y: &mut f32, cos: f32, sin: f32) {
    (*x, *y) = (*x * cos - *y * sin, *x * sin + *y * cos);
}

/// Returns the factor by which context extension multiplies the angle of `pair`. Linear scaling slows all pairs alike,
/// while YaRN leaves the high-frequency pairs alone.
fn freq_scale(rope: Rope, pair: usize) -> f32 {
    match rope.yarn {
        Some(yarn) => Yarn::scaling(yarn.ramp(rope.dims, rope.base, true), rope.factor, pair),
        None => 1.0 / rope.factor,
    }
}
