//! The forward pass. In the shapes, T is tokens and E the model's width.

use ggmill_kernels::Isa;

use super::BATCH;
use super::layer::Layer;
use super::mixer::{Batch, Span};
use super::model::Model;
use super::norm::Norm;
use super::observer::{Observer, Producer, Role, Site};
use super::session::Session;
use crate::ops::{Pool, Rows};
use crate::tokenizer::Token;

/// Tokens that continue a session.
pub(crate) struct SequenceInput<'a> {
    pub session: &'a mut Session,
    pub tokens: &'a [Token],
    /// For how many of the last tokens a result is wanted.
    pub wanted: usize,
}

/// The parts of a layer, each of which adds to the residual.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    Mix,
    FeedForward,
    Finish,
}

impl Step {
    pub const ALL: [Self; 3] = [Self::Mix, Self::FeedForward, Self::Finish];
}

/// The tokens of any number of sessions on their way through the layers, one sequence after another.
pub(crate) struct Pass<'a> {
    model: &'a Model,
    pool: &'a Pool,
    batch: Batch<'a>,
    /// [T, E]
    residual: Rows,
    layer_embeddings: Option<Rows>,
}

impl<'a> Pass<'a> {
    pub fn begin(model: &'a Model, pool: &'a Pool, sequences: Vec<SequenceInput<'a>>) -> Self {
        let tokens = Vec::from_iter(sequences.iter().flat_map(|sequence| sequence.tokens).copied());
        let spans = sequences.into_iter().map(
            |SequenceInput {
                 session,
                 tokens,
                 wanted,
             }| {
                let positions = session.extend(tokens);
                Span {
                    rope_divisors: model.rope_divisors(session.context()),
                    states: &mut session.states,
                    positions,
                    wanted,
                }
            },
        );
        let batch = Batch::new(spans.collect());
        let residual = model.embed(pool, &tokens);
        let layer_embeddings = model.embed_for_layers(pool, &tokens, &residual);
        Self {
            model,
            pool,
            batch,
            residual,
            layer_embeddings,
        }
    }

    pub fn residual(&self) -> &Rows {
        &self.residual
    }

    /// Layers must come in order, and so must their steps.
    pub fn step(&mut self, layer: &Layer, step: Step, observer: &mut dyn Observer) {
        match step {
            Step::Mix => self.mix(layer, observer),
            Step::FeedForward => self.feed_forward(layer, observer),
            Step::Finish => self.finish_layer(layer),
        }
    }

    pub fn layer(&mut self, layer: &Layer, observer: &mut dyn Observer) {
        Step::ALL.into_iter().for_each(|step| self.step(layer, step, observer));
    }

    fn mix(&mut self, layer: &Layer, observer: &mut dyn Observer) {
        let Layer {
            mixer,
            mixer_norm,
            post_mixer_norm,
            ..
        } = layer;
        let mut input = mixer_norm.apply(self.pool, &self.residual); // [T, E]
        let site = Site {
            matrices: &mixer.readers(),
            producer: Producer::Norm(mixer_norm),
            role: Role::ReadsResidual,
            residual: &self.residual,
        };
        observer.see(&site, &mut input);

        let mut absorbed = mixer.absorb(self.pool, &input, &mut self.batch);
        // Once all states are written, only the wanted tokens matter.
        if layer.index == self.model.hyperparameters.last_layer_with_state()
            && let Some(kept) = self.batch.keep_wanted()
        {
            for rows in [&mut self.residual, &mut input, &mut absorbed]
                .into_iter()
                .chain(&mut self.layer_embeddings)
            {
                *rows = rows.select(kept.iter().copied());
            }
        }
        let mut mixed = mixer.emit(self.pool, input, absorbed, &self.batch);

        let site = Site {
            matrices: &[mixer.output()],
            producer: mixer.producer(),
            role: Role::JoinsResidual {
                directly: self.joins_directly(post_mixer_norm.as_ref()),
            },
            residual: &self.residual,
        };
        observer.see(&site, &mut mixed);
        self.join(mixer.output().apply(self.pool, &mixed), post_mixer_norm.as_ref());
    }

