//! Sums of outer products over tokens: the Hessian of a matrix's error, and how its inputs go with the drift.

use std::ops::Range;

use ggmill_kernels::{Isa, Panel, STRIP};

use crate::common::ranges::cut;
use crate::ops::{Pool, Rows};

/// Tokens that are packed at a time. Two panels of them fit the second-level cache.
const PACKED_TOKENS: usize = 1024;

/// The sum of the inputs' outer products.
pub(super) struct Hessian {
    /// Each strip of columns, down to the foot of its block on the diagonal.
    strips: Vec<Rows>,
    pub size: usize,
}

/// For each token, `wanted − present − bias`.
#[derive(Clone, Copy)]
pub(super) struct Gap<'a> {
    pub wanted: &'a Rows,
    pub present: &'a Rows,
    pub bias: Option<&'a [f32]>,
}

impl Gap<'_> {
    fn part(&self, tokens: Range<usize>, channels: Range<usize>) -> Rows {
        let mut part = Rows::scratch(tokens.len(), channels.len());
        for (gaps, token) in part.rows_mut().zip(tokens) {
            let pairs = self.wanted.row(token)[channels.clone()]
                .iter()
                .zip(&self.present.row(token)[channels.clone()]);
            gaps.iter_mut()
                .zip(pairs)
                .for_each(|(gap, (wanted, present))| *gap = wanted - present);
            if let Some(bias) = self.bias {
                gaps.iter_mut()
                    .zip(&bias[channels.clone()])
                    .for_each(|(gap, bias)| *gap -= bias);
            }
        }
        part
    }
}

impl Hessian {
    pub fn get(&self, a: usize, b: usize) -> f32 {
        let column = a.max(b);
        self.strips[column / STRIP].row(a.min(b))[column % STRIP]
    }

    pub fn diagonal(&self) -> Vec<f32> {
        (0..self.size).map(|index| self.get(index, index)).collect()
    }

    /// What raises the diagonal, so that what the samples happen to show is not trusted too far.
    pub fn damping(&self, strength: f32) -> Vec<f32> {
        let diagonal = self.diagonal();
        // The mean would let a few huge channels drown the rest.
        let median = *diagonal.clone().select_nth_unstable_by(self.size / 2, f32::total_cmp).1;
        let typical = median.max(1e-6 * Isa::best().largest_magnitude(&diagonal));
        diagonal
            .iter()
            .map(|x| {
                if typical.is_normal() {
                    strength * (x + typical) / 2.0
                } else {
                    1.0
                }
            })
            .collect()
    }
}

/// The Hessian; and for a gap, its outer products with the inputs, with a row for each of its channels. Each token counts
/// by the square of its weight.
pub(super) fn gather(pool: &Pool, inputs: &Rows, weights: &[f32], gap: Option<Gap>) -> (Hessian, Option<Rows>) {
    let isa = Isa::best();
    let size = inputs.width();
    let mut strips = Vec::from_iter(cut(0..size, STRIP).map(|columns| Rows::zeros(columns.end, columns.len())));
    let mut cross = gap.map(|gap| Rows::zeros(gap.wanted.width(), size));
    for tokens in cut(0..inputs.count(), PACKED_TOKENS) {
        let weights = &weights[tokens.clone()];
        let pack = |columns| isa.pack_columns(inputs.view().part(tokens.clone(), columns), weights);
        let panels: Vec<Panel> = pool.map(cut(0..size, STRIP), pack);
        // The longest first, so that no thread is left with one at the end.
        pool.for_each(strips.iter_mut().zip(&panels).rev(), |(strip, right)| {
            for ((_, _, block), left) in strip.view_mut().tiles(STRIP, STRIP).zip(&panels) {
                isa.multiply_add_panels(left, right, block);
            }
        });
        let Some((gap, cross)) = gap.zip(cross.as_mut()) else {
            continue;
        };
        pool.for_each(cross.view_mut().tiles(STRIP, size), |(first, _, band)| {
            let left = isa.pack_columns(gap.part(tokens.clone(), first..first + band.rows()).view(), weights);
            for ((_, _, block), right) in band.tiles(STRIP, STRIP).zip(&panels) {
                isa.multiply_add_panels(&left, right, block);
            }
        });
    }
    (Hessian { strips, size }, cross)
}
