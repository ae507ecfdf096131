//! Calibrates the matrices that share one input: gathers its statistics, corrects for drift, rescales, and rounds.

use std::ops::Range;

use super::beam::BeamSearch;
use super::cholesky::{Factor, times_transposed};
use super::feedback::ErrorFeedback;
use super::outer_products::OuterProducts;
use crate::common::error::Result;
use crate::common::ranges;
use crate::ops::{Pool, Rows};
use crate::write::{Planned, Staged};
use ggmill_kernels::{Grid, Isa};

/// Rows that are rounded together, times their beams: enough to share the reading of the feedback.
const TILE_BEAMS: usize = 96;
/// Tokens whose outer products are summed together.
const TILE_TOKENS: usize = 256;

// Chosen on SmolLM2-135M, with the built-in text as the judge. Nearby values do about as well.
const DAMPING: f32 = 0.04;
/// Drift is estimated from the same few tokens as everything else, and a full correction would fit their noise.
const DRIFT_DAMPING: f32 = 1.0;
const INPUT_DRIFT_SHARE: f32 = 0.85;
const OUTPUT_DRIFT_SHARE: f32 = 0.7;

/// One matrix of the output: a whole tensor, or one expert's part.
#[derive(Clone)]
pub(super) struct Matrix<'a> {
    /// In the plan.
    pub index: usize,
    pub tensor: &'a Planned,
    pub rows: Range<usize>,
}

/// `None` if calibration has no say in how the tensor is rounded.
pub(super) fn grid_for(tensor: &Planned) -> Option<Grid> {
    tensor.ty.encoder()?.grid.filter(|_| tensor.is_rounded())
}

impl Matrix<'_> {
    pub fn is_calibrated(&self) -> bool {
        grid_for(self.tensor).is_some()
    }

    fn tiles(&self, rows: usize) -> impl Iterator<Item = Range<usize>> {
        ranges::cut(self.rows.clone(), rows)
    }

    fn original(&self, rows: Range<usize>) -> Rows {
        Rows::from_values(self.tensor.origin.values(rows), self.tensor.origin.row_len())
    }

    pub fn put(&self, staged: &Staged, first_row: usize, bytes: &[u8]) -> Result<()> {
        staged.put(
            self.index,
            self.tensor.ty.bytes_for(first_row * self.tensor.origin.row_len()) as u64,
            bytes,
        )
    }
}

/// What the original model had at this point, toward which the matrices can steer back.
#[derive(Clone, Copy)]
pub(super) enum Drift<'a> {
    Unknown,
    /// Its inputs to these matrices.
    Inputs(&'a Rows),
    /// What the one matrix here should give, for the residual to be the original's again.
    Outputs(&'a Rows),
}

/// The inputs of some matrices in the model as quantized so far.
pub(super) struct Inputs<'a> {
    pub values: &'a Rows,
    /// How much each token's error matters.
    pub weights: &'a [f32],
    pub drift: Drift<'a>,
}

/// What is added to the original weights.
enum Correction {
    /// The weights times the transpose of this.
    Mixing(Rows),
    /// This.
    Direct(Rows),
}

/// Why matrices got only weighted rounding.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fallback {
    FewTokens,
    NoFactor,
}

pub(super) struct Fitter<'a> {
    pub pool: &'a Pool,
    pub staged: &'a Staged<'a>,
    pub beams: usize,
}

pub(super) struct Fitted {
    /// What the inputs must now be divided by.
    pub scales: Option<Vec<f32>>,
    pub fallback: Option<Fallback>,
}

/// The diagonal of `hessian`, raised so that what the samples happen to show is not trusted too far.
fn damped(hessian: &Rows, damping: f32) -> Vec<f32> {
    let diagonal = Vec::from_iter(hessian.rows().enumerate().map(|(index, row)| row[index]));
    // The mean would let a few huge channels drown the rest.
    let mut sorted = diagonal.clone();
    let typical = sorted
        .select_nth_unstable_by(diagonal.len() / 2, f32::total_cmp)
        .1
        .max(1e-6 * Isa::best().largest_magnitude(&diagonal));
    diagonal
        .iter()
        .map(|&x| {
            if typical.is_normal() {
                x + damping * (x / 4.0 + typical)
            } else {
                1.0
            }
        })
        .collect()
}