    fn feed_forward(&mut self, layer: &Layer, observer: &mut dyn Observer) {
        let post_norm = layer.post_feed_forward_norm.as_ref();
        let as_it_is = self.joins_directly(post_norm);
        let results = layer
            .feed_forwards
            .iter()
            .map(|branch| branch.apply(self.pool, &self.residual, as_it_is, observer));
        let sum = results.reduce(|mut sum, result| {
            sum.add(self.pool, &result);
            sum
        });
        self.join(sum.expect("a layer has a branch"), post_norm);
    }

    /// What some families do after the feed-forward block.
    fn finish_layer(&mut self, layer: &Layer) {
        if let Some((own, embeddings)) = layer.own_embedding.as_ref().zip(self.layer_embeddings.as_ref()) {
            let curve = layer.feed_forwards[0].gate.curve;
            let mut gated = own.gate.apply(self.pool, &self.residual);
            gated.update(self.pool, |token, row| {
                let embedding = &embeddings.row(token)[layer.index * row.len()..][..row.len()];
                Isa::best().gate(curve, row, embedding);
            });
            self.join(own.projection.apply(self.pool, &gated), Some(&own.norm));
        }
        if let Some(scale) = layer.output_scale {
            self.residual.scale(scale);
        }
    }

    fn joins_directly(&self, norm: Option<&Norm>) -> bool {
        norm.is_none() && self.model.hyperparameters.residual_scale == 1.0
    }

    fn join(&mut self, mut result: Rows, norm: Option<&Norm>) {
        if let Some(norm) = norm {
            norm.apply_to_rows(self.pool, &mut result);
        }
        result.scale(self.model.hyperparameters.residual_scale);
        self.residual.add(self.pool, &result);
    }

    /// Frees the states that no layer after `index` reads. The sessions cannot go on after this pass.
    pub fn release_states(&mut self, index: usize) {
        let hyperparameters = &self.model.hyperparameters;
        let later = index + 1..hyperparameters.layers.len();
        for done in (0..=index).filter(|&done| later.clone().all(|layer| hyperparameters.state_layer(layer) != done)) {
            self.batch.release(done);
        }
    }

    /// All that the layers up to `index` leave for the later ones. Filling these with the bytes of another pass over the
    /// same tokens takes the place of running those layers.
    pub fn progress_mut(&mut self, index: usize) -> Vec<&mut [u8]> {
        self.release_states(index);
        let states = self.batch.states(index + 1).map(|state| state.bytes_mut());
        [bytemuck::cast_slice_mut(&mut self.residual)]
            .into_iter()
            .chain(states)
            .collect()
    }

    /// After the last layer: the wanted tokens' final states, which the output matrix reads. [T, E]
    pub fn end(self, observer: &mut dyn Observer) -> Rows {
        let Model {
            output_norm, output, ..
        } = self.model;
        let mut states = output_norm.apply(self.pool, &self.residual);
        let site = Site {
            matrices: &[output],
            producer: Producer::Norm(output_norm),
            role: Role::ReadsResidual,
            residual: &self.residual,
        };
        observer.see(&site, &mut states);
        states
    }
}

impl Model {
    /// One pass for all `sequences`. Returns the wanted tokens' final states.
    pub fn forward_batch(&self, pool: &Pool, sequences: Vec<SequenceInput>) -> Rows {
        let mut pass = Pass::begin(self, pool, sequences);
        for layer in &self.layers {
            pass.layer(layer, &mut ());
        }
        pass.end(&mut ())
    }

    /// Continues `session` with any number of tokens. Returns the final states of the last `wanted`.
    pub fn forward(&self, pool: &Pool, session: &mut Session, tokens: &[Token], wanted: usize) -> Rows {
        let mut states = Vec::new();
        let mut left = tokens.len();
        for tokens in tokens.chunks(BATCH) {
            left -= tokens.len();
            let wanted = wanted.saturating_sub(left).min(tokens.len());
            states.extend_from_slice(&self.forward_batch(
                pool,
                vec![SequenceInput {
                    session,
                    tokens,
                    wanted,
                }],
            ));
        }
        Rows::from_values(states, self.hyperparameters.width)
    }
}
