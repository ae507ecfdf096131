//! The backward pass of the gated delta rule, token by token. With the names of `ops/delta_rule.rs`, and dS for the
//! gradient that the later tokens have left on the state:
//!
//! ```text
//! forward                 backward, from the last line to the first
//! S' = α·S                dα = ⟨dS, S⟩                       dS = α·dS
//! δ = β·(v − k·S')        dv = β·dδ     dβ = dδ·(v − k·S')   dS −= kᵀ·dv     dk −= dv·S'ᵀ
//! S" = S' + kᵀ·δ          dδ = k·dS     dk = δ·dSᵀ
//! o = q·S"                dq = do·S"ᵀ                        dS += qᵀ·do
//! ```
//!
//! Each step needs its token's state. Only every [`CHECKPOINT_INTERVAL`]th state is kept, and those between are computed
//! again.

use std::ops::Range;

use ggmill_kernels::Isa;

use crate::common::ranges::split_range;
use crate::ops::{DeltaInputs, Pool, Rows, add_assign, scale};

/// The number of tokens from one saved state to the next.
const CHECKPOINT_INTERVAL: usize = 32;

/// The gradients of the members of [`DeltaInputs`], in their shapes.
pub(crate) struct DeltaGradients {
    pub d_qkv: Rows,
    pub d_alphas: Rows,
    pub d_betas: Rows,
}

/// Differentiates [`gated_delta_rule`](crate::ops::gated_delta_rule). `sequence_lens` has the number of rows that each
/// sequence has.
pub(crate) fn gated_delta_rule_backward(
    pool: &Pool,
    inputs: &DeltaInputs,
    d_output: &Rows,
    sequence_lens: &[usize],
) -> DeltaGradients {
    let shape = inputs.shape;
    let mut tasks = Vec::new();
    let mut first_row = 0;
    for len in sequence_lens {
        for index in 0..shape.value_heads {
            tasks.push((Head { inputs, index }, first_row..first_row + len));
        }
        first_row += len;
    }
    let results = pool.map(&tasks, |(head, rows)| head.backward(rows.clone(), d_output));

    let mut all = DeltaGradients {
        d_qkv: Rows::zeros(first_row, shape.channels()),
        d_alphas: Rows::zeros(first_row, shape.value_heads),
        d_betas: Rows::zeros(first_row, shape.value_heads),
    };
    for ((head, rows), gradients) in tasks.into_iter().zip(results) {
        for (row, token) in rows.rev().zip(gradients) {
            // Several value heads may share a query and a key, whose gradients add up.
            for (column, vector) in head.columns().into_iter().zip([token.query, token.key, token.value]) {
                add_assign(&mut all.d_qkv.row_mut(row)[column..], &vector);
            }
            all.d_alphas.row_mut(row)[head.index] = token.alpha;
            all.d_betas.row_mut(row)[head.index] = token.beta;
        }
    }
    all
}

/// One token's inputs to one head, or their gradients.
struct TokenInputs {
    query: Vec<f32>,
    key: Vec<f32>,
    value: Vec<f32>,
    alpha: f32,
    beta: f32,
}

/// Returns the row vector `x·matrix`.
fn times_matrix(x: &[f32], matrix: &Rows) -> Vec<f32> {
    let mut product = vec![0.0; matrix.width()];
    for (factor, row) in x.iter().zip(matrix.rows()) {
        for (sum, entry) in product.iter_mut().zip(row) {
            *sum += factor * entry;
        }
    }
    product
}

/// Returns the row vector `x·matrixᵀ`.
fn times_transposed(x: &[f32], matrix: &Rows) -> Vec<f32> {
    let isa = Isa::best();
    matrix.rows().map(|row| isa.dot(x, row)).collect()
}

/// Computes `matrix += factor·leftᵀ·right`.
fn add_outer_product(matrix: &mut Rows, factor: f32, left: &[f32], right: &[f32]) {
    for (row, left) in matrix.rows_mut().zip(left) {
        for (entry, right) in row.iter_mut().zip(right) {
            *entry += factor * left * right;
        }
    }
}

impl TokenInputs {
    /// Returns `v − k·S'`, by which the decayed `state` misses this token's value.
    fn prediction_error(&self, state: &Rows) -> Vec<f32> {
        let mut error = times_matrix(&self.key, state);
        for (error, value) in error.iter_mut().zip(&self.value) {
            *error = value - self.alpha * *error;
        }
        error
    }

    /// Returns the state after this token, given the one before it.
    fn next_state(&self, state: &Rows) -> Rows {
        let mut next = state.clone();
        next.scale(self.alpha);
        add_outer_product(&mut next, self.beta, &self.key, &self.prediction_error(state));
        next
    }

