//! Rounds rows of weights to a codebook type (IQ2 or IQ3), with error feedback from each block of 256 to the later
//! blocks.
//!
//! A codebook's weights cannot be chosen one by one, as GPTQ needs. So the type's own encoder gets a whole block at a
//! time: the values that would best cancel all earlier errors, and an importance for each of them. `feedback.rs`
//! defines the *positions*, *targets*, *costs* c and *coefficients* F that these are derived from.
//!
//! This is the idea of BlockLDLQ, from QuIP# (Tseng et al., arXiv 2402.04396). There, errors are passed on after each
//! codebook vector of 8 weights. Here they are passed on only after a whole block, so nothing compensates for an error
//! within its block.

use std::ops::Range;

use ggmill_kernels::{Codec, Isa};

use super::feedback::{ErrorFeedback, Span};
use crate::common::ranges::split_range;
use crate::ops::Rows;

/// Returns the encoded blocks for `weights`, which are [rows, columns]. The order of `feedback` must keep each block's
/// columns together.
pub(super) fn quantize(codec: &Codec, feedback: &ErrorFeedback, weights: &Rows) -> Vec<u8> {
    let isa = Isa::best();
    let layout = codec.layout;
    let (rows, columns) = (weights.count(), weights.width());
    let mut bytes = vec![0; layout.bytes_for(weights.len())];
    // This holds how far the errors so far have moved each target from its weight, [rows, positions].
    let mut shifts = Rows::zeros(rows, columns);

    for span in &feedback.spans {
        let span_len = span.positions.len();
        let mut errors = Rows::scratch(rows, span_len);
        for offsets in split_range(0..span_len, layout.block_len) {
            let block = BlockColumns::new(feedback, span, offsets.clone());
            let targets = block.targets(weights, &mut shifts);
            let mut encoded = vec![0; layout.bytes_for(targets.len())];
            codec.encode(isa, &targets, Some(&block.importance(feedback)), &mut encoded);

            // Store each row's block, and decode it to find its errors. The decoded values reuse the targets' buffer.
            let mut rounded = targets;
            codec.decode(isa, &encoded, &mut rounded);
            let first_column = block.columns[0] / layout.block_len * layout.block_len;
            for (row, encoded_block) in encoded.chunks_exact(layout.block_bytes).enumerate() {
                let start = layout.bytes_for(row * columns + first_column);
                bytes[start..start + encoded_block.len()].copy_from_slice(encoded_block);
                for (error, &column) in errors.row_mut(row)[offsets.clone()].iter_mut().zip(block.columns) {
                    *error = weights.row(row)[column] - rounded.row(row)[column - first_column];
                }
            }

            // Pass the block's errors on to the rest of the span.
            if offsets.end < span_len {
                let rest_of_span = block.positions.end..span.positions.end;
                isa.multiply_add(
                    errors.view().part(0..rows, offsets.clone()),
                    span.within.view().part(offsets.clone(), offsets.end..span_len),
                    shifts.view_mut().part(0..rows, rest_of_span),
                );
            }
        }
        // Pass the span's errors on to all later spans.
        let later_positions = span.positions.end..columns;
        span.beyond
            .multiply_add(errors.view(), shifts.view_mut().part(0..rows, later_positions));
    }
    bytes
}

/// The columns that make up one block of every row.
struct BlockColumns<'a> {
    span: &'a Span,
    /// The block's positions in the order of rounding.
    positions: Range<usize>,
    /// The same positions, counted from the start of `span`.
    offsets: Range<usize>,
    /// The column at each of those positions.
    columns: &'a [usize],
}

impl<'a> BlockColumns<'a> {
    fn new(feedback: &'a ErrorFeedback, span: &'a Span, offsets: Range<usize>) -> Self {
        let positions = span.positions.start + offsets.start..span.positions.start + offsets.end;
        Self {
            span,
            columns: &feedback.order[positions.clone()],
            positions,
            offsets,
        }
    }

    /// The coefficients F from the block's position number `index` to each of its later positions.
    fn coefficients_from(&self, index: usize) -> &[f32] {
        let offset = self.offsets.start + index;
        &self.span.within.row(offset)[offset + 1..self.offsets.end]
    }

