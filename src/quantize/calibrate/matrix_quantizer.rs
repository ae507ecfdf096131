//! Quantizes the matrices that share one input, such as Q, K and V, given that input on the calibration tokens.
//!
//! `model_calibrator.rs` calls this from inside the forward pass. The steps are:
//!
//! 1. Accumulate the input's Hessian (`hessian.rs`).
//! 2. Solve for a change to the weights that compensates for the error of earlier matrices (`drift.rs`).
//! 3. Damp the Hessian, and factor it (`feedback.rs`).
//! 4. Choose a scale for each input channel, if rescaling is allowed (`rescale.rs`).
//! 5. Round the rows with error feedback (`block_rounder.rs`), and write them into the output file.
//!
//! An output tensor's `origin` is the tensor of the source model from which it is made. A channel is one element of a
//! token's activation vector, and so one column of the matrix that reads it. The beam search rounds a row while it
//! keeps several candidate roundings; their number is the beam width. A strip is the `STRIP` rows or columns of a
//! matrix that the GEMM kernel takes at a time.

use std::ops::Range;

use ggmill_kernels::STRIP;

use super::beam::{BeamSearch, beam_width};
use super::block_rounder::round_block;
use super::drift::{Drift, WeightCorrection};
use super::feedback::{ErrorFeedback, FactoredHessian, Grouping};
use super::grids::Grids;
use super::hessian::{self, Hessian};
use super::matrix::PlannedMatrix;
use super::output_hessian::{OutputHessian, OutputHessians};
use super::rescale::{self, ChannelLayout};
use super::row_feedback::RowFeedback;
use super::vocabulary_hessian::VocabularyHessian;
use crate::common::error::Result;
use crate::common::ranges::split_range;
use crate::ops::{Pool, Rows};
use crate::write::StagedWriter;

/// The strength of the Hessian's damping when tokens are plentiful; see [`Hessian::damping`].
const BASE_DAMPING: f32 = 0.04;
/// This times the number of columns per token is added to the base damping. It was chosen on layers of SmolLM2-1.7B, by
/// their error on other texts; from 2 to 4 does about as well.
const SCARCITY_DAMPING: f32 = 2.5;
/// A matrix with more columns per token than this gets no error feedback, since its Hessian is too poorly known.
const MAX_COLUMNS_PER_TOKEN: usize = 4;
/// If a matrix has this many blocks of rows for each thread, each block gets one thread, and none waits for another.
const BLOCKS_PER_THREAD: usize = 4;

/// The input that some matrices share, in the model as it has been quantized so far.
pub(super) struct SharedInput<'a> {
    /// The input for each token, [tokens, columns].
    pub activations: &'a Rows,
    /// How much each token's error matters.
    pub token_weights: &'a [f32],
    /// The difference from the original model that the matrices should compensate for, if any.
    pub drift: Option<Drift<'a>>,
    /// The Hessians of the outputs of the current layer's matrices.
    pub output_hessians: &'a OutputHessians,
}

/// Why matrices got no error feedback, but only rounding that is weighted by the Hessian's diagonal.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fallback {
    /// Too few tokens reached them, as can happen to an expert.
    TooFewTokens,
    /// Their damped Hessian is not positive definite, or not finite.
    NoCholeskyFactor,
}

/// Quantizes matrices, and writes them into one output file.
pub(super) struct MatrixQuantizer<'a> {
    pub pool: &'a Pool,
    /// The output file, which still has its temporary name.
    pub staged: &'a StagedWriter<'a>,
    /// The width of the beam search for short rows; see [`beam_width`].
    pub max_beams: usize,
}

/// What the caller of [`MatrixQuantizer::quantize`] has to act on.
#[derive(Default)]
pub(super) struct QuantizeOutcome {
    /// The factor that each column was multiplied by, if the columns were rescaled. The caller must divide the input by
    /// it.
    pub channel_scales: Option<Vec<f32>>,
    /// The reason why some of the matrices got no error feedback, if that happened.
    pub fallback: Option<Fallback>,
}

/// Everything that is needed to turn a matrix's original rows into blocks.
struct RowQuantizer<'a> {
    /// The drift correction, which is applied first.
    correction: Option<&'a WeightCorrection>,
    /// The factor for each column, which is applied second.
    channel_scales: Option<&'a [f32]>,
    feedback: ErrorFeedback,
    output_hessians: &'a OutputHessians,
    /// The width of the beam search.
    beams: usize,
}

