//! Calibrates the matrices that share one input: gathers its statistics, corrects for drift, rescales, and rounds.

use std::ops::Range;

use ggmill_kernels::{Grid, STRIP};

use super::beam::{BeamSearch, beams_for};
use super::drift::{Correction, Drift};
use super::feedback::{ErrorFeedback, Sequence};
use super::{rescale, statistics, whole_blocks};
use crate::common::error::Result;
use crate::common::ranges;
use crate::ops::{Pool, Rows};
use crate::write::{Planned, Staged};

const DAMPING: f32 = 0.04;
/// More for each column that there is to a token. Chosen on layers of SmolLM2-1.7B, by their error on other texts;
/// from 2 to 4 does about as well.
const SCARCITY_DAMPING: f32 = 2.5;
/// An output matrix that is also the embedding must stay close to each single weight too.
const TIED_DAMPING: f32 = 1.0;

/// One matrix of the output: a whole tensor, or one expert's part.
#[derive(Clone)]
pub(super) struct Matrix<'a> {
    /// In the plan.
    pub index: usize,
    pub tensor: &'a Planned,
    pub rows: Range<usize>,
}

/// `None` unless calibration chooses each of the tensor's weights.
pub(super) fn grid_for(tensor: &Planned) -> Option<Grid> {
    tensor
        .ty
        .encoder()?
        .grid
        .filter(|_| tensor.is_rounded() && !tensor.keeps_grid)
}

/// Whether calibration has a say in how the tensor is rounded. A type with no grids has one if it has a codebook, whose
/// search heeds importance.
pub(super) fn is_improved(tensor: &Planned) -> bool {
    let has_codebook = tensor.ty.uses_importance() && !tensor.ty.has_grids();
    grid_for(tensor).is_some() || (has_codebook && tensor.is_rounded())
}

impl Matrix<'_> {
    pub fn is_calibrated(&self) -> bool {
        is_improved(self.tensor)
    }

    /// How many neighbouring columns are rounded together.
    fn group_len(&self) -> usize {
        match grid_for(self.tensor) {
            Some(_) => self.tensor.ty.layout().group_len,
            None => self.tensor.ty.block_len(),
        }
    }

    pub fn tiles(&self, rows: usize) -> impl Iterator<Item = Range<usize>> {
        ranges::cut(self.rows.clone(), rows)
    }

    pub fn original(&self, rows: Range<usize>) -> Rows {
        let mut weights = Rows::scratch(rows.len(), self.tensor.origin.row_len());
        self.tensor.origin.decode_rows(rows, &mut weights);
        weights
    }

    pub fn put(&self, staged: &Staged, first_row: usize, bytes: &[u8]) -> Result<()> {
        staged.put(
            self.index,
            self.tensor.ty.bytes_for(first_row * self.tensor.origin.row_len()) as u64,
            bytes,
        )
    }
}

/// The inputs of some matrices in the model as quantized so far.
pub(super) struct Inputs<'a> {
    pub values: &'a Rows,
    /// How much each token's error matters.
    pub weights: &'a [f32],
    pub drift: Option<Drift<'a>>,
    /// Whether the matrix is also the embedding.
    pub is_tied: bool,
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

#[derive(Default)]
pub(super) struct Fitted {
    /// What the inputs must now be divided by.
    pub scales: Option<Vec<f32>>,
    pub fallback: Option<Fallback>,
}

/// How the rows of some matrices are rounded.
struct Method<'a> {
    correction: Option<&'a Correction>,
    scales: Option<&'a [f32]>,
    feedback: ErrorFeedback,
    beams: usize,
}

