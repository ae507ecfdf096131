//! The backward pass of a feed-forward branch. A name that starts with `d_` is the gradient of the activation of that
//! name.
//!
//! The choice of experts is not differentiable, and counts as fixed. Their weights are differentiated.

use ggmill_kernels::Isa;

use super::{FeedForward, Mlp};
use crate::engine::backward::{Backprop, Product};
use crate::engine::observer::NoObserver;
use crate::ops::{GatedActivation, Rows, add_assign, scale};

impl Mlp {
    /// Returns the gradient of the MLP's `input`, and for each token the dot product of its output with `d_output`.
    fn backward(
        &self,
        backprop: &mut Backprop,
        activation: GatedActivation,
        input: &Rows,
        d_output: Rows,
    ) -> (Rows, Vec<f32>) {
        let (pool, isa) = (backprop.pool, Isa::best());
        let d_hidden = backprop.input_gradient(&self.down, &d_output);
        let (mut gate, mut up) = (self.gate.apply(pool, input), self.up.apply(pool, input));
        let hidden = activation.backward_rows(pool, &mut gate, &mut up, &d_hidden);

        // Since output = hidden·Wᵀ + bias, these products do not need the output itself.
        let output_products = pool.map(0..input.count(), |token| {
            let from_bias = self
                .down
                .bias
                .as_ref()
                .map_or(0.0, |bias| isa.dot(bias, d_output.row(token)));
            isa.dot(hidden.row(token), d_hidden.row(token)) + from_bias
        });
        let product = Product {
            matrix: &self.down,
            d_output: &d_output,
            d_input: &d_hidden,
        };
        backprop.observer.observe(&hidden, &[product]);
        drop((hidden, d_hidden, d_output));
        (
            backprop.through(&[&self.gate, &self.up], input, &[gate, up]),
            output_products,
        )
    }
}

impl FeedForward {
    /// Differentiates [`Self::apply`], and returns this branch's part of the gradient of `residual`.
    pub fn backward(&self, backprop: &mut Backprop, residual: &Rows, d_output: &Rows) -> Rows {
        let pool = backprop.pool;
        let mut d_sum = d_output.clone();
        if let Some(norm) = &self.post_norm {
            let is_added_unchanged = false;
            let sum = self.sum_of_mlps(pool, residual, is_added_unchanged, &mut NoObserver);
            norm.backward(pool, &sum, &mut d_sum);
        }

        let input = self.norm.apply(pool, residual);
        let mut d_input = match &self.dense {
            Some(mlp) => mlp.backward(backprop, self.activation, &input, d_sum.clone()).0,
            None => Rows::zeros(input.count(), input.width()),
        };
        let mut d_residual_from_router = None;
        if let Some(router) = &self.router {
            let routing = router.route(pool, residual, &input);
            let mut d_log_weights = vec![Vec::new(); routing.len()];
            for (expert, routed) in routing
                .iter()
                .enumerate()
                .filter(|(_, routed)| !routed.tokens.is_empty())
            {
                let mut d_expert_output = d_sum.select(routed.tokens.iter().copied());
                for (row, &weight) in d_expert_output.rows_mut().zip(&routed.weights) {
                    scale(row, weight);
                }
                let expert_input = input.select(routed.tokens.iter().copied());
                let (d_expert_input, output_products) =
                    self.experts[expert].backward(backprop, self.activation, &expert_input, d_expert_output);
                for (&token, row) in routed.tokens.iter().zip(d_expert_input.rows()) {
                    add_assign(d_input.row_mut(token), row);
                }
                // The gradient was multiplied by each weight, so these are the gradients of the weights' logarithms.
                d_log_weights[expert] = output_products;
            }
            d_residual_from_router =
                router.backward(backprop, residual, &input, &routing, &d_log_weights, &mut d_input);
        }

        self.norm.backward(pool, residual, &mut d_input);
        if let Some(gradient) = d_residual_from_router {
            d_input.add(pool, &gradient);
        }
        d_input
    }
}