impl MatrixQuantizer<'_> {
    /// Quantizes those of `matrices` whose types can be calibrated, and leaves the others as they are. If `channels` is
    /// given, their columns may be rescaled.
    pub fn quantize(
        &self,
        matrices: &[PlannedMatrix],
        input: &SharedInput,
        mut channels: Option<ChannelLayout>,
    ) -> Result<QuantizeOutcome> {
        // A matrix that is left as it is needs its input unscaled.
        if !matrices.iter().all(PlannedMatrix::is_calibratable) {
            channels = None;
        }
        let matrices: Vec<&PlannedMatrix> = matrices.iter().filter(|matrix| matrix.is_calibratable()).collect();
        let mut outcome = QuantizeOutcome::default();
        let Some(first_matrix) = matrices.first() else {
            return Ok(outcome);
        };
        let (hessian, correction) = self.hessian_and_correction(input, first_matrix);
        let diagonal = hessian.damped_diagonal(damping_strength(hessian.size, input.activations.count()));

        // The order of rounding depends on the type's groups, so each kind needs its own factorisation. The first
        // decides the channel scales.
        let mut remaining = matrices.clone();
        while let Some(first) = remaining.first() {
            let grouping = Grouping::of(first.tensor.ty);
            let same_grouping: Vec<&PlannedMatrix> = remaining
                .extract_if(.., |matrix| Grouping::of(matrix.tensor.ty) == grouping)
                .collect();
            let (factored, beams) = match self.factor(&hessian, &diagonal, input, grouping) {
                Ok(factored) => (factored, beam_width(hessian.size, self.max_beams)),
                Err(fallback) => {
                    outcome.fallback.get_or_insert(fallback);
                    // Beams differ only in the errors that they pass on, so without feedback one is enough.
                    (FactoredHessian::diagonal(diagonal.clone()), 1)
                }
            };
            if let Some(channels) = channels
                && outcome.channel_scales.is_none()
            {
                outcome.channel_scales = Some(rescale::channel_scales(self.pool, &matrices, &factored.costs, channels));
            }
            let channel_scales = outcome.channel_scales.as_deref();
            let row_quantizer = RowQuantizer {
                correction: correction.as_ref(),
                channel_scales,
                feedback: factored.into_feedback(self.pool, channel_scales),
                output_hessians: input.output_hessians,
                beams,
            };
            for matrix in same_grouping {
                self.quantize_and_write(matrix, &row_quantizer)?;
            }
        }
        Ok(outcome)
    }

    /// Quantizes an embedding. With no `hessian`, or one that does not factor, all columns count alike.
    pub fn quantize_embedding(&self, embedding: &PlannedMatrix, hessian: Option<&VocabularyHessian>) -> Result<()> {
        let factored = hessian.and_then(|vocabulary| {
            let strength = damping_strength(embedding.columns(), vocabulary.uses());
            let diagonal = vocabulary.hessian.damped_diagonal(strength);
            FactoredHessian::new(
                self.pool,
                &vocabulary.hessian,
                &diagonal,
                Grouping::of(embedding.tensor.ty),
            )
        });
        let factored = factored.unwrap_or_else(|| FactoredHessian::diagonal(vec![1.0; embedding.columns()]));
        let row_quantizer = RowQuantizer {
            correction: None,
            channel_scales: None,
            // `None` means that the columns are not rescaled.
            feedback: factored.into_feedback(self.pool, None),
            output_hessians: &OutputHessians::default(),
            beams: 1,
        };
        self.quantize_and_write(embedding, &row_quantizer)
    }

    /// Accumulates the Hessian of `input`, and solves for the drift correction if there is drift and enough tokens.
    fn hessian_and_correction(
        &self,
        input: &SharedInput,
        first_matrix: &PlannedMatrix,
    ) -> (Hessian, Option<WeightCorrection>) {
        // A regression needs at least as many tokens as it has unknowns.
        let has_enough_tokens = input.activations.count() >= first_matrix.columns();
        let drift = if has_enough_tokens { input.drift } else { None };
        let (hessian, cross_products) = hessian::accumulate(
            self.pool,
            input.activations,
            input.token_weights,
            drift.map(Drift::error),
        );
        let correction = match (drift, cross_products) {
            (Some(drift), Some(cross_products)) => drift.correction(self.pool, &hessian, cross_products, first_matrix),
            _ => None,
        };
        (hessian, correction)
    }

    /// Factors `hessian` with its diagonal replaced by `diagonal`, or says why error feedback cannot be used.
    fn factor(
        &self,
        hessian: &Hessian,
        diagonal: &[f32],
        input: &SharedInput,
        grouping: Grouping,
    ) -> std::result::Result<FactoredHessian, Fallback> {
        if input.activations.count() < hessian.size / MAX_COLUMNS_PER_TOKEN {
            return Err(Fallback::TooFewTokens);
        }
        FactoredHessian::new(self.pool, hessian, diagonal, grouping).ok_or(Fallback::NoCholeskyFactor)
    }

    /// Quantizes all rows of `matrix`, and writes them into the output file.
    fn quantize_and_write(&self, matrix: &PlannedMatrix, row_quantizer: &RowQuantizer) -> Result<()> {
        let grids = Grids::of(matrix.tensor.ty).expect("the matrix can be calibrated");
        // Errors are passed between the rows of one block of the output Hessian. Without any, rows are independent.
        let mut blocks = Vec::new();
        for block in row_quantizer.output_hessians.of_matrix(matrix) {
            blocks.push((block.rows.clone(), Some(block)));
        }
        if blocks.is_empty() {
            blocks.extend(matrix.row_chunks(STRIP).map(|rows| (rows, None)));
        }
        let quantize_block = |pool: &Pool, (rows, output_hessian): (Range<usize>, Option<&OutputHessian>)| {
            let bytes = row_quantizer.quantize(pool, matrix, &grids, rows.clone(), output_hessian);
            matrix.write_rows(self.staged, rows.start, &bytes)
        };
        if blocks.len() >= BLOCKS_PER_THREAD * self.pool.threads() {
            let results = self
                .pool
                .map(blocks, |block| quantize_block(&Pool::single_threaded(), block));
            return results.into_iter().collect();
        }
        for block in blocks {
            quantize_block(self.pool, block)?;
        }
        Ok(())
    }
}

