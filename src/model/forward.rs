//! The forward pass. In the shapes, T is tokens, E the model's width, H heads, G key-value heads and D a head's width.

use std::ops::Range;

use super::{BATCH, Cache, LayerWeights, Model};
use crate::arch::Rope;
use crate::kernels::Isa;
use crate::ops::{self, Angles, Pool, Product, Queries, Rows};
use crate::source::Tensor;
use crate::tokenizer::Token;

/// Tokens that continue what a cache holds.
pub(crate) struct Sequence<'a> {
    pub cache: &'a mut Cache,
    pub tokens: &'a [Token],
    /// For how many of the last tokens a result is wanted.
    pub wanted: usize,
}

/// The sequences of one pass. Activations have a row for each of their tokens, one sequence after another.
pub(crate) struct Batch<'a> {
    spans: Vec<(&'a mut Cache, Range<usize>)>,
    /// Layers that have the same RoPE share these.
    angles: Vec<Angles>,
}

impl<'a> Batch<'a> {
    pub fn new(spans: Vec<(&'a mut Cache, Range<usize>)>) -> Self {
        assert!(spans.iter().all(|(cache, positions)| positions.end <= cache.context()));
        Self { spans, angles: Vec::new() }
    }

    fn angles(&mut self, rope: Rope, divisors: Option<&[f32]>) -> &Angles {
        let known = self.angles.iter().position(|angles| angles.rope == rope);
        let index = known.unwrap_or_else(|| {
            let positions: Vec<_> = self.spans.iter().flat_map(|(_, positions)| positions.clone()).collect();
            self.angles.push(Angles::new(rope, divisors, &positions));
            self.angles.len() - 1
        });
        &self.angles[index]
    }

    /// Keeps the last `wanted` tokens of each sequence, and returns the rows that they had.
    fn keep_last(&mut self, wanted: &[usize]) -> Vec<usize> {
        let (mut rows, mut end) = (Vec::new(), 0);
        for ((_, positions), &wanted) in self.spans.iter_mut().zip(wanted) {
            end += positions.len();
            rows.extend(end - wanted..end);
            positions.start = positions.end - wanted;
        }
        self.angles.clear();
        rows
    }
}

fn look_up(pool: &Pool, table: &Tensor, tokens: &[Token], scale: f32) -> Rows {
    let mut rows = Rows::scratch(tokens.len(), table.row_len());
    rows.update(pool, |index, row| {
        table.decode_rows(tokens[index] as usize..tokens[index] as usize + 1, row);
        row.iter_mut().for_each(|x| *x *= scale);
    });
    rows
}

impl Model {
    /// Continues `cache` with any number of tokens. Returns the final states of the last `wanted`.
    pub fn read(&self, pool: &Pool, cache: &mut Cache, tokens: &[Token], wanted: usize) -> Rows {
        let (mut states, mut left) = (Vec::new(), tokens.len());
        for tokens in tokens.chunks(BATCH) {
            left -= tokens.len();
            let wanted = wanted.saturating_sub(left).min(tokens.len());
            states.extend_from_slice(&self.forward(pool, vec![Sequence { cache, tokens, wanted }]));
        }
        Rows::from_values(states, self.blueprint.width)
    }

    /// One pass, of at most [`BATCH`] tokens for each sequence. Returns the wanted tokens' final states: [T, E].
    pub fn forward(&self, pool: &Pool, sequences: Vec<Sequence>) -> Rows {
        self.forward_with(pool, sequences, |index, run| run(&self.layers[index]))
    }

