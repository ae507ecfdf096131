//! The router of a mixture-of-experts layer, which picks the top k experts for each token and weighs them.
//!
//! It takes a softmax over all experts, keeps the k likeliest, and renormalizes their probabilities to sum to 1. The
//! result is grouped by expert, which is how `feed_forward.rs` runs them. In the shapes, T is the number of tokens and
//! E the model's width.

use ggmill_kernels::Isa;

use super::backward::Backprop;
use super::norm::Norm;
use super::tensor_loader::TensorLoader;
use crate::arch::{Experts, Hyperparameters};
use crate::ops::{self, Linear, Pool, Rows};

/// A lower bound on the sum of the chosen experts' probabilities, so that renormalizing never divides by zero. It is
/// the smallest normal F16.
const MIN_PROBABILITY_SUM: f32 = 1.0 / 16384.0;

/// The weights of one layer's router.
pub(super) struct Router {
    /// The projection that gives each expert's logit. `[experts, E]`
    projection: Linear,
    /// If there is such a norm, as in Gemma 4, the router reads the residual stream through it instead of reading the
    /// experts' input.
    norm: Option<Norm>,
    /// A bias on each expert's probability, which steers the choice of experts but does not change their weights.
    selection_bias: Option<Vec<f32>>,
    /// A factor on each expert's weight, applied after the weights have been renormalized.
    expert_scales: Option<Vec<f32>>,
    /// The number of experts that each token is sent to.
    top_k: usize,
    /// The projection whose sigmoid weighs a shared expert, which every token is sent to. `[1, E]`
    shared_expert_gate: Option<Linear>,
}

/// The tokens that were routed to one expert.
#[derive(Clone, Default)]
pub(super) struct ExpertTokens {
    /// The tokens' rows in the batch, in ascending order.
    pub tokens: Vec<usize>,
    /// The weight that each of those tokens gives to this expert's output.
    pub weights: Vec<f32>,
}

impl Router {
    pub fn load(loader: &TensorLoader, hyperparameters: &Hyperparameters, experts: Experts) -> Self {
        // The norm's output is also divided by √E, which is folded into its weight here.
        let sqrt_width = (hyperparameters.width as f32).sqrt();
        let norm = loader.optional_vector("ffn_gate_inp.scale").map(|scales| Norm {
            name: String::new(),
            weight: scales.iter().map(|scale| scale / sqrt_width).collect(),
            epsilon: hyperparameters.epsilon,
        });
        Self {
            projection: loader.matrix("ffn_gate_inp"),
            norm,
            selection_bias: loader.optional_vector("exp_probs_b.bias"),
            // Where any matrix can have a scale, the experts' matrices apply their own.
            expert_scales: loader
                .optional_vector("ffn_down_exps.scale")
                .filter(|_| !loader.has_global_scales),
            top_k: experts.used,
            shared_expert_gate: loader.optional_matrix("ffn_gate_inp_shexp"),
        }
    }

    pub fn matrices(&self) -> Vec<&Linear> {
        let mut matrices = vec![&self.projection];
        if let Some(gate) = &self.shared_expert_gate {
            matrices.push(gate);
        }
        matrices
    }

    /// Routes a batch, and returns the tokens of each expert. Those of a gated shared expert come last. `input` is what
    /// the experts read, which is `residual` after their norm. Both are `[T, E]`.
    pub fn route(&self, pool: &Pool, residual: &Rows, input: &Rows) -> Vec<ExpertTokens> {
        let isa = Isa::best();
        let mut logits = match &self.norm {
            Some(norm) => self.projection.apply(pool, &norm.apply(pool, residual)),
            None => self.projection.apply(pool, input),
        }; // [T, experts]

        let mut routing = vec![ExpertTokens::default(); self.projection.rows()];
        for (token, scores) in logits.rows_mut().enumerate() {
            // This is a softmax, in which the exponentials replace the logits.
            let denominator = isa.exponentiate(scores, isa.max(scores, f32::MIN));
            let probability = |expert: usize| scores[expert] / denominator;

            let chosen = self.top_experts(probability);
            let chosen_sum: f32 = chosen.iter().map(|&(_, expert)| probability(expert)).sum();
            let chosen_sum = chosen_sum.max(MIN_PROBABILITY_SUM);
            for (_, expert) in chosen {
                let scale = self.expert_scales.as_ref().map_or(1.0, |scales| scales[expert]);
                routing[expert].tokens.push(token);
                routing[expert].weights.push(probability(expert) / chosen_sum * scale);
            }
        }

        if let Some(gate) = &self.shared_expert_gate {
            routing.push(ExpertTokens {
                tokens: (0..input.count()).collect(),
                weights: gate.apply(pool, input).iter().copied().map(ops::sigmoid).collect(),
            });
        }
        routing
    }

