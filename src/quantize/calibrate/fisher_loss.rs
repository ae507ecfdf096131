//! The loss whose gradients calibration takes back through the original model.
//!
//! Near the original, the KL divergence at a position is `½·Var(Δ logit)`, over tokens drawn from the original's
//! prediction. So the loss here is a sum of the logits of tokens that are drawn in that way, with alternating signs.
//! The outer product of its gradient is, on average, the Fisher matrix, which is the Hessian of that divergence. The
//! usual loss, the cross-entropy of one drawn label, has the same average, but more noise, and needs a second product
//! with the whole output matrix.

use std::collections::BTreeMap;

use ggmill_kernels::Isa;

use crate::common::ranges::split_range;
use crate::engine::StreamedModel;
use crate::ops::{Pool, Rows, Softmax};
use crate::tokenizer::Token;

/// The number of tokens whose logits are in memory at a time.
const TOKENS_PER_LOGIT_BATCH: usize = 256;
/// The number of labels that are drawn at each position. It must be even, so that the signs cancel.
const LABELS: usize = 16;
/// The most predictions at the start of a sequence that are left out of the loss. They are far more sensitive than later
/// ones, and count for nothing in real use.
const MAX_IGNORED_POSITIONS: usize = 16;

pub(super) struct FisherLoss<'a> {
    pub pool: &'a Pool,
    pub original: &'a StreamedModel<'a>,
    /// Draws the labels.
    pub random: fastrand::Rng,
}

impl FisherLoss<'_> {
    /// Draws labels for the final `hidden` states of `sequences`, and returns the gradient of the loss with respect to
    /// those states. With it comes, for each token, the sum over its logits of the squared gradient times the squared
    /// length of that row of the output matrix.
    pub fn gradient(&mut self, sequences: &[Vec<Token>], hidden: &Rows) -> (Rows, Vec<f32>) {
        let model = &self.original.model;
        let hyperparameters = &model.hyperparameters;
        let output_matrix = self.original.output_tensor();
        let mut is_scored = Vec::new();
        for sequence in sequences {
            let ignored = MAX_IGNORED_POSITIONS.min(sequence.len() / 4);
            is_scored.extend((0..sequence.len()).map(|position| position >= ignored));
        }

        let mut gradient = Rows::zeros(hidden.count(), hidden.width());
        let mut energies = vec![0.0; hidden.count()];
        for tokens in split_range(0..hidden.count(), TOKENS_PER_LOGIT_BATCH) {
            let logits = model.logits(self.pool, &hidden.select(tokens.clone()));
            let results = gradient.rows_mut().zip(&mut energies).skip(tokens.start);
            let mut tasks = Vec::new();
            for (result, (logits, token)) in results.zip(logits.rows().zip(tokens)) {
                if is_scored[token] {
                    tasks.push((result, logits, self.random.fork()));
                }
            }
            self.pool.for_each(tasks, |((row, energy), logits, mut random)| {
                for (label, signed_count) in signed_counts(draw_labels(logits, &mut random)) {
                    // The derivative of the soft cap, `cap·tanh(z/cap)`, can be read from its result.
                    let cap_slope = hyperparameters
                        .logit_cap
                        .map_or(1.0, |cap| 1.0 - (logits[label] / cap).powi(2));
                    let factor = signed_count * cap_slope * hyperparameters.logit_scale / (LABELS as f32).sqrt();
                    let weights = output_matrix.values(label..label + 1);
                    *energy += factor * factor * Isa::best().dot(&weights, &weights);
                    for (sum, weight) in row.iter_mut().zip(weights) {
                        *sum += factor * weight;
                    }
                }
            });
        }
        (gradient, energies)
    }
}

/// Gives `labels` alternating signs, and returns the sum of the signs of each different one.
fn signed_counts(labels: [usize; LABELS]) -> BTreeMap<usize, f32> {
    let mut counts = BTreeMap::new();
    for (label, sign) in labels.into_iter().zip([1.0, -1.0].into_iter().cycle()) {
        *counts.entry(label).or_default() += sign;
    }
    counts
}

/// Draws [`LABELS`] tokens independently from the softmax of `logits`.
fn draw_labels(logits: &[f32], random: &mut fastrand::Rng) -> [usize; LABELS] {
    let mut cumulative = Softmax::of(logits).exponentials;
    let mut total = 0.0;
    for odds in &mut cumulative {
        total += f64::from(*odds);
        *odds = total as f32;
    }
    std::array::from_fn(|_| {
        let threshold = (random.f64() * total) as f32;
        cumulative
            .partition_point(|&sum| sum <= threshold)
            .min(logits.len() - 1)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_signed_sum_over_labels_has_the_variance_of_one_label() {
        let probabilities = [0.5f32, 0.0, 0.3, 0.15, 0.05];
        let changes = [1.0, 100.0, -2.0, 0.5, 4.0];
        let moment = |power: i32| -> f32 {
            probabilities
                .iter()
                .zip(changes)
                .map(|(p, x)| p * f32::powi(x, power))
                .sum()
        };
        let variance = moment(2) - moment(1).powi(2);

        const DRAWS: usize = 20_000;
        let mut random = fastrand::Rng::with_seed(0);
        let mut mean_square = 0.0;
        for _ in 0..DRAWS {
            let labels = draw_labels(&probabilities.map(f32::ln), &mut random);
            let counts = signed_counts(labels);
            let sum: f32 = counts.iter().map(|(&label, count)| count * changes[label]).sum();
            mean_square += sum * sum / (LABELS * DRAWS) as f32;
        }
        assert!(
            (mean_square / variance - 1.0).abs() < 0.04,
            "{mean_square}, not {variance}"
        );
    }
}
