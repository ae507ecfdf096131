//! The gated delta rule. A value head keeps a matrix H from keys to values, and for each token does:
//!
//! ```text
//! H = decay·H;   delta = strength·(value − key·H);   H = H + keyᵀ·delta;   result = query·H
//! ```
//!
//! Within a chunk of tokens, H is the matrix that the chunk began with plus the deltas so far. So all that touches H is
//! three matrix products for the whole chunk, and only the deltas are found one after another.

use ggmill_kernels::{Isa, STRIP, View, ViewMut};

use super::{Continuation, Pool, Rows};
use crate::arch::DeltaNet;

/// Tokens in a chunk. Its keys are the columns of a product, which come in strips.
pub(crate) const CHUNK: usize = STRIP;
/// What has faded below this counts as gone, since subnormal numbers are slow.
const FADED: f32 = 1e-20;

/// Each has a row for each token of each sequence.
pub(crate) struct DeltaInputs<'a> {
    pub net: DeltaNet,
    /// All queries, then all keys, then all values. Queries and keys are not normalised yet.
    pub channels: &'a Rows,
    /// With a column for each value head.
    pub decays: &'a Rows,
    pub strengths: &'a Rows,
    pub epsilon: f32,
}

/// The numbers in all heads' matrices, whose rows are padded to whole strips.
pub(crate) fn delta_memory_len(net: DeltaNet) -> usize {
    net.value_width() * net.head_dim.next_multiple_of(STRIP)
}

/// The value heads' results, side by side. A sequence's memory is its heads' matrices.
pub(crate) fn delta_rule(pool: &Pool, inputs: &DeltaInputs, sequences: Vec<Continuation>) -> Rows {
    let net = inputs.net;
    let mut result = Rows::scratch(inputs.channels.count(), net.value_width());
    let mut rest = &mut result[..];
    let mut heads = Vec::new();
    let mut first_row = 0;
    for Continuation { tokens, memory } in sequences {
        let out = rest
            .split_off_mut(..tokens * net.value_width())
            .expect("the sequences have as many tokens as there are rows");
        let outs = ViewMut::new(out, net.value_width()).tiles(tokens.max(1), net.head_dim);
        let matrices = memory.chunks_exact_mut(delta_memory_len(net) / net.value_heads);
        for (index, (matrix, (_, _, out))) in matrices.zip(outs).enumerate() {
            heads.push((Head { inputs, index, matrix }, first_row, out));
        }
        first_row += tokens;
    }
    pool.for_each(heads, |(mut head, first_row, out)| {
        for (token, _, out) in out.tiles(CHUNK, net.head_dim) {
            head.take_chunk(first_row + token, out);
        }
    });
    result
}

/// One value head of one sequence.
struct Head<'a> {
    inputs: &'a DeltaInputs<'a>,
    index: usize,
    matrix: &'a mut [f32],
}

fn scale(row: &mut [f32], factor: f32) {
    row.iter_mut().for_each(|x| *x *= factor);
}

fn faded(share: f32, decay: f32) -> f32 {
    if share * decay < FADED { 0.0 } else { share * decay }
}

impl Head<'_> {
    /// The chunk's keys at length 1, and below them its queries at length 1/√D.
    fn keys_and_queries(&self, first_row: usize, tokens: usize) -> Rows {
        let DeltaInputs {
            net, channels, epsilon, ..
        } = *self.inputs;
        let query_column = self.index % net.key_heads * net.head_dim;
        let mut stacked = Rows::scratch(2 * tokens, net.head_dim);
        for (row, vector) in stacked.rows_mut().enumerate() {
            let (column, length) = match row < tokens {
                true => (net.key_width() + query_column, 1.0),
                false => (query_column, 1.0 / (net.head_dim as f32).sqrt()),
            };
            vector.copy_from_slice(&channels.row(first_row + row % tokens)[column..][..net.head_dim]);
            scale(vector, length / (Isa::best().dot(vector, vector) + epsilon).sqrt());
        }
        stacked
    }

    fn take_chunk(&mut self, first_row: usize, mut out: ViewMut) {
        let isa = Isa::best();
        let DeltaInputs {
            net,
            channels,
            decays,
            strengths,
            ..
        } = *self.inputs;
        let tokens = out.rows();
        let padded = self.matrix.len() / net.head_dim;
        let stacked = self.keys_and_queries(first_row, tokens);
        let mut key_columns = Rows::zeros(net.head_dim, CHUNK);
        for (token, key) in stacked.rows().take(tokens).enumerate() {
            key_columns.rows_mut().zip(key).for_each(|(row, x)| row[token] = *x);
        }

        // What each key and query recalls of the matrix, and how much it has in common with each key.
        let mut recalled = Rows::zeros(2 * tokens, padded);
        isa.multiply_add(stacked.view(), View::new(self.matrix, padded), recalled.view_mut());
        let mut overlaps = Rows::zeros(2 * tokens, CHUNK);
        isa.multiply_add(stacked.view(), key_columns.view(), overlaps.view_mut());
        let (deltas, results) = recalled.split_at_mut(tokens * padded);

        // How much is left, at the present token, of the first matrix and of each delta so far.
        let mut matrix_share = 1.0;
        let mut delta_shares = [0.0; CHUNK];
        let value_column = 2 * net.key_width() + self.index * net.head_dim;
        for token in 0..tokens {
            let [decay, strength] = [decays, strengths].map(|gates| gates.row(first_row + token)[self.index]);
            matrix_share = faded(matrix_share, decay);
            delta_shares[..token]
                .iter_mut()
                .for_each(|share| *share = faded(*share, decay));
            delta_shares[token] = 1.0;
            for (row, factor) in [(token, -strength), (tokens + token, 1.0)] {
                overlaps
                    .row_mut(row)
                    .iter_mut()
                    .zip(delta_shares)
                    .for_each(|(overlap, share)| *overlap *= factor * share);
            }

            let (earlier, later) = deltas.split_at_mut(token * padded);
            let delta = &mut later[..padded];
            let value = &channels.row(first_row + token)[value_column..][..net.head_dim];
            delta
                .iter_mut()
                .zip(value)
                .for_each(|(x, value)| *x = strength * (value - matrix_share * *x));
            let weights = overlaps.view().part(token..token + 1, 0..token);
            isa.multiply_add(weights, View::new(earlier, padded), ViewMut::new(delta, padded));
            scale(&mut results[token * padded..][..padded], matrix_share);
        }

        let weights = overlaps.view().part(tokens..2 * tokens, 0..tokens);
        isa.multiply_add(weights, View::new(deltas, padded), ViewMut::new(results, padded));
        for (token, result) in results.chunks_exact(padded).enumerate() {
            out.row(token).copy_from_slice(&result[..net.head_dim]);
        }

        scale(self.matrix, matrix_share);
        deltas
            .chunks_exact_mut(padded)
            .zip(delta_shares)
            .for_each(|(delta, share)| scale(delta, share));
        let keys = key_columns.view().part(0..net.head_dim, 0..tokens);
        isa.multiply_add(keys, View::new(deltas, padded), ViewMut::new(self.matrix, padded));
    }
}
