//! Rounds rows to a codebook type, block by block, with each block's errors made up for by the blocks still to come.
//!
//! A codebook's weights cannot be chosen one by one. So the type's own search gets a whole block: the values that would
//! cancel all earlier errors, and what missing each of them costs.

use std::ops::Range;

use ggmill_kernels::{Codec, Isa};

use super::feedback::{ErrorFeedback, Span};
use crate::common::ranges::cut;
use crate::ops::Rows;

/// `weights` as blocks. The order of `feedback` must keep each block's columns together.
pub(super) fn round(codec: &Codec, feedback: &ErrorFeedback, weights: &Rows) -> Vec<u8> {
    let layout = codec.layout;
    let rows = 0..weights.count();
    let mut bytes = vec![0; layout.bytes_for(weights.len())];
    // How far the errors so far move each target, in the order of rounding.
    let mut shifts = Rows::zeros(weights.count(), weights.width());
    for span in &feedback.spans {
        let Range { start, end } = span.columns;
        let mut errors = Rows::scratch(weights.count(), end - start);
        for own in cut(0..end - start, layout.block_len) {
            let block = Block {
                span,
                order: &feedback.order[start + own.start..start + own.end],
                own: own.clone(),
            };
            let first_column = block.order[0] / layout.block_len * layout.block_len;
            let targets = block.targets(weights, &mut shifts);
            let mut encoded = vec![0; layout.bytes_for(targets.len())];
            codec.encode(Isa::best(), &targets, Some(&block.importance(feedback)), &mut encoded);

            let mut rounded = targets;
            codec.decode(Isa::best(), &encoded, &mut rounded);
            for (row, encoded) in encoded.chunks_exact(layout.block_bytes).enumerate() {
                let at = layout.bytes_for(row * weights.width() + first_column);
                bytes[at..at + encoded.len()].copy_from_slice(encoded);
                for (error, &column) in errors.row_mut(row)[own.clone()].iter_mut().zip(block.order) {
                    *error = weights.row(row)[column] - rounded.row(row)[column - first_column];
                }
            }
            if own.end < end - start {
                Isa::best().multiply_add(
                    errors.view().part(rows.clone(), own.clone()),
                    span.near.view().part(own.clone(), own.end..end - start),
                    shifts.view_mut().part(rows.clone(), start + own.end..end),
                );
            }
        }
        span.far.multiply_add(
            errors.view(),
            shifts.view_mut().part(rows.clone(), end..weights.width()),
        );
    }
    bytes
}

/// The columns that share a block.
struct Block<'a> {
    span: &'a Span,
    /// Where they are among the span's.
    own: Range<usize>,
    order: &'a [usize],
}

impl Block<'_> {
    /// The shares of the block's later columns in the error of its `nth`.
    fn shares(&self, nth: usize) -> &[f32] {
        let column = self.own.start + nth;
        &self.span.near.row(column)[column + 1..self.own.end]
    }

    /// In the columns' own order. Following a shift is an error too, so it moves the block's later targets back.
    fn targets(&self, weights: &Rows, shifts: &mut Rows) -> Rows {
        let len = self.order.len();
        let mut targets = Rows::scratch(weights.count(), len);
        for ((targets, weights), shifts) in targets.rows_mut().zip(weights.rows()).zip(shifts.rows_mut()) {
            let shifts = &mut shifts[self.span.columns.start..][self.own.clone()];
            for (nth, &column) in self.order.iter().enumerate() {
                let shift = shifts[nth];
                targets[column % len] = weights[column] + shift;
                let later = shifts[nth + 1..].iter_mut().zip(self.shares(nth));
                later.for_each(|(later, share)| *later -= share * shift);
            }
        }
        targets
    }

    /// In the columns' own order. A miss also costs at the block's later columns, which cannot make up for it.
    fn importance(&self, feedback: &ErrorFeedback) -> Vec<f32> {
        let costs = &feedback.costs[self.span.columns.start..][self.own.clone()];
        let mut importance = vec![0.0; costs.len()];
        for (nth, &column) in self.order.iter().enumerate() {
            let later = costs[nth + 1..].iter().zip(self.shares(nth));
            importance[column % costs.len()] =
                costs[nth] + later.map(|(cost, share)| cost * share * share).sum::<f32>();
        }
        importance
    }
}

#[cfg(test)]
#[test]
fn passing_errors_on_beats_weighted_rounding_where_the_inputs_vary_together() {
    use super::cholesky::times_transposed;
    use super::feedback::Sequence;
    use super::statistics;
    use crate::gguf::TensorType as T;
    use crate::ops::Pool;

    // A span of two blocks, and one of one.
    const COLUMNS: usize = 768;
    let pool = Pool::new(1);
    let mut random = fastrand::Rng::with_seed(0);
    let mut noise = |count, width| Rows::from_values((0..count * width).map(|_| random.f32() - 0.5).collect(), width);
    // The inputs have only 32 degrees of freedom, so any block can undo nearly all the error of those before it. That
    // leaves the last block's own error: a third of the whole.
    let inputs = times_transposed(noise(256, 32).view(), &noise(COLUMNS, 32));
    let (hessian, _) = statistics::gather(&pool, &inputs, &[1.0; 256], None);
    let diagonal = Vec::from_iter(hessian.diagonal().iter().map(|x| 1.05 * x));
    let feedback = Sequence::new(&pool, &hessian, &diagonal, 256).unwrap();
    let feedback = feedback.into_feedback(&pool, None);
    let weights = noise(16, COLUMNS);

    for ty in [T::IQ2_XXS, T::IQ2_XS, T::IQ2_S, T::IQ3_XXS, T::IQ3_S] {
        let loss = |bytes: &[u8]| {
            let mut errors = weights.clone();
            ty.decode(bytes, &mut errors);
            errors
                .iter_mut()
                .zip(weights.iter())
                .for_each(|(x, weight)| *x -= weight);
            let outputs = times_transposed(inputs.view(), &errors);
            outputs.iter().map(|x| x * x).sum::<f32>()
        };
        let mut weighted = vec![0; ty.bytes_for(weights.len())];
        ty.encode(&weights, Some(&diagonal), &mut weighted);
        let ratio = loss(&round(ty.codec(), &feedback, &weights)) / loss(&weighted);
        assert!(ratio < 0.5, "{ty}: {ratio}");
    }
}