    /// Differentiates [`Self::route`], whose result was `routing`. `d_log_weights` has the gradient of the logarithm of
    /// each weight in that.
    ///
    /// The gradient of `input` is added to `d_input`. That of `residual` is returned, if the router reads it.
    pub fn backward(
        &self,
        backprop: &mut Backprop,
        residual: &Rows,
        input: &Rows,
        routing: &[ExpertTokens],
        d_log_weights: &[Vec<f32>],
        d_input: &mut Rows,
    ) -> Option<Rows> {
        let (pool, experts) = (backprop.pool, self.projection.rows());
        if let Some(gate) = &self.shared_expert_gate {
            let pairs = routing[experts].weights.iter().zip(&d_log_weights[experts]);
            let d_gate = Rows::from_values(pairs.map(|(weight, d)| d * (1.0 - weight)).collect(), 1);
            d_input.add(pool, &backprop.through(&[gate], input, &[d_gate]));
        }

        // Renormalizing makes the weights a softmax over the chosen experts alone.
        let mut d_logits = Rows::zeros(input.count(), experts);
        for (expert, routed) in routing[..experts].iter().enumerate() {
            for (&token, &d) in routed.tokens.iter().zip(&d_log_weights[expert]) {
                d_logits.row_mut(token)[expert] = d;
            }
        }
        let totals: Vec<f32> = d_logits.rows().map(|row| row.iter().sum()).collect();
        for (expert, routed) in routing[..experts].iter().enumerate() {
            let scale = self.expert_scales.as_ref().map_or(1.0, |scales| scales[expert]);
            for (&token, weight) in routed.tokens.iter().zip(&routed.weights) {
                let probability = if scale == 0.0 { 0.0 } else { weight / scale };
                d_logits.row_mut(token)[expert] -= probability * totals[token];
            }
        }

        let Some(norm) = &self.norm else {
            d_input.add(pool, &backprop.through(&[&self.projection], input, &[d_logits]));
            return None;
        };
        let mut d_residual = backprop.through(&[&self.projection], &norm.apply(pool, residual), &[d_logits]);
        norm.backward(pool, residual, &mut d_residual);
        Some(d_residual)
    }

    /// Returns the `top_k` experts with the highest biased probability, as unsorted pairs of that score and the expert.
    /// A tie goes to the expert with the lower index.
    fn top_experts(&self, probability: impl Fn(usize) -> f32) -> Vec<(f32, usize)> {
        let bias = |expert: usize| self.selection_bias.as_ref().map_or(0.0, |bias| bias[expert]);
        let mut ranked: Vec<(f32, usize)> = (0..self.projection.rows())
            .map(|expert| (probability(expert) + bias(expert), expert))
            .collect();
        ranked.select_nth_unstable_by(self.top_k - 1, |a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
        ranked.truncate(self.top_k);
        ranked
    }
}

impl ExpertTokens {
    /// Adds each row of the expert's `output`, times its token's weight, to that token's row of `sum` (`[T, E]`).
    pub fn scatter_add(&self, output: &Rows, sum: &mut Rows) {
        for ((&token, weight), row) in self.tokens.iter().zip(&self.weights).zip(output.rows()) {
            for (sum, x) in sum.row_mut(token).iter_mut().zip(row) {
                *sum += weight * x;
            }
        }
    }
}
