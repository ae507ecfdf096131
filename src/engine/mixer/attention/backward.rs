//! The backward pass of an attention layer, which undoes the steps of `mod.rs` from the last to the first. A name that
//! starts with `d_` is the gradient of the activation of that name.

use super::{Attention, apply_output_gates};
use crate::arch::AttentionGate;
use crate::engine::mixer::{Batch, MixerGradients};
use crate::engine::norm::Norm;
use crate::ops::{self, Pool, Rows};

/// Returns the gradient of the `gates` that turned the heads into `mixed`. Each gate scales one head or one channel.
fn gate_gradients(pool: &Pool, gates: &Rows, mixed: &Rows, d_mixed: &Rows) -> Rows {
    let channels_per_gate = mixed.width() / gates.width();
    let mut d_gates = gates.clone();
    d_gates.update(pool, |token, row| {
        let outputs = mixed.row(token).chunks_exact(channels_per_gate);
        let d_outputs = d_mixed.row(token).chunks_exact(channels_per_gate);
        for ((gate, output), d_output) in row.iter_mut().zip(outputs).zip(d_outputs) {
            let product: f32 = output.iter().zip(d_output).map(|(x, d)| x * d).sum();
            *gate = product * (1.0 - ops::sigmoid(*gate));
        }
    });
    d_gates
}

impl Attention {
    /// Implements [`Mixer::backward`](crate::engine::mixer::Mixer::backward).
    pub(super) fn differentiate(&self, pool: &Pool, input: &Rows, d_mixed: Rows, batch: &mut Batch) -> MixerGradients {
        let projected = self.project(pool, input);
        let queries = self.rotate_and_cache(pool, projected.clone(), batch);
        let (queries, gates) = self.queries_and_gates(pool, input, queries);

        let mut d_heads = d_mixed.clone();
        if let Some(gates) = &gates {
            apply_output_gates(pool, &mut d_heads, gates);
        }
        let attention = ops::attend_backward(pool, &queries, &d_heads, &self.cached_sequences(batch), self.options());
        let (mut mixed, mut d_queries) = (attention.output, attention.d_queries);
        let mut d_head_gates = None;
        if let Some(gates) = &gates {
            apply_output_gates(pool, &mut mixed, gates);
            let d_gates = gate_gradients(pool, gates, &mixed, &d_mixed);
            if self.shape.gate == Some(AttentionGate::PerChannel) {
                d_queries = self.interleave_queries_and_gates(&d_queries, &d_gates);
            } else {
                d_head_gates = Some(d_gates);
            }
        }

        if self.temperature_scale != 0.0 {
            self.scale_queries_by_position(&mut d_queries, batch);
        }
        let (stride, norm) = (self.shape.query_rows(), self.query_norm.as_ref());
        self.norm_and_rope_backward(pool, &projected[0], &mut d_queries, stride, norm, batch);

        let mut d_projections = vec![d_queries];
        let d_cache = [attention.d_keys, attention.d_values];
        d_projections.extend(self.cache_backward(pool, &projected[1..], d_cache, batch));
        d_projections.extend(d_head_gates);
        MixerGradients { mixed, d_projections }
    }

    /// Turns the gradients of the cached keys and values into those of `projected`, which has the outputs of the K and V
    /// projections that this layer has. A layer that has neither leaves the gradients for the cache's owner.
    fn cache_backward(&self, pool: &Pool, projected: &[Rows], mut d_cache: [Rows; 2], batch: &mut Batch) -> Vec<Rows> {
        if let Some(from_later_layers) = batch.cache_gradients.remove(&self.shape.cache_layer) {
            for (sum, later) in d_cache.iter_mut().zip(&from_later_layers) {
                sum.add(pool, later);
            }
        }
        let (Some(keys), Some(values)) = (projected.first(), projected.last()) else {
            batch.cache_gradients.insert(self.shape.cache_layer, d_cache);
            return Vec::new();
        };
        let [mut d_keys, mut d_values] = d_cache;
        self.norm_and_rope_backward(
            pool,
            keys,
            &mut d_keys,
            self.shape.head_dim,
            self.key_norm.as_ref(),
            batch,
        );
        if let Some(norm) = &self.value_norm {
            norm.backward(pool, values, &mut d_values);
        }
        if projected.len() == 1 {
            // The keys also served as values.
            d_keys.add(pool, &d_values);
            return vec![d_keys];
        }
        vec![d_keys, d_values]
    }

    /// Differentiates [`Self::norm_and_rope`] in place. `heads` are as they were before it.
    fn norm_and_rope_backward(
        &self,
        pool: &Pool,
        heads: &Rows,
        d_heads: &mut Rows,
        stride: usize,
        norm: Option<&Norm>,
        batch: &mut Batch,
    ) {
        let head_dim = self.shape.head_dim;
        let rope_table = self.shape.rope.map(|rope| batch.rope_table(rope));
        d_heads.update(pool, |token, row| {
            for (d_head, head) in row.chunks_exact_mut(stride).zip(heads.row(token).chunks_exact(stride)) {
                if let Some(table) = rope_table {
                    table.rotate_back(token, self.rope_pairs, &mut d_head[..head_dim]);
                }
                if let Some(norm) = norm {
                    norm.backward_row(&head[..head_dim], &mut d_head[..head_dim]);
                }
            }
        });
    }

    /// The inverse of [`Self::split_queries_and_gates`].
    fn interleave_queries_and_gates(&self, queries: &Rows, gates: &Rows) -> Rows {
        let head_dim = self.shape.head_dim;
        let mut interleaved = Vec::with_capacity(2 * queries.len());
        for (query, gate) in queries.chunks_exact(head_dim).zip(gates.chunks_exact(head_dim)) {
            interleaved.extend_from_slice(query);
            interleaved.extend_from_slice(gate);
        }
        Rows::from_values(interleaved, 2 * queries.width())
    }
}
