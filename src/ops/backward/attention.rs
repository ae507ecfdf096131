//! The backward pass of causal grouped-query attention. For each head, with P for the attention weights:
//!
//! ```text
//! P = softmax(scale · Q·Kᵀ)        O = P·V
//! dV = Pᵀ·dO                       dP = dO·Vᵀ
//! dS = scale · P ⊙ (dP − rowsum(P ⊙ dP))
//! dQ = dS·K                        dK = dSᵀ·Q
//! ```
//!
//! P is computed again, for one tile of queries at a time. An attention sink has no value, so it only enlarges the
//! softmax's denominator, and the formulas stay as they are.
//!
//! In the shapes, T is the number of tokens in the batch, H and G are the numbers of query and KV heads, and D is the
//! dimension of a head. "Padded" means rounded up to the [`STRIP`] columns that the GEMM kernel takes at a time.

use std::ops::Range;

use ggmill_kernels::{Isa, STRIP, View, ViewMut};

use crate::common::ranges::split_range;
use crate::ops::{AttentionOptions, AttentionSequence, KvCache, Pool, Rows, scale};

/// The result of [`attend_backward`].
pub(crate) struct AttentionGradients {
    /// The output of the forward pass, which comes at little cost. `[T, H·D]`
    pub output: Rows,
    /// `[T, H·D]`
    pub d_queries: Rows,
    /// `[T, G·D]`
    pub d_keys: Rows,
    /// `[T, G·D]`
    pub d_values: Rows,
}

/// Differentiates [`attend`](crate::ops::attend). `queries` and `d_output` are `[T, H·D]`, and there must be at least
/// one sequence.
pub(crate) fn attend_backward(
    pool: &Pool,
    queries: &Rows,
    d_output: &Rows,
    sequences: &[AttentionSequence],
    options: AttentionOptions,
) -> AttentionGradients {
    let shape = sequences[0].cache.shape;
    let (tokens, head_dim) = (queries.count(), shape.head_dim);
    let group_width = queries.width() / shape.kv_heads;

    // Each task is one KV head of one sequence, with all the query heads that share it.
    let mut tasks = Vec::new();
    let mut first_row = 0;
    for sequence in sequences {
        let rows = first_row..first_row + sequence.positions.len();
        first_row = rows.end;
        for kv_head in 0..shape.kv_heads {
            tasks.push((sequence.cache, kv_head, rows.clone()));
        }
    }
    let results = pool.map(&tasks, |(cache, kv_head, rows)| {
        let columns = kv_head * group_width..(kv_head + 1) * group_width;
        KvHead::read(cache, *kv_head, rows.len(), options).backward(
            queries.view().part(rows.clone(), columns.clone()),
            d_output.view().part(rows.clone(), columns),
        )
    });

    let mut all = AttentionGradients {
        output: Rows::scratch(tokens, queries.width()),
        d_queries: Rows::scratch(tokens, queries.width()),
        d_keys: Rows::scratch(tokens, shape.kv_heads * head_dim),
        d_values: Rows::scratch(tokens, shape.kv_heads * head_dim),
    };
    for ((_, kv_head, rows), part) in tasks.into_iter().zip(results) {
        let place = |whole: &mut Rows, part: &Rows, width: usize| {
            let columns = kv_head * width..(kv_head + 1) * width;
            copy_into(whole.view_mut().part(rows.clone(), columns), part);
        };
        place(&mut all.output, &part.output, group_width);
        place(&mut all.d_queries, &part.d_queries, group_width);
        place(&mut all.d_keys, &part.d_keys, head_dim);
        place(&mut all.d_values, &part.d_values, head_dim);
    }
    all
}

/// Fills `target` from the top left corner of `source`, which may be larger because of padding.
fn copy_into(mut target: ViewMut, source: &Rows) {
    let columns = target.columns();
    for row in 0..target.rows() {
        target.row(row).copy_from_slice(&source.row(row)[..columns]);
    }
}

/// Returns `a·b`. The width of `b` must be padded.
fn product(a: View, b: View) -> Rows {
    let mut product = Rows::zeros(a.rows(), b.columns());
    Isa::best().multiply_add(a, b, product.view_mut());
    product
}

/// The keys and values of one KV head of one sequence, in both orientations. They are padded with zeros.
struct KvHead<'a> {
    index: usize,
    head_dim: usize,
    options: AttentionOptions<'a>,
    /// `[padded positions, padded D]`
    keys: Rows,
    values: Rows,
    /// `[padded D, padded positions]`
    keys_transposed: Rows,
    values_transposed: Rows,
}

