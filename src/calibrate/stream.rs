//! Many sequences on their way through a model, one step of one layer at a time.

use std::ops::Range;

use crate::error::Result;
use crate::model::{BATCH, Batch, Cache, FeedForward, LayerWeights, Model, Routing};
use crate::ops::{Linear, Pool, Rows};
use crate::tokenizer::Token;

/// Each list of [`Rows`] here has an entry for each piece: at most [`BATCH`] tokens of one sequence.
pub(super) struct Stream<'a> {
    pool: &'a Pool,
    pub model: &'a Model,
    caches: Vec<Cache>,
    /// Each piece's sequence and positions.
    pieces: Vec<(usize, Range<usize>)>,
    pub residuals: Vec<Rows>,
    layer_inputs: Vec<Option<Rows>>,
}

/// The tokens that chose one expert, in pieces.
pub(super) struct ExpertInputs {
    pub inputs: Vec<Rows>,
    /// The weight that each token gave the expert.
    pub weights: Vec<Vec<f32>>,
}

impl<'a> Stream<'a> {
    pub fn new(pool: &'a Pool, model: &'a Model, sequences: &[Vec<Token>]) -> Result<Self> {
        let mut stream = Self {
            pool,
            model,
            caches: Vec::new(),
            pieces: Vec::new(),
            residuals: Vec::new(),
            layer_inputs: Vec::new(),
        };
        for (sequence, tokens) in sequences.iter().enumerate() {
            stream.caches.push(Cache::unchecked(&model.blueprint, tokens.len())?);
            for (piece, tokens) in tokens.chunks(BATCH).enumerate() {
                let embedded = model.embed(pool, tokens);
                stream.pieces.push((sequence, piece * BATCH..piece * BATCH + tokens.len()));
                stream.layer_inputs.push(model.layer_inputs(pool, tokens, &embedded));
                stream.residuals.push(embedded);
            }
        }
        Ok(stream)
    }

    /// How much each token's errors matter. Most heads rest their attention on a sequence's first token, so an error
    /// there reaches every later one.
    pub fn token_weights(&self) -> Vec<Vec<f32>> {
        const FIRST: f32 = 6.0;
        let weights =
            |positions: Range<usize>| positions.map(|position| if position == 0 { FIRST } else { 1.0 }).collect();
        self.pieces.iter().map(|(_, positions)| weights(positions.clone())).collect()
    }

    pub fn normed(&self, weight: &[f32]) -> Vec<Rows> {
        self.residuals.iter().map(|x| self.model.norm(self.pool, x, weight)).collect()
    }

    /// What goes into the attention's output matrix.
    pub fn heads(&mut self, layer: &LayerWeights) -> Vec<Rows> {
        let (pool, model) = (self.pool, self.model);
        let heads = self.pieces.iter().zip(&self.residuals).map(|((sequence, positions), x)| {
            let mut batch = Batch::new(vec![(&mut self.caches[*sequence], positions.clone())]);
            let a = model.norm(pool, x, &layer.attention_norm);
            let queries = model.project(pool, layer, &a, &mut batch);
            model.attend(pool, layer, &a, &queries, &batch)
        });
        let heads = heads.collect();
        if !model.blueprint.layers[layer.index + 1..].iter().any(|later| later.cache_layer == layer.index) {
            self.caches.iter_mut().for_each(|cache| cache.drop_layer(layer.index));
        }
        heads
    }

    /// What goes into a feed-forward block's down matrix.
    pub fn hidden(&self, layer: usize, block: &FeedForward, inputs: &[Rows]) -> Vec<Rows> {
        inputs.iter().flat_map(|m| self.model.expand(self.pool, layer, &[(block, m)])).collect()
    }

    /// Adds `matrix` times `inputs` to the residuals.
    pub fn join(&mut self, matrix: &Linear, inputs: &[Rows], norm: Option<&[f32]>) {
        for (x, input) in self.residuals.iter_mut().zip(inputs) {
            self.model.join(self.pool, x, matrix.apply(self.pool, input), norm);
        }
    }

    /// Both halves of attention.
    pub fn attend(&mut self, layer: &LayerWeights) -> Vec<Rows> {
        let heads = self.heads(layer);
        self.join(&layer.attention_output, &heads, layer.post_attention_norm.as_deref());
        heads
    }

    /// The whole feed-forward block.
    pub fn feed_forward(&mut self, layer: &LayerWeights) {
        for x in &mut self.residuals {
            let result =
                self.model.feed_forward(self.pool, layer, &self.model.norm(self.pool, x, &layer.feed_forward_norm));
            self.model.join(self.pool, x, result, layer.post_feed_forward_norm.as_deref());
        }
    }

    pub fn finish_layer(&mut self, layer: &LayerWeights) {
        for (x, inputs) in self.residuals.iter_mut().zip(&self.layer_inputs) {
            self.model.finish_layer(self.pool, layer, x, inputs.as_ref());
        }
    }

    pub fn route(&self, layer: &LayerWeights, inputs: &[Rows]) -> Vec<Routing> {
        inputs.iter().map(|m| self.model.route(self.pool, layer, m)).collect()
    }
}

impl ExpertInputs {
    pub fn gather(expert: usize, routings: &[Routing], inputs: &[Rows]) -> Self {
        let pieces = routings.iter().zip(inputs);
        let chosen = Vec::from_iter(
            pieces.flat_map(|(routing, m)| routing[expert].iter().map(|&(token, weight)| (m.row(token), weight))),
        );
        let rows = |chosen: &[(&[f32], f32)]| {
            Rows::from_values(chosen.iter().flat_map(|(row, _)| *row).copied().collect(), inputs[0].width())
        };
        let weights = chosen.chunks(BATCH).map(|chosen| chosen.iter().map(|&(_, weight)| weight).collect());
        Self { inputs: chosen.chunks(BATCH).map(rows).collect(), weights: weights.collect() }
    }
}
