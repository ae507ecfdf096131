//! Rotary position embedding.

use std::f32::consts::TAU;

use super::Rows;
use crate::arch::{Rope, RopePairs};

/// For each token, the cosines of its pairs' angles and then their sines.
pub(crate) struct Angles {
    pub rope: Rope,
    table: Rows,
}

impl Angles {
    pub fn new(rope: Rope, divisors: Option<&[f32]>, positions: &[usize]) -> Self {
        let pairs = rope.dims / 2;
        let divisors = divisors.filter(|_| rope.uses_divisors);
        let slowdown =
            |pair: usize| scaling(rope, pair) / divisors.and_then(|divisors| divisors.get(pair)).unwrap_or(&1.0);
        let slowdowns: Vec<f32> = (0..pairs).map(slowdown).collect();
        let magnitude = if rope.yarn.is_some() && rope.factor > 1.0 {
            1.0 + 0.1 * rope.factor.ln()
        } else {
            1.0
        };
        let ratio = rope.base.powf(-2.0 / rope.dims as f32);

        let mut table = Rows::scratch(positions.len(), rope.dims);
        for (row, &position) in table.rows_mut().zip(positions) {
            // Powers by repeated multiplication, so that far positions round as they do in llama.cpp.
            let mut angle = position as f32;
            for (pair, slowdown) in slowdowns.iter().enumerate() {
                let (sin, cos) = (angle * slowdown).sin_cos();
                row[pair] = cos * magnitude;
                row[pairs + pair] = sin * magnitude;
                angle *= ratio;
            }
        }
        Self { rope, table }
    }

    /// Turns one head of token number `token`.
    pub fn turn(&self, token: usize, pairing: RopePairs, head: &mut [f32]) {
        let (cosines, sines) = self.table.row(token).split_at(self.rope.dims / 2);
        let turn =
            |u: &mut f32, w: &mut f32, (cos, sin): (&f32, &f32)| (*u, *w) = (*u * cos - *w * sin, *u * sin + *w * cos);
        let angles = cosines.iter().zip(sines);
        match pairing {
            RopePairs::Adjacent => head
                .as_chunks_mut()
                .0
                .iter_mut()
                .zip(angles)
                .for_each(|([u, w], angle)| turn(u, w, angle)),
            RopePairs::Halves => {
                let (first, second) = head.split_at_mut(cosines.len());
                first
                    .iter_mut()
                    .zip(second)
                    .zip(angles)
                    .for_each(|((u, w), angle)| turn(u, w, angle));
            }
        }
    }
}

/// What context extension multiplies a pair's angle by. YaRN leaves the pairs that turn often alone.
fn scaling(rope: Rope, pair: usize) -> f32 {
    let Some(yarn) = rope.yarn else {
        return 1.0 / rope.factor;
    };
    let pair_that_turns =
        |times: f32| rope.dims as f32 * (yarn.original_context as f32 / (TAU * times)).ln() / (2.0 * rope.base.ln());
    let low = pair_that_turns(32.0).floor().max(0.0);
    let high = pair_that_turns(1.0).ceil().min(rope.dims as f32 - 1.0);
    let slowed = ((pair as f32 - low) / (high - low).max(0.001)).clamp(0.0, 1.0);
    1.0 - slowed + slowed / rope.factor
}