impl Fitter<'_> {
    /// Rewrites those of `matrices` whose types are calibrated. With `channel`, their columns may be rescaled.
    pub fn fit(
        &self,
        matrices: &[Matrix],
        inputs: &Inputs,
        channel: Option<&dyn Fn(usize) -> usize>,
    ) -> Result<Fitted> {
        let channel = channel.filter(|_| matrices.iter().all(Matrix::is_calibrated));
        let matrices = Vec::from_iter(matrices.iter().filter(|matrix| matrix.is_calibrated()).cloned());
        let mut fitted = Fitted::default();
        let Some(first) = matrices.first() else {
            return Ok(fitted);
        };
        let columns = first.tensor.origin.row_len();
        let tokens = inputs.values.count();
        // A regression needs at least as many tokens as it has unknowns.
        let drift = inputs.drift.filter(|_| tokens >= columns);
        let (hessian, cross) = statistics::gather(self.pool, inputs.values, inputs.weights, drift.map(Drift::gap));
        let correction = drift
            .zip(cross)
            .and_then(|(drift, cross)| drift.correction(self.pool, &hessian, cross, first));

        // The fewer tokens there are for each column, the more of what they show is chance.
        let least = if inputs.is_tied { TIED_DAMPING } else { DAMPING };
        let mut diagonal = hessian.damping(least + SCARCITY_DAMPING * columns as f32 / tokens.max(1) as f32);
        diagonal
            .iter_mut()
            .zip(hessian.diagonal())
            .for_each(|(damping, own)| *damping += own);

        for group_len in [32, 16, 256] {
            let alike = Vec::from_iter(matrices.iter().filter(|matrix| matrix.group_len() == group_len));
            if alike.is_empty() {
                continue;
            }
            let sequence = match tokens < columns / 4 {
                true => Err(Fallback::FewTokens),
                false => Sequence::new(self.pool, &hessian, &diagonal, group_len).ok_or(Fallback::NoFactor),
            };
            fitted.fallback = fitted.fallback.or(sequence.as_ref().err().copied());
            // Beams differ only in the errors that they pass on.
            let beams = if sequence.is_ok() && !inputs.is_tied {
                beams_for(columns, self.beams)
            } else {
                1
            };
            let sequence = sequence.unwrap_or_else(|_| Sequence::independent(diagonal.clone()));
            fitted.scales = fitted
                .scales
                .or_else(|| Some(rescale::scales(self.pool, &matrices, &sequence.costs, channel?)));
            let scales = fitted.scales.as_deref();
            let feedback = sequence.into_feedback(self.pool, scales);
            self.round(
                &alike,
                &Method {
                    correction: correction.as_ref(),
                    scales,
                    feedback,
                    beams,
                },
            )?;
        }
        Ok(fitted)
    }

    /// For a table whose rows are looked up: each block gets the grid that is nearest to its weights.
    pub fn fit_table(&self, table: &Matrix) -> Result<()> {
        let feedback = Sequence::independent(vec![1.0; table.tensor.origin.row_len()]).into_feedback(self.pool, None);
        self.round(
            &[table],
            &Method {
                correction: None,
                scales: None,
                feedback,
                beams: 1,
            },
        )
    }

    fn round(&self, matrices: &[&Matrix], method: &Method) -> Result<()> {
        let tiles = matrices
            .iter()
            .flat_map(|&matrix| matrix.tiles(STRIP).map(move |rows| (matrix, rows)));
        let written = self.pool.map(tiles, |(matrix, rows)| {
            matrix.put(self.staged, rows.start, &method.round(matrix, rows))
        });
        written.into_iter().collect()
    }
}

impl Method<'_> {
    /// These rows of the matrix, as blocks.
    fn round(&self, matrix: &Matrix, rows: Range<usize>) -> Vec<u8> {
        let mut weights = matrix.original(rows.clone());
        matrix.tensor.origin.release(rows.clone());
        if let Some(correction) = self.correction {
            correction.apply(rows.start - matrix.rows.start, &mut weights);
        }
        if let Some(scales) = self.scales {
            weights
                .rows_mut()
                .for_each(|row| row.iter_mut().zip(scales).for_each(|(w, scale)| *w *= scale));
        }
        let codec = matrix.tensor.ty.codec();
        let Some(grid) = grid_for(matrix.tensor) else {
            return whole_blocks::round(codec, &self.feedback, &weights);
        };
        let search = BeamSearch {
            codec,
            grid,
            feedback: &self.feedback,
            beams: self.beams,
        };
        search.round(&weights)
    }
}
