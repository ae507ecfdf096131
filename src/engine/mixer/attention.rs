//! Attention. In the shapes, T is tokens, H heads, G key-value heads and D a head's width.

use super::{Batch, Mixer, State};
use crate::arch::{self, Hyperparameters, RopePairs};
use crate::common::ranges;
use crate::engine::BATCH;
use crate::engine::finder::Finder;
use crate::engine::norm::Norm;
use crate::engine::observer::Producer;
use crate::ops::{self, Linear, Pool, Product, Queries, Rows};

pub(super) struct Attention {
    shape: arch::Layer,
    rope_pairs: RopePairs,
    query: Linear,
    /// Absent in a layer that reads another's cache.
    key_and_value: Option<[Linear; 2]>,
    query_norm: Option<Norm>,
    key_norm: Option<Norm>,
    value_norm: Option<Norm>,
    head_gate: Option<Linear>,
    output: Linear,
}

/// Q, K or V (0, 1 or 2), whether or not they are fused.
fn projection(find: &Finder, shape: &arch::Layer, which: usize) -> Linear {
    if !find.has("attn_qkv") {
        return find.matrix(["attn_q", "attn_k", "attn_v"][which], 0);
    }
    let widths = [shape.query_width(), shape.kv_width(), shape.kv_width()];
    let start = widths[..which].iter().sum();
    find.rows("attn_qkv", start..start + widths[which])
}

impl Attention {
    pub fn load(find: &Finder, hyperparameters: &Hyperparameters, index: usize) -> Self {
        let family = hyperparameters.family;
        let shape = hyperparameters.layers[index].clone();
        Self {
            rope_pairs: family.rope_pairs,
            query: projection(find, &shape, 0),
            key_and_value: (shape.cache_layer == index).then(|| [1, 2].map(|which| projection(find, &shape, which))),
            query_norm: find.optional_norm("attn_q_norm"),
            key_norm: find.optional_norm("attn_k_norm"),
            value_norm: family.value_norm.then(|| find.plain_norm(shape.head_dim)),
            head_gate: find.optional_matrix("attn_gate"),
            output: find.matrix("attn_output", 0),
            shape,
        }
    }

    fn projections(&self) -> impl Iterator<Item = &Linear> {
        [&self.query].into_iter().chain(self.key_and_value.iter().flatten())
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
        self.projections().chain(&self.head_gate).collect()
    }

    /// Returns the queries: [T, H·D].
    fn absorb(&self, pool: &Pool, input: &Rows, batch: &mut Batch) -> Rows {
        let products = Vec::from_iter(self.projections().map(|weights| Product::plain(weights, input)));
        let mut results = ops::multiply(pool, &products);
        let angles = self.shape.rope.map(|rope| batch.angles(rope));
        for (rows, norm) in results.iter_mut().zip([&self.query_norm, &self.key_norm]) {
            rows.update(pool, |token, row| {
                if let Some(norm) = norm {
                    norm.apply_in_place(row);
                }
                if let Some(angles) = angles {
                    for head in row.chunks_exact_mut(self.shape.head_dim) {
                        angles.turn(token, self.rope_pairs, head);
                    }
                }
            });
        }
        if let [_, keys, values] = &mut results[..] {
            if let Some(norm) = &self.value_norm {
                values.update(pool, |_, row| norm.apply_in_place(row));
            }
            self.store(pool, keys, values, batch);
        }
        results.swap_remove(0)
    }

    /// The heads' results, side by side: [T, H·D].
    fn emit(&self, pool: &Pool, input: Rows, queries: Rows, batch: &Batch) -> Rows {
        let mut sequences = Vec::new();
        for span in &batch.spans {
            let State::KeysAndValues { cache, .. } = &span.states[self.shape.cache_layer] else {
                unreachable!("a cache lasts as long as a layer reads it")
            };
            // Cut as a session would cut it, a text gives the same sums when it goes through in one pass.
            sequences.extend(ranges::cut(span.positions.clone(), BATCH).map(|positions| Queries { cache, positions }));
        }
        let mut heads = ops::attend(pool, &queries, &sequences, self.shape.score_scale, self.shape.window);
        if let Some(gate) = &self.head_gate {
            for (head, z) in heads
                .chunks_exact_mut(self.shape.head_dim)
                .zip(gate.apply(pool, &input).iter())
            {
                let share = 1.0 / (1.0 + (-z).exp());
                head.iter_mut().for_each(|x| *x *= share);
            }
        }
        heads
    }

    fn producer(&self) -> Producer<'_> {
        match &self.key_and_value {
            Some([_, value]) if value.bias.is_none() && self.value_norm.is_none() => Producer::Rows {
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