impl<'a> KvHead<'a> {
    /// Reads the first `len` positions of KV head `index`. The cache offers only products, so this multiplies by the
    /// identity.
    fn read(cache: &KvCache, index: usize, len: usize, options: AttentionOptions<'a>) -> Self {
        let (head_dim, padded_dim) = (cache.shape.head_dim, cache.shape.padded_value_dim());
        let mut identity = Rows::zeros(padded_dim, padded_dim);
        for row in 0..padded_dim {
            identity.row_mut(row)[row] = 1.0;
        }
        let mut keys_transposed = Rows::zeros(padded_dim, len.next_multiple_of(STRIP));
        let mut values = Rows::zeros(len.next_multiple_of(STRIP), padded_dim);
        for positions in split_range(0..len, STRIP) {
            let (start, count) = (positions.start, positions.len());
            cache.add_scores(
                index,
                start,
                identity.view().part(0..head_dim, 0..head_dim),
                keys_transposed.view_mut().part(0..head_dim, start..start + STRIP),
            );
            cache.add_weighted_values(
                index,
                start,
                identity.view().part(0..count, 0..count),
                values.view_mut().part(positions, 0..padded_dim),
            );
        }
        Self {
            index,
            head_dim,
            options,
            keys: keys_transposed.transposed(),
            values_transposed: values.transposed(),
            keys_transposed,
            values,
        }
    }

    /// The first position that the token at `position` attends to.
    fn first_visible(&self, position: usize) -> usize {
        self.options
            .window
            .map_or(0, |window| (position + 1).saturating_sub(window))
    }

    /// Returns P for the `queries` of one query `head`, which start at `first_token`, over `positions`.
    fn attention_weights(&self, queries: View, head: usize, first_token: usize, positions: Range<usize>) -> Rows {
        let isa = Isa::best();
        let sink = self.options.sinks.map_or(f32::MIN, |sinks| sinks[head]);
        let mut weights = product(
            queries,
            self.keys_transposed.view().part(0..self.head_dim, positions.clone()),
        );
        for (row, token) in weights.rows_mut().zip(first_token..) {
            scale(row, self.options.scale);
            row[..self.first_visible(token) - positions.start].fill(f32::NEG_INFINITY);
            row[token + 1 - positions.start..].fill(f32::NEG_INFINITY);
            let max = isa.max(row, sink);
            let denominator = isa.exponentiate(row, max) + (sink - max).exp();
            scale(row, 1.0 / denominator);
        }
        weights
    }

    /// Differentiates all the query heads that share this KV head. `queries` and `d_output` have those side by side.
    /// The gradients of the keys and the values have padding at their ends.
    fn backward(&self, queries: View, d_output: View) -> AttentionGradients {
        let isa = Isa::best();
        let (len, head_dim, padded_dim) = (queries.rows(), self.head_dim, self.keys.width());
        let group_size = queries.columns() / head_dim;
        let mut output = Rows::scratch(len, queries.columns());
        let mut d_queries = Rows::scratch(len, queries.columns());
        // These two are accumulated transposed, so that only small tiles need transposing, and never P.
        let mut d_keys = Rows::zeros(head_dim, self.keys.count());
        let mut d_values = Rows::zeros(head_dim, self.keys.count());

        for (head, columns) in (self.index * group_size..).zip(split_range(0..queries.columns(), head_dim)) {
            for tokens in split_range(0..len, STRIP) {
                let positions = self.first_visible(tokens.start) / STRIP * STRIP..tokens.start + STRIP;
                let query_tile = Rows::from_view(queries.part(tokens.clone(), columns.clone()));
                let d_output_tile = Rows::from_view(d_output.part(tokens.clone(), columns.clone()));
                let weights = self.attention_weights(query_tile.view(), head, tokens.start, positions.clone());

                let values_transposed = self.values_transposed.view().part(0..head_dim, positions.clone());
                let mut d_scores = product(d_output_tile.view(), values_transposed);
                for (d_row, row) in d_scores.rows_mut().zip(weights.rows()) {
                    let mean = isa.dot(d_row, row);
                    for (d, weight) in d_row.iter_mut().zip(row) {
                        *d = self.options.scale * weight * (*d - mean);
                    }
                }

                for (result, left, right) in [
                    (&mut output, &weights, &self.values),
                    (&mut d_queries, &d_scores, &self.keys),
                ] {
                    let tile = product(left.view(), right.view().part(positions.clone(), 0..padded_dim));
                    copy_into(result.view_mut().part(tokens.clone(), columns.clone()), &tile);
                }
                for (sum, left, right) in [
                    (&mut d_values, &d_output_tile, &weights),
                    (&mut d_keys, &query_tile, &d_scores),
                ] {
                    isa.multiply_add(
                        left.transposed().view(),
                        right.view(),
                        sum.view_mut().part(0..head_dim, positions.clone()),
                    );
                }
            }
        }
        AttentionGradients {
            output,
            d_queries,
            d_keys: d_keys.transposed(),
            d_values: d_values.transposed(),
        }
    }
}
