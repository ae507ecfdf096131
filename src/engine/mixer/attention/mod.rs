//! The attention layer: grouped-query self-attention (arXiv 2305.13245) with RoPE and a KV cache.
//!
//! ```text
//! q = rope(norm(x·Wqᵀ))                 [T, H·D]
//! k = rope(norm(x·Wkᵀ))                 [T, G·D]   appended to the cache K
//! v = norm(x·Wvᵀ)                       [T, G·D]   appended to the cache V
//! heads = softmax(scale · q·Kᵀ)·V       [T, H·D]   in ops/attention.rs
//! heads = heads ⊙ sigmoid(gate)         [T, H·D]
//! ```
//!
//! T is the number of tokens, H the number of query heads, G the number of KV heads, D the dimension of a head, and E
//! the model's width. The norms, RoPE and the gate are each optional. `forward.rs` applies the output projection.
//! In a model that is not causal, each text comes whole, and there is no cache.
//!
//! A channel is one element of a token's activation vector, and so one column of the matrix that reads it.

mod backward;

use super::{Batch, LayerState, Mixer, MixerGradients};
use crate::arch::{self, AttentionGate, Hyperparameters, RopePairs};
use crate::engine::norm::Norm;
use crate::engine::observer::Producer;
use crate::engine::tensor_loader::TensorLoader;
use crate::ops::{self, AttentionOptions, AttentionSequence, BidirectionalAttention, Linear, Matmul, Pool, Rows};

/// The weights and settings of one attention layer.
pub(super) struct Attention {
    shape: arch::Attention,
    is_causal: bool,
    rope_pairs: RopePairs,
    /// The projections Q, K and V, in that order. V is absent if the keys also serve as values. Both K and V are absent
    /// in a layer that reads the KV cache of an earlier one.
    qkv: Vec<Linear>,
    query_norm: Option<Norm>,
    key_norm: Option<Norm>,
    value_norm: Option<Norm>,
    /// The strength with which queries are scaled up at far positions, or 0 for not at all. In GGUF, it is
    /// `attention.temperature_scale`.
    temperature_scale: f32,
    /// The context length that the model had before it was extended.
    original_context: usize,
    /// The attention sinks: for each query head, a learned score that joins its softmax. `[H]`
    sinks: Option<Vec<f32>>,
    /// The projection that gives one output gate for each head. `[H, E]`
    head_gate: Option<Linear>,
    /// The output projection. `[E, H·D]`
    output: Linear,
}

/// Loads the first `count` of the projections Q, K and V, from a fused tensor or from those separate ones that exist.
fn load_qkv(loader: &TensorLoader, shape: &arch::Attention, count: usize) -> Vec<Linear> {
    if !loader.has("attn_qkv") {
        let stems = &["attn_q", "attn_k", "attn_v"][..count];
        return stems.iter().filter_map(|stem| loader.optional_matrix(stem)).collect();
    }
    let mut projections = Vec::new();
    let mut start = 0;
    for &rows in &shape.qkv_rows()[..count] {
        projections.push(loader.matrix_of_rows("attn_qkv", start..start + rows));
        start += rows;
    }
    projections
}

impl Attention {
    /// Loads the attention of layer `index`.
    pub fn load(
        loader: &TensorLoader,
        hyperparameters: &Hyperparameters,
        shape: arch::Attention,
        index: usize,
    ) -> Self {
        let family = hyperparameters.family;
        let has_own_cache = shape.cache_layer == index;
        let value_norm = if family.value_norm {
            Some(loader.unweighted_norm(shape.head_dim))
        } else {
            None
        };
        Self {
            shape,
            is_causal: family.is_causal,
            rope_pairs: family.rope_pairs,
            qkv: load_qkv(loader, &shape, if has_own_cache { 3 } else { 1 }),
            query_norm: loader.optional_norm("attn_q_norm"),
            key_norm: loader.optional_norm("attn_k_norm"),
            value_norm,
            temperature_scale: hyperparameters.attention_temperature_scale,
            original_context: hyperparameters.original_context,
            sinks: loader.optional_vector("attn_sinks.weight"),
            head_gate: loader.optional_matrix("attn_gate"),
            output: loader.matrix("attn_output"),
        }
    }

    /// Returns the outputs of the projections in `qkv`.
    fn project(&self, pool: &Pool, input: &Rows) -> Vec<Rows> {
        let matmuls: Vec<Matmul> = self.qkv.iter().map(|weights| Matmul::new(weights, input)).collect();
        ops::matmul_batch(pool, &matmuls)
    }