    /// The same, with the weights of each layer lent by `with_layer`, which may load and drop them.
    pub fn forward_with(
        &self,
        pool: &Pool,
        sequences: Vec<Sequence>,
        with_layer: impl Fn(usize, &mut dyn FnMut(&LayerWeights)),
    ) -> Rows {
        let tokens: Vec<Token> = sequences.iter().flat_map(|sequence| sequence.tokens).copied().collect();
        let wanted: Vec<usize> = sequences.iter().map(|sequence| sequence.wanted).collect();
        let spans = sequences.into_iter().map(|Sequence { cache, tokens, .. }| {
            assert!(tokens.len() <= BATCH);
            let positions = cache.len..cache.len + tokens.len();
            (cache.len, cache.reached) = (positions.end, cache.reached.max(positions.end));
            (cache, positions)
        });
        let mut batch = Batch::new(spans.collect());
        let last_to_store = self.blueprint.layers.iter().map(|layer| layer.cache_layer).max();

        let mut x = self.embed(pool, &tokens); // [T, E]
        let mut layer_inputs = self.layer_inputs(pool, &tokens, &x);
        for index in 0..self.blueprint.layers.len() {
            with_layer(index, &mut |layer| {
                let mut a = self.norm(pool, &x, &layer.attention_norm); // [T, E]
                let mut queries = self.project(pool, layer, &a, &mut batch); // [T, H·D]
                if Some(index) == last_to_store && wanted.iter().sum::<usize>() < x.count() {
                    // All caches are written, so from here on only the wanted tokens matter.
                    let kept = batch.keep_last(&wanted);
                    for rows in [&mut x, &mut a, &mut queries].into_iter().chain(&mut layer_inputs) {
                        *rows = rows.select(kept.iter().copied());
                    }
                }
                let heads = self.attend(pool, layer, &a, &queries, &batch); // [T, H·D]
                self.join(
                    pool,
                    &mut x,
                    layer.attention_output.apply(pool, &heads),
                    layer.post_attention_norm.as_deref(),
                );

                let m = self.norm(pool, &x, &layer.feed_forward_norm); // [T, E]
                self.join(pool, &mut x, self.feed_forward(pool, layer, &m), layer.post_feed_forward_norm.as_deref());
                self.finish_layer(pool, layer, &mut x, layer_inputs.as_ref());
            });
        }
        self.norm(pool, &x, &self.output_norm)
    }

    /// From final states to [T, vocabulary].
    pub fn logits(&self, pool: &Pool, states: &Rows) -> Rows {
        let mut logits = self.output.apply(pool, states);
        if let Some(cap) = self.blueprint.logit_cap {
            pool.for_each(logits.chunks_mut(8192), |logits| {
                logits.iter_mut().for_each(|z| *z = cap * (*z / cap).tanh())
            });
        }
        logits
    }

    pub fn embed(&self, pool: &Pool, tokens: &[Token]) -> Rows {
        look_up(pool, &self.embedding, tokens, self.blueprint.embedding_scale)
    }

    /// The extra embeddings of all layers, side by side, in a family that has them.
    pub fn layer_inputs(&self, pool: &Pool, tokens: &[Token], embedded: &Rows) -> Option<Rows> {
        let (weights, width) = (self.layer_inputs.as_ref()?, self.blueprint.layer_input_width);
        let mut projected = weights.projection.apply(pool, embedded);
        projected.scale(1.0 / (self.blueprint.width as f32).sqrt());
        let mut inputs = self.norm(pool, &projected, &weights.norm);
        inputs.add(pool, &look_up(pool, &weights.embedding, tokens, (width as f32).sqrt()));
        inputs.scale(std::f32::consts::FRAC_1_SQRT_2);
        Some(inputs)
    }

    /// Normalises each run of `weight.len()` values.
    pub fn norm(&self, pool: &Pool, x: &Rows, weight: &[f32]) -> Rows {
        let mut normed = Rows::scratch(x.count(), x.width());
        normed.update(pool, |token, row| {
            row.copy_from_slice(x.row(token));
            self.norm_in_place(row, weight);
        });
        normed
    }

    fn norm_in_place(&self, row: &mut [f32], weight: &[f32]) {
        row.chunks_exact_mut(weight.len()).for_each(|run| Isa::best().rms_norm(run, weight, self.blueprint.epsilon));
    }

