//! Rotary position embedding.

use std::ops::Range;

use super::Rows;
use crate::arch::{Rope, RopePairs, Yarn};

/// For each token, the cosines of its pairs' angles and then their sines.
pub(crate) struct Angles {
    pub rope: Rope,
    table: Rows,
}

impl Angles {
    /// `sequences` has the positions of each, and its divisors of the angles.
    pub fn new(rope: Rope, sequences: &[(Range<usize>, Option<&[f32]>)]) -> Self {
        let pairs = rope.dims / 2;
        let scalings = Vec::from_iter((0..pairs).map(|pair| scaling(rope, pair)));
        let magnitude = rope.attention_factor * rope.yarn.map_or(1.0, |_| Yarn::magnitude(rope.factor, 1.0));
        let ratio = rope.base.powf(-2.0 / rope.dims as f32);

        let tokens = sequences.iter().flat_map(|(positions, divisors)| {
            let divisors = divisors.filter(|_| rope.uses_divisors).unwrap_or_default();
            positions.clone().map(move |position| (position, divisors))
        });
        let mut table = Rows::scratch(tokens.clone().count(), rope.dims);
        for (row, (position, divisors)) in table.rows_mut().zip(tokens) {
            // Powers by repeated multiplication, so that far positions round as they do in llama.cpp.
            let mut angle = position as f32;
            for (pair, scaling) in scalings.iter().enumerate() {
                let slowdown = scaling / divisors.get(pair).unwrap_or(&1.0);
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
    Yarn::scaling(yarn.ramp(rope.dims, rope.base, true), rope.factor, pair)
}