    /// Returns the values that the block should be encoded from, [rows, block length], in the columns' own order. This
    /// uses up the block's part of `shifts`.
    ///
    /// A weight that follows its shift is itself in error by the negative of that shift, and this error is fed back to
    /// the block's later targets like any other.
    fn targets(&self, weights: &Rows, shifts: &mut Rows) -> Rows {
        let block_len = self.columns.len();
        let mut targets = Rows::scratch(weights.count(), block_len);
        for ((targets, weights), shifts) in targets.rows_mut().zip(weights.rows()).zip(shifts.rows_mut()) {
            let shifts = &mut shifts[self.positions.clone()];
            for (index, &column) in self.columns.iter().enumerate() {
                let shift = shifts[index];
                targets[column % block_len] = weights[column] + shift;
                for (later_shift, coefficient) in shifts[index + 1..].iter_mut().zip(self.coefficients_from(index)) {
                    *later_shift -= coefficient * shift;
                }
            }
        }
        targets
    }

    /// Returns the importance of each of the block's columns, in their own order: `cⱼ + Σₖ cₖ·Fⱼₖ²`, where k runs over
    /// the block's later positions. An error moves those targets too, and they cannot follow it, so their costs are
    /// added.
    fn importance(&self, feedback: &ErrorFeedback) -> Vec<f32> {
        let block_len = self.columns.len();
        let costs = &feedback.costs[self.positions.clone()];
        let mut importance = vec![0.0; block_len];
        for (index, &column) in self.columns.iter().enumerate() {
            let later = costs[index + 1..].iter().zip(self.coefficients_from(index));
            let later_cost: f32 = later.map(|(cost, coefficient)| cost * coefficient * coefficient).sum();
            importance[column % block_len] = costs[index] + later_cost;
        }
        importance
    }
}

#[cfg(test)]
mod tests {
    use super::super::cholesky::times_transposed;
    use super::super::feedback::FactoredHessian;
    use super::super::hessian;
    use super::super::reference::noise;
    use super::*;
    use crate::gguf::TensorType as T;
    use crate::ops::Pool;

    #[test]
    fn error_feedback_beats_weighted_rounding_where_the_inputs_are_correlated() {
        // This gives one span of two blocks, and one span of one block.
        const COLUMNS: usize = 768;
        const TOKENS: usize = 256;
        // The inputs have only this many degrees of freedom, so any block can undo nearly all the error of those before
        // it. That leaves the last block's own error: a third of the whole.
        const RANK: usize = 32;
        let pool = Pool::new(1);
        let mut random = fastrand::Rng::with_seed(0);
        let signals = noise(&mut random, TOKENS, RANK);
        let inputs = times_transposed(signals.view(), &noise(&mut random, COLUMNS, RANK));
        let (hessian, _) = hessian::accumulate(&pool, &inputs, &[1.0; TOKENS], None);
        let diagonal: Vec<f32> = hessian.diagonal().iter().map(|x| 1.05 * x).collect();
        let factored = FactoredHessian::new(&pool, &hessian, &diagonal, 256).unwrap();
        let feedback = factored.into_feedback(&pool, None);
        let weights = noise(&mut random, 16, COLUMNS);

        for ty in [T::IQ2_XXS, T::IQ2_XS, T::IQ2_S, T::IQ3_XXS, T::IQ3_S] {
            let squared_output_error = |bytes: &[u8]| {
                let mut errors = weights.clone();
                ty.decode(bytes, &mut errors);
                for (error, weight) in errors.iter_mut().zip(weights.iter()) {
                    *error -= weight;
                }
                let output_errors = times_transposed(inputs.view(), &errors);
                output_errors.iter().map(|x| x * x).sum::<f32>()
            };
            let mut without_feedback = vec![0; ty.bytes_for(weights.len())];
            ty.encode(&weights, Some(&diagonal), &mut without_feedback);
            let with_feedback = quantize(ty.codec(), &feedback, &weights);
            let ratio = squared_output_error(&with_feedback) / squared_output_error(&without_feedback);
            assert!(ratio < 0.5, "{ty}: {ratio}");
        }
    }
}