    /// Adds a block's result to the residual.
    pub fn join(&self, pool: &Pool, x: &mut Rows, result: Rows, norm: Option<&[f32]>) {
        x.add(
            pool,
            &match norm {
                Some(weight) => self.norm(pool, &result, weight),
                None => result,
            },
        );
    }

    /// Stores the tokens' keys and values ([T, G·D] each), and returns their queries.
    pub fn project(&self, pool: &Pool, layer: &LayerWeights, a: &Rows, batch: &mut Batch) -> Rows {
        let (family, shape) = (self.blueprint.family, &self.blueprint.layers[layer.index]);
        let matrices = [&layer.query].into_iter().chain(layer.key_value.iter().flatten());
        let mut results = ops::multiply(pool, &Vec::from_iter(matrices.map(|weights| Product::plain(weights, a))));

        let angles = shape.rope.map(|rope| batch.angles(rope, self.rope_divisors.as_deref()));
        for (rows, norm) in results.iter_mut().zip([&layer.query_norm, &layer.key_norm]) {
            rows.update(pool, |token, row| {
                norm.iter().for_each(|weight| self.norm_in_place(row, weight));
                for (head, angles) in row.chunks_exact_mut(shape.head_dim).filter_map(|head| Some((head, angles?))) {
                    angles.turn(token, family.rope_pairs, head);
                }
            });
        }
        if let [_, keys, values] = &mut results[..] {
            if family.value_norm {
                *values = self.norm(pool, values, &vec![1.0; shape.head_dim]);
            }
            let mut first_row = 0;
            for (cache, positions) in &mut batch.spans {
                let cache = cache.layers[layer.index].as_mut().expect("the cache is for this layer");
                cache.store(pool, positions.start, first_row..first_row + positions.len(), keys, values);
                first_row += positions.len();
            }
        }
        results.swap_remove(0)
    }

    /// The heads' results, side by side. `a` is the input that the queries came from.
    pub fn attend(&self, pool: &Pool, layer: &LayerWeights, a: &Rows, queries: &Rows, batch: &Batch) -> Rows {
        let shape = &self.blueprint.layers[layer.index];
        let sequences = batch.spans.iter().map(|(cache, positions)| Queries {
            cache: cache.layers[shape.cache_layer].as_ref().expect("the cache is for this layer"),
            positions: positions.clone(),
        });
        let mut heads = ops::attend(pool, queries, &Vec::from_iter(sequences), shape.score_scale, shape.window);
        if let Some(gate) = &layer.head_gate {
            for (head, z) in heads.chunks_exact_mut(shape.head_dim).zip(gate.apply(pool, a).iter()) {
                let share = 1.0 / (1.0 + (-z).exp());
                head.iter_mut().for_each(|x| *x *= share);
            }
        }
        heads
    }

    /// What some families do after the feed-forward block.
    pub fn finish_layer(&self, pool: &Pool, layer: &LayerWeights, x: &mut Rows, layer_inputs: Option<&Rows>) {
        if let Some((mixer, inputs)) = layer.input_mixer.as_ref().zip(layer_inputs) {
            let mixed = self.gate_layer_input(pool, layer.index, &mixer.gate, x, inputs);
            self.join(pool, x, mixer.projection.apply(pool, &mixed), Some(&mixer.norm));
        }
        if let Some(scale) = layer.output_scale {
            x.scale(scale);
        }
    }

    fn gate_layer_input(&self, pool: &Pool, index: usize, gate: &ops::Linear, x: &Rows, inputs: &Rows) -> Rows {
        let (mut gated, curve) = (gate.apply(pool, x), self.gate(index).curve);
        gated.update(pool, |token, row| {
            Isa::best().gate(curve, row, &inputs.row(token)[index * row.len()..][..row.len()])
        });
        gated
    }
}