impl Fitter<'_> {
    /// The Hessian, and the sum of the inputs' outer products with what has drifted (inputs × drift).
    fn gather(&self, inputs: &Inputs, drift: Drift, columns: usize) -> (Rows, Option<Rows>) {
        let mut hessian = OuterProducts::symmetric(columns);
        let mut cross = match drift {
            Drift::Unknown => None,
            Drift::Inputs(other) | Drift::Outputs(other) => Some((other, OuterProducts::new(columns, other.width()))),
        };
        for tokens in ranges::cut(0..inputs.values.count(), TILE_TOKENS) {
            let values = inputs.values.select(tokens.clone());
            let weights = &inputs.weights[tokens.clone()];
            let mut weighted = values.transposed();
            weighted.update(self.pool, |_, row| {
                row.iter_mut()
                    .zip(weights)
                    .for_each(|(x, weight)| *x *= weight * weight)
            });
            hessian.add(self.pool, &weighted, &values);
            if let Some((other, cross)) = &mut cross {
                cross.add(self.pool, &weighted, &other.select(tokens));
            }
        }
        (hessian.to_rows(), cross.map(|(_, cross)| cross.to_rows()))
    }

    /// A share of the ridge regression that would best undo the drift. `None` if it has no finite solution.
    fn correction(&self, drift: Drift, hessian: &Rows, cross: Rows, first: &Matrix) -> Option<Correction> {
        let diagonal = damped(hessian, DRIFT_DAMPING);
        let factor = Factor::new(self.pool, diagonal.len(), |a, b| {
            if a == b { diagonal[a] } else { hessian.row(a)[b] }
        })?;
        let subtract =
            |wanted: &mut [f32], got: &[f32]| wanted.iter_mut().zip(got).for_each(|(wanted, got)| *wanted -= got);
        let solve = |mut shortfall: Rows, share: f32| {
            factor.divide(self.pool, &mut shortfall);
            shortfall.scale(share);
            Isa::best()
                .largest_magnitude(&shortfall)
                .is_finite()
                .then_some(shortfall)
        };
        let mut shortfall = cross.transposed();
        drop(cross);
        if let Drift::Outputs(_) = drift {
            let tiles = shortfall.chunks_mut(144 * hessian.width()).zip(first.tiles(144));
            self.pool.for_each(tiles, |(wanted, rows)| {
                subtract(wanted, &times_transposed(first.original(rows).view(), hessian))
            });
            solve(shortfall, OUTPUT_DRIFT_SHARE).map(Correction::Direct)
        } else {
            subtract(&mut shortfall, hessian);
            solve(shortfall, INPUT_DRIFT_SHARE).map(|mixing| Correction::Mixing(mixing.transposed()))
        }
    }

    /// A column whose errors cost much, next to the size of its weights, is scaled up, and so gets more of its block's
    /// levels. The fourth root of the ratio of cost to mean square gives the least total cost. `channel` maps each
    /// column to the one whose scale it must share.
    fn scales(&self, matrices: &[Matrix], costs: &[f32], channel: &dyn Fn(usize) -> usize) -> Vec<f32> {
        let mut cost = vec![0.0; costs.len()];
        let mut power = vec![0.0; costs.len()];
        costs
            .iter()
            .enumerate()
            .for_each(|(column, x)| cost[channel(column)] += x);
        let mut squares = vec![0.0; costs.len()];
        for weights in matrices
            .iter()
            .flat_map(|matrix| matrix.tiles(256).map(|rows| matrix.original(rows)))
        {
            for row in weights.rows() {
                // Each row has scales of its own, so only its shape counts.
                let gain = 1.0 / Isa::best().dot(row, row).max(1e-30);
                squares.iter_mut().zip(row).for_each(|(sum, w)| *sum += w * w * gain);
            }
        }
        squares
            .iter()
            .enumerate()
            .for_each(|(column, x)| power[channel(column)] += x);
        let logs = Vec::from_iter(
            (0..costs.len())
                .map(channel)
                .map(|channel| 0.25 * cost[channel].ln() - 0.25 * power[channel].max(1e-12).ln()),
        );
        let centre = logs.iter().sum::<f32>() / logs.len() as f32;
        // Within these limits, the scales of a rescaled producer stay well inside F16's range.
        logs.iter()
            .map(|log| {
                if centre.is_finite() {
                    (log - centre).exp().clamp(1.0 / 8.0, 8.0)
                } else {
                    1.0
                }
            })
            .collect()
    }

    /// Rewrites those of `matrices` whose types are calibrated. With `channel`, their columns may be rescaled.
    pub fn fit(
        &self,
        matrices: &[Matrix],
        inputs: &Inputs,
        channel: Option<&dyn Fn(usize) -> usize>,
    ) -> Result<Fitted> {
        let channel = channel.filter(|_| matrices.iter().all(Matrix::is_calibrated));
        let matrices = Vec::from_iter(matrices.iter().filter(|matrix| matrix.is_calibrated()).cloned());
        let Some(first) = matrices.first() else {
            return Ok(Fitted {
                scales: None,
                fallback: None,
            });
        };
        let columns = first.tensor.origin.row_len();
        let tokens = inputs.values.count();
        // A regression needs at least as many tokens as it has unknowns.
        let drift = if tokens >= columns {
            inputs.drift
        } else {
            Drift::Unknown
        };
        let (hessian, cross) = self.gather(inputs, drift, columns);

        // The fewer tokens there are for each column, the more of what they show is chance.
        let diagonal = damped(&hessian, DAMPING + 0.5 * columns as f32 / tokens.max(1) as f32);
        let feedback_for = |group_len| {
            if tokens < columns / 4 {
                Err(Fallback::FewTokens)
            } else {
                ErrorFeedback::full(self.pool, &hessian, &diagonal, group_len).ok_or(Fallback::NoFactor)
            }
        };
        let correction = cross.and_then(|cross| self.correction(drift, &hessian, cross, first));

        let mut fitted = Fitted {
            scales: None,
            fallback: None,
        };
        for len in [32, 16] {
            let alike = Vec::from_iter(
                matrices
                    .iter()
                    .filter(|matrix| matrix.tensor.ty.layout().group_len == len),
            );
            if alike.is_empty() {
                continue;
            }
            let mut feedback = feedback_for(len).unwrap_or_else(|fallback| {
                fitted.fallback = Some(fallback);
                ErrorFeedback::diagonal(&diagonal)
            });
            fitted.scales = fitted
                .scales
                .or_else(|| Some(self.scales(&matrices, &feedback.costs_by_column(), channel?)));
            fitted.scales.iter().for_each(|scales| feedback.rescale(scales));
            let tiles = alike
                .iter()
                .flat_map(|&matrix| matrix.tiles(96).map(move |rows| (matrix, rows)));
            let written = self.pool.map(tiles, |(matrix, rows)| {
                self.round_rows(matrix, rows, correction.as_ref(), fitted.scales.as_deref(), &feedback)
            });
            written.into_iter().collect::<Result<()>>()?;
        }
        Ok(fitted)
    }

    fn round_rows(
        &self,
        matrix: &Matrix,
        rows: Range<usize>,
        correction: Option<&Correction>,
        scales: Option<&[f32]>,
        feedback: &ErrorFeedback,
    ) -> Result<()> {
        let mut weights = matrix.original(rows.clone());
        let change = correction.map(|correction| match correction {
            Correction::Mixing(mixing) => times_transposed(weights.view(), mixing),
            Correction::Direct(all) => all.select(rows.start - matrix.rows.start..rows.end - matrix.rows.start),
        });
        change.iter().for_each(|change| {
            weights
                .iter_mut()
                .zip(change.iter())
                .for_each(|(w, change)| *w += change)
        });
        if let Some(scales) = scales {
            weights
                .rows_mut()
                .for_each(|row| row.iter_mut().zip(scales).for_each(|(w, scale)| *w *= scale));
        }
        let grid = grid_for(matrix.tensor).expect("only calibrated matrices are rounded here");
        let search = BeamSearch {
            codec: matrix.tensor.ty.codec(),
            grid,
            feedback,
            beams: self.beams,
        };
        let tiles = ranges::cut(0..rows.len(), TILE_BEAMS.div_ceil(self.beams));
        let bytes = Vec::from_iter(tiles.flat_map(|tile| search.round(&weights.select(tile))));
        matrix.put(self.staged, rows.start, &bytes)
    }
}
