//! Attention. In the shapes, T is tokens, H heads, G key-value heads and D a head's width.

use super::{Batch, Mixer, State};
use crate::arch::{self, AttentionGate, Hyperparameters, RopePairs};

use crate::engine::norm::Norm;
use crate::engine::observer::Producer;
use crate::engine::tensor_loader::TensorLoader;
use crate::ops::{self, Linear, Pool, Product, Queries, Rows, Scoring};

pub(super) struct Attention {
    shape: arch::Attention,
    rope_pairs: RopePairs,
    /// Q, K and V. The last is absent if keys serve as values, and the last two in a layer that reads another's cache.
    projections: Vec<Linear>,
    query_norm: Option<Norm>,
    key_norm: Option<Norm>,
    value_norm: Option<Norm>,
    /// See [`Hyperparameters::query_growth`].
    query_growth: f32,
    original_context: usize,
    sinks: Option<Vec<f32>>,
    head_gate: Option<Linear>,
    output: Linear,
}

/// Q, K or V (0, 1 or 2), whether or not they are fused.
fn projection(find: &TensorLoader, shape: &arch::Attention, which: usize) -> Option<Linear> {
    if !find.has("attn_qkv") {
        return find.optional_matrix(["attn_q", "attn_k", "attn_v"][which]);
    }
    let rows = shape.qkv_rows();
    let start = rows[..which].iter().sum();
    Some(find.rows("attn_qkv", start..start + rows[which]))
}

impl Attention {
    pub fn load(find: &TensorLoader, hyperparameters: &Hyperparameters, shape: arch::Attention, index: usize) -> Self {
        let family = hyperparameters.family;
        let projections = if shape.cache_layer == index { 0..3 } else { 0..1 };
        Self {
            shape,
            rope_pairs: family.rope_pairs,
            projections: projections
                .filter_map(|which| projection(find, &shape, which))
                .collect(),
            query_norm: find.optional_norm("attn_q_norm"),
            key_norm: find.optional_norm("attn_k_norm"),
            value_norm: family.value_norm.then(|| find.plain_norm(shape.head_dim)),
            query_growth: hyperparameters.query_growth,
            original_context: hyperparameters.original_context,
            sinks: find.optional_vector("attn_sinks.weight"),
            head_gate: find.optional_matrix("attn_gate"),
            output: find.matrix("attn_output", 0),
        }
    }

    /// Normalises and turns the first D values of every `stride`.
    fn prepare(&self, pool: &Pool, rows: &mut Rows, stride: usize, norm: Option<&Norm>, batch: &mut Batch) {
        let angles = self.shape.rope.map(|rope| batch.angles(rope));
        rows.update(pool, |token, row| {
            for head in row.chunks_exact_mut(stride) {
                let head = &mut head[..self.shape.head_dim];
                if let Some(norm) = norm {
                    norm.apply_in_place(head);
                }
                if let Some(angles) = angles {
                    angles.turn(token, self.rope_pairs, head);
                }
            }
        });
    }

    fn grow(&self, queries: &mut Rows, batch: &Batch) {
        let positions = batch.spans.iter().flat_map(|span| span.positions.clone());
        for (query, position) in queries.rows_mut().zip(positions) {
            let gain = 1.0 + self.query_growth * ((position / self.original_context) as f32).ln_1p();
            query.iter_mut().for_each(|x| *x *= gain);
        }
    }

    /// The first half (0) or the second (1) of each head.
    fn half(&self, pool: &Pool, both: &Rows, which: usize) -> Rows {
        let head_dim = self.shape.head_dim;
        let mut half = Rows::scratch(both.count(), both.width() / 2);
        half.update(pool, |token, row| {
            let halves = both.row(token).chunks_exact(head_dim).skip(which).step_by(2);
            row.chunks_exact_mut(head_dim)
                .zip(halves)
                .for_each(|(to, from)| to.copy_from_slice(from));
        });
        half
    }

    /// Both are [T, G·D].
    fn store(&self, pool: &Pool, keys: &Rows, values: &Rows, batch: &mut Batch) {
        let mut first_row = 0;
        for span in &mut batch.spans {
            let State::KeysAndValues { cache, .. } = &mut span.states[self.shape.cache_layer] else {
                unreachable!("a layer that has keys has a cache")
            };
            let rows = first_row..first_row + span.positions.len();
            first_row = rows.end;
            cache.store(pool, span.positions.start, rows, keys, values);
        }
    }
}

impl Mixer for Attention {
    fn readers(&self) -> Vec<&Linear> {
        self.projections.iter().chain(&self.head_gate).collect()
    }

    /// Returns the queries, with their gates if they have any.
    fn absorb(&self, pool: &Pool, input: &Rows, batch: &mut Batch) -> Rows {
        let products = Vec::from_iter(self.projections.iter().map(|weights| Product::plain(weights, input)));
        let mut results = ops::multiply(pool, &products).into_iter();
        let mut queries = results.next().expect("every layer has queries");
        self.prepare(
            pool,
            &mut queries,
            self.shape.query_rows(),
            self.query_norm.as_ref(),
            batch,
        );
        if self.query_growth != 0.0 {
            self.grow(&mut queries, batch);
        }
        if let Some(mut keys) = results.next() {
            let mut values = results.next().unwrap_or_else(|| keys.clone());
            self.prepare(pool, &mut keys, self.shape.head_dim, self.key_norm.as_ref(), batch);
            if let Some(norm) = &self.value_norm {
                norm.apply_to_rows(pool, &mut values);
            }
            self.store(pool, &keys, &values, batch);
        }
        queries
    }

    /// The heads' results, side by side: [T, H·D].
    fn emit(&self, pool: &Pool, input: Rows, queries: Rows, batch: &Batch) -> Rows {
        let mut sequences = Vec::new();
        for span in &batch.spans {
            let State::KeysAndValues { cache, .. } = &span.states[self.shape.cache_layer] else {
                unreachable!("a cache lasts as long as a layer reads it")
            };
            let positions = span.positions.clone();
            sequences.extend((!positions.is_empty()).then_some(Queries { cache, positions }));
        }
        let scoring = Scoring {
            scale: self.shape.score_scale,
            window: self.shape.window,
            sinks: self.sinks.as_deref(),
        };
        let (queries, gates) = match self.shape.gate {
            Some(AttentionGate::ForEachChannel) => (self.half(pool, &queries, 0), Some(self.half(pool, &queries, 1))),
            _ => (queries, self.head_gate.as_ref().map(|gate| gate.apply(pool, &input))),
        };
        let mut heads = ops::attend(pool, &queries, &sequences, scoring);
        if let Some(gates) = gates {
            heads.update(pool, |token, row| {
                for (gated, &z) in row.chunks_exact_mut(row.len() / gates.width()).zip(gates.row(token)) {
                    let share = ops::sigmoid(z);
                    gated.iter_mut().for_each(|x| *x *= share);
                }
            });
        }
        heads
    }

    fn producer(&self) -> Producer<'_> {
        match self.projections.get(2) {
            Some(value) if value.bias.is_none() && self.value_norm.is_none() => Producer::Rows {
                matrix: value,
                head_dim: self.shape.head_dim,
                repeats: self.shape.heads / self.shape.kv_heads,
            },
            _ => Producer::None,
        }
    }

    fn output(&self) -> &Linear {
        &self.output
    }
}