/// The strength of the damping of an input's Hessian. The fewer tokens there are for each column, the more of the
/// correlation that they show is chance, and the stronger the damping.
pub(super) fn damping_strength(columns: usize, tokens: usize) -> f32 {
    BASE_DAMPING + SCARCITY_DAMPING * columns as f32 / tokens.max(1) as f32
}

impl RowQuantizer<'_> {
    /// Returns the encoded blocks for `rows` of the tensor that `matrix` is part of.
    fn quantize(
        &self,
        pool: &Pool,
        matrix: &PlannedMatrix,
        grids: &Grids,
        rows: Range<usize>,
        output_hessian: Option<&OutputHessian>,
    ) -> Vec<u8> {
        let mut weights = Rows::scratch(rows.len(), matrix.columns());
        let strips = split_range(rows.clone(), STRIP).zip(weights.chunks_mut(STRIP * matrix.columns()));
        pool.for_each(strips, |(rows, strip)| {
            strip.copy_from_slice(&self.weights_to_round(matrix, rows))
        });

        let row_feedback = output_hessian.and_then(|hessian| hessian.row_feedback(pool));
        let row_feedback = row_feedback.unwrap_or_else(|| RowFeedback::none(rows.len()));
        let search = BeamSearch {
            grids,
            feedback: &self.feedback,
            beams: if grids.gains_from_beams() { self.beams } else { 1 },
        };
        let rounded = round_block(pool, &search, &row_feedback, weights);
        pool.map(rounded.chunks(STRIP), |rows| search.pack(rows)).concat()
    }

    /// Returns the original `rows`, with the drift correction and the channel scales applied.
    fn weights_to_round(&self, matrix: &PlannedMatrix, rows: Range<usize>) -> Rows {
        let mut weights = matrix.original_weights(rows.clone());
        matrix.tensor.origin.release(rows.clone());
        if let Some(correction) = self.correction {
            correction.apply(rows.start - matrix.rows.start, &mut weights);
        }
        if let Some(scales) = self.channel_scales {
            rescale::scale_columns(&mut weights, scales);
        }
        weights
    }
}