    /// Applies the norms and RoPE to the result of [`Self::project`], and appends K and V to the cache. Returns the
    /// queries.
    fn rotate_and_cache(&self, pool: &Pool, projected: Vec<Rows>, batch: &mut Batch) -> Rows {
        let mut projected = projected.into_iter();
        let mut queries = projected.next().expect("every layer has queries"); // [T, H·D]
        let query_stride = self.shape.query_rows();
        self.norm_and_rope(pool, &mut queries, query_stride, self.query_norm.as_ref(), batch);
        if self.temperature_scale != 0.0 {
            self.scale_queries_by_position(&mut queries, batch);
        }

        // A layer that shares an earlier layer's cache has no keys or values to add.
        let Some(mut keys) = projected.next() else {
            return queries;
        };
        // Without a V projection, the values are the keys as they are before their norm and RoPE.
        let mut values = projected.next().unwrap_or_else(|| keys.clone()); // [T, G·D]
        self.norm_and_rope(pool, &mut keys, self.shape.head_dim, self.key_norm.as_ref(), batch);
        if let Some(norm) = &self.value_norm {
            norm.apply_in_place(pool, &mut values);
        }
        self.append_to_caches(pool, &keys, &values, batch);
        queries
    }

    /// Applies the norms and RoPE to the result of [`Self::project`], and attends in both directions within each sequence.
    /// Returns the outputs of all heads. `[T, H·D]`
    fn attend_to_whole_texts(&self, pool: &Pool, mut projected: Vec<Rows>, batch: &mut Batch) -> Rows {
        let [queries, keys, values] = &mut projected[..] else {
            unreachable!("no family that attends in both directions shares keys or values")
        };
        let head_dim = self.shape.head_dim;
        self.norm_and_rope(pool, queries, head_dim, self.query_norm.as_ref(), batch);
        self.norm_and_rope(pool, keys, head_dim, self.key_norm.as_ref(), batch);
        let attention = BidirectionalAttention {
            queries,
            keys,
            values,
            head_dim,
            scale: self.shape.score_scale,
            reach: self.shape.window.map(|window| window / 2),
        };
        attention.attend(pool, &batch.sequence_lens())
    }

    /// Returns the queries alone, and the output gates if the layer has any.
    fn queries_and_gates(&self, pool: &Pool, input: &Rows, queries: Rows) -> (Rows, Option<Rows>) {
        if self.shape.gate == Some(AttentionGate::PerChannel) {
            let (queries, gates) = self.split_queries_and_gates(pool, &queries);
            (queries, Some(gates))
        } else {
            (queries, self.head_gate.as_ref().map(|gate| gate.apply(pool, input)))
        }
    }