    /// Takes `d_state` from after this token to before it, and returns the gradients of the token's inputs.
    fn backward(&self, before: &Rows, after: &Rows, d_output: &[f32], d_state: &mut Rows) -> Self {
        let isa = Isa::best();
        let error = self.prediction_error(before);
        add_outer_product(d_state, 1.0, &self.query, d_output);

        let mut d_value = times_matrix(&self.key, d_state);
        let d_beta = isa.dot(&d_value, &error);
        scale(&mut d_value, self.beta);
        let mut d_key = times_transposed(&error, d_state);
        for (d_key, through_prediction) in d_key.iter_mut().zip(times_transposed(&d_value, before)) {
            *d_key = self.beta * *d_key - self.alpha * through_prediction;
        }
        add_outer_product(d_state, -1.0, &self.key, &d_value);

        let d_alpha = isa.dot(d_state, before);
        d_state.scale(self.alpha);
        Self {
            query: times_transposed(d_output, after),
            key: d_key,
            value: d_value,
            alpha: d_alpha,
            beta: d_beta,
        }
    }
}

/// One value head.
struct Head<'a> {
    inputs: &'a DeltaInputs<'a>,
    index: usize,
}

impl Head<'_> {
    /// The columns of `qkv` at which the head's query, key and value start.
    fn columns(&self) -> [usize; 3] {
        let shape = self.inputs.shape;
        let query = self.index % shape.key_heads * shape.head_dim;
        [
            query,
            shape.key_width() + query,
            2 * shape.key_width() + self.index * shape.head_dim,
        ]
    }

    /// The head's query, key and value in `row`, before normalization.
    fn vectors(&self, row: usize) -> [&[f32]; 3] {
        let head_dim = self.inputs.shape.head_dim;
        self.columns()
            .map(|column| &self.inputs.qkv.row(row)[column..][..head_dim])
    }

    /// The length that a query is normalized to. That of a key is 1.
    fn query_length(&self) -> f32 {
        1.0 / (self.inputs.shape.head_dim as f32).sqrt()
    }

    fn inverse_length(&self, x: &[f32]) -> f32 {
        1.0 / (Isa::best().dot(x, x) + self.inputs.epsilon).sqrt()
    }

    /// The inputs of the token in `row`, with its query and key normalized.
    fn token(&self, row: usize) -> TokenInputs {
        let [mut query, mut key, value] = self.vectors(row).map(Vec::from);
        for (vector, length) in [(&mut query, self.query_length()), (&mut key, 1.0)] {
            let factor = length * self.inverse_length(vector);
            scale(vector, factor);
        }
        TokenInputs {
            query,
            key,
            value,
            alpha: self.inputs.alphas.row(row)[self.index],
            beta: self.inputs.betas.row(row)[self.index],
        }
    }

    /// Turns the gradient of `x` normalized to `length` into the gradient of `x`.
    fn normalization_backward(&self, x: &[f32], length: f32, gradient: &mut [f32]) {
        let inverse = self.inverse_length(x);
        let along_x = Isa::best().dot(x, gradient) * inverse * inverse;
        for (d, x) in gradient.iter_mut().zip(x) {
            *d = length * inverse * (*d - along_x * x);
        }
    }

    /// Returns the gradients of each token of the sequence in `rows`, from the last token to the first.
    fn backward(&self, rows: Range<usize>, d_output: &Rows) -> Vec<TokenInputs> {
        let head_dim = self.inputs.shape.head_dim;
        let mut checkpoints = Vec::new();
        let mut state = Rows::zeros(head_dim, head_dim);
        for chunk in split_range(rows, CHECKPOINT_INTERVAL) {
            checkpoints.push((chunk.clone(), state.clone()));
            for row in chunk {
                state = self.token(row).next_state(&state);
            }
        }

        let mut gradients = Vec::new();
        let mut d_state = Rows::zeros(head_dim, head_dim);
        for (chunk, first_state) in checkpoints.into_iter().rev() {
            let tokens: Vec<TokenInputs> = chunk.clone().map(|row| self.token(row)).collect();
            let mut states = vec![first_state];
            for (index, token) in tokens.iter().enumerate() {
                states.push(token.next_state(&states[index]));
            }
            for (index, row) in chunk.enumerate().rev() {
                let d_head = &d_output.row(row)[self.index * head_dim..][..head_dim];
                let mut d_token = tokens[index].backward(&states[index], &states[index + 1], d_head, &mut d_state);
                let [query, key, _] = self.vectors(row);
                self.normalization_backward(query, self.query_length(), &mut d_token.query);
                self.normalization_backward(key, 1.0, &mut d_token.key);
                gradients.push(d_token);
            }
        }
        gradients
    }
}
