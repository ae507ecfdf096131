//! The gradients of the operations that mix tokens or have no simple derivative, for the engine's backward pass.
//!
//! Only gradients with respect to activations are computed. A name that starts with `d_` is the gradient of the loss
//! with respect to the activation of that name, and has its shape. Every sequence starts at position 0.

mod attention;
mod delta_rule;

use ggmill_kernels::Isa;

use super::{GatedActivation, Pool, Rows};
pub(crate) use attention::attend_backward;
pub(crate) use delta_rule::gated_delta_rule_backward;

impl GatedActivation {
    /// The backward pass of [`Self::combine`] for one token. It replaces `gate` and `up` by their gradients, and writes
    /// the activation's result to `hidden`.
    pub fn backward(self, gate: &mut [f32], up: &mut [f32], d_hidden: &[f32], hidden: &mut [f32]) {
        let [linear, cubic] = self.coefficients;
        let limit = self.clamp.unwrap_or(f32::INFINITY);
        // `hidden` first holds the exponentials of the sigmoid, so that the SIMD kernel computes them all at once.
        for (exponent, z) in hidden.iter_mut().zip(&*gate) {
            let z = z.min(limit);
            *exponent = -z * (linear + cubic * z * z);
        }
        Isa::best().exponentiate(hidden, 0.0);

        for (((gate, up), hidden), d_hidden) in gate.iter_mut().zip(up).zip(hidden).zip(d_hidden) {
            let z = gate.min(limit);
            let factor = up.min(limit).max(-limit) + self.offset;
            let sigmoid = 1.0 / (1.0 + *hidden);
            let slope = sigmoid + z * sigmoid * (1.0 - sigmoid) * (linear + 3.0 * cubic * z * z);
            *hidden = z * sigmoid * factor;
            // A value that was clamped has no effect on the result.
            *gate = if *gate > limit { 0.0 } else { d_hidden * factor * slope };
            *up = if up.abs() > limit { 0.0 } else { d_hidden * z * sigmoid };
        }
    }

    /// Runs [`Self::backward`] on every token, and returns the activation's result. All matrices have the same shape.
    pub fn backward_rows(self, pool: &Pool, gate: &mut Rows, up: &mut Rows, d_hidden: &Rows) -> Rows {
        let mut hidden = Rows::scratch(gate.count(), gate.width());
        let tokens = gate
            .rows_mut()
            .zip(up.rows_mut())
            .zip(d_hidden.rows())
            .zip(hidden.rows_mut());
        pool.for_each(tokens, |(((gate, up), d_hidden), hidden)| {
            self.backward(gate, up, d_hidden, hidden);
        });
        hidden
    }
}

/// Returns the gradient of the input of [`causal_conv1d`](super::causal_conv1d). `sequence_lens` has the number of rows
/// of `d_output` that each sequence has.
pub(crate) fn causal_conv1d_backward(pool: &Pool, d_output: &Rows, kernel: &Rows, sequence_lens: &[usize]) -> Rows {
    let mut sequence_ends = Vec::with_capacity(d_output.count());
    for &len in sequence_lens {
        let end = sequence_ends.len() + len;
        sequence_ends.resize(end, end);
    }
    let mut d_input = Rows::zeros(d_output.count(), d_output.width());
    d_input.update(pool, |token, sums| {
        // A token is the newest input of its own window, and one place older in the window of each later token.
        for (weights, later) in kernel.rows().rev().zip(token..sequence_ends[token]) {
            for ((sum, weight), d) in sums.iter_mut().zip(weights).zip(d_output.row(later)) {
                *sum += weight * d;
            }
        }
    });
    d_input
}