    fn options(&self) -> AttentionOptions<'_> {
        AttentionOptions {
            scale: self.shape.score_scale,
            window: self.shape.window,
            sinks: self.sinks.as_deref(),
        }
    }

    /// Applies `norm` and then RoPE to each head of queries or keys. A head starts every `stride` columns, which is
    /// more than D if a gate follows each query.
    fn norm_and_rope(&self, pool: &Pool, heads: &mut Rows, stride: usize, norm: Option<&Norm>, batch: &mut Batch) {
        let rope_table = self.shape.rope.map(|rope| batch.rope_table(rope));
        heads.update(pool, |token, row| {
            for head in row.chunks_exact_mut(stride) {
                let head = &mut head[..self.shape.head_dim];
                if let Some(norm) = norm {
                    norm.apply_to_row(head);
                }
                if let Some(table) = rope_table {
                    table.rotate(token, self.rope_pairs, head);
                }
            }
        });
    }

    /// Multiplies each query by `1 + temperature scale · ln(1 + ⌊position / original context⌋)`, as Ministral 3 does.
    fn scale_queries_by_position(&self, queries: &mut Rows, batch: &Batch) {
        let positions = batch.sequences.iter().flat_map(|sequence| sequence.positions.clone());
        for (query, position) in queries.rows_mut().zip(positions) {
            let factor = 1.0 + self.temperature_scale * ((position / self.original_context) as f32).ln_1p();
            ops::scale(query, factor);
        }
    }

    /// Appends the batch's keys and values, both `[T, G·D]`, to the cache of each sequence.
    fn append_to_caches(&self, pool: &Pool, keys: &Rows, values: &Rows, batch: &mut Batch) {
        let mut first_row = 0;
        for sequence in &mut batch.sequences {
            let LayerState::Attention { cache, .. } = &mut sequence.layer_states[self.shape.cache_layer] else {
                unreachable!("a layer that has keys has a cache")
            };
            let rows = first_row..first_row + sequence.positions.len();
            first_row = rows.end;
            cache.store(pool, sequence.positions.start, rows, keys, values);
        }
    }

    /// Pairs each sequence that still has tokens in the batch with the KV cache that this layer reads.
    fn cached_sequences<'a>(&self, batch: &'a Batch) -> Vec<AttentionSequence<'a>> {
        let mut sequences = Vec::new();
        for sequence in &batch.sequences {
            let LayerState::Attention { cache, .. } = &sequence.layer_states[self.shape.cache_layer] else {
                unreachable!("a cache lasts as long as a layer reads it")
            };
            if !sequence.positions.is_empty() {
                let positions = sequence.positions.clone();
                sequences.push(AttentionSequence { cache, positions });
            }
        }
        sequences
    }

    /// Splits the output of a query projection in which each head's query is followed by its gates, `[T, H·2D]`, into
    /// the queries and the gates, each `[T, H·D]`.
    fn split_queries_and_gates(&self, pool: &Pool, interleaved: &Rows) -> (Rows, Rows) {
        let head_dim = self.shape.head_dim;
        let extract = |offset: usize| {
            let mut extracted = Rows::scratch(interleaved.count(), interleaved.width() / 2);
            extracted.update(pool, |token, row| {
                let pairs = interleaved.row(token).chunks_exact(2 * head_dim);
                for (head, pair) in row.chunks_exact_mut(head_dim).zip(pairs) {
                    head.copy_from_slice(&pair[offset..][..head_dim]);
                }
            });
            extracted
        };
        (extract(0), extract(head_dim))
    }
}

/// Multiplies `heads` (`[T, H·D]`) by the sigmoid of `gates`, which has a column for each head or for each channel.
fn apply_output_gates(pool: &Pool, heads: &mut Rows, gates: &Rows) {
    let channels_per_gate = heads.width() / gates.width();
    heads.update(pool, |token, row| {
        for (channels, &gate) in row.chunks_exact_mut(channels_per_gate).zip(gates.row(token)) {
            ops::scale(channels, ops::sigmoid(gate));
        }
    });
}

impl Mixer for Attention {
    fn input_projections(&self) -> Vec<&Linear> {
        let mut projections: Vec<&Linear> = self.qkv.iter().collect();
        if let Some(gate) = &self.head_gate {
            projections.push(gate);
        }
        projections
    }

    /// Computes Q, K and V, and appends K and V to the cache. Returns the queries, with any gates that are interleaved
    /// with them. A model that is not causal has no cache, so all its attention is done here.
    fn update_state(&self, pool: &Pool, input: &Rows, batch: &mut Batch) -> Rows {
        if !self.is_causal {
            return self.attend_to_whole_texts(pool, self.project(pool, input), batch);
        }
        self.rotate_and_cache(pool, self.project(pool, input), batch)
    }

    /// Attends to the cache, and applies any output gates. Returns the outputs of all heads, side by side. `[T, H·D]`
    fn mix(&self, pool: &Pool, input: Rows, queries: Rows, batch: &Batch) -> Rows {
        if !self.is_causal {
            return queries;
        }
        let (queries, gates) = self.queries_and_gates(pool, &input, queries);
        let mut heads = ops::attend(pool, &queries, &self.cached_sequences(batch), self.options());
        if let Some(gates) = gates {
            apply_output_gates(pool, &mut heads, &gates);
        }
        heads
    }

    fn backward(&self, pool: &Pool, input: &Rows, d_mixed: Rows, batch: &mut Batch) -> MixerGradients {
        self.differentiate(pool, input, d_mixed, batch)
    }

    /// Attention is linear in the values, so each row of the V projection scales one channel of every query head in its
    /// group, unless a bias or a norm comes between.
    fn producer(&self) -> Producer<'_> {
        match &self.qkv[..] {
            [_, _, value] if value.bias.is_none() && self.value_norm.is_none() => Producer::Rows {
                matrix: value,
                head_dim: self.shape.head_dim,
                repeats: self.shape.heads / self.shape.kv_heads,
            },
            _ => Producer::None,
        }
    }

    fn output_projection(&self) -> &Linear {
        &self.output
    }
}
