//! Runs a model in memory that does not grow with its number of layers.

use super::forward::{Pass, Sequence};
use super::layer::Layer;
use super::model::Model;
use super::session::Session;
use crate::common::error::Result;
use crate::ops::{Pool, Rows};
use crate::source::Source;
use crate::tokenizer::Token;

/// A larger model's layers leave memory after each use.
const RESIDENT_LIMIT: u64 = 512 << 20;

pub(crate) struct Paged<'a> {
    pub source: &'a Source,
    pub model: Model,
}

impl<'a> Paged<'a> {
    pub fn new(source: &'a Source) -> Result<Self> {
        Ok(Self {
            source,
            model: Model::without_layers(source)?,
        })
    }

    pub fn layer_count(&self) -> usize {
        self.model.hyperparameters.layers.len()
    }

    pub fn layer(&self, index: usize) -> Layer {
        Layer::load(self.source, &self.model.hyperparameters, index)
    }

    pub fn forward(&self, pool: &Pool, sequences: Vec<Sequence>) -> Rows {
        let stays_resident = self.source.tensor_bytes() <= RESIDENT_LIMIT;
        let mut pass = Pass::begin(&self.model, pool, sequences);
        for index in 0..self.layer_count() {
            pass.layer(&self.layer(index), &mut ());
            if !stays_resident {
                self.source.release(Some(index));
            }
        }
        pass.end(&mut ())
    }

    /// A session for each of `texts`, for [`Paged::begin`].
    pub fn sessions(&self, texts: &[Vec<Token>]) -> Result<Vec<Session>> {
        texts
            .iter()
            .map(|text| Session::for_text(&self.model.hyperparameters, text.len()))
            .collect()
    }

    /// One pass over all of `texts`, with a result for every token, which the caller takes through the layers.
    pub fn begin<'b>(&'b self, pool: &'b Pool, sessions: &'b mut [Session], texts: &'b [Vec<Token>]) -> Pass<'b> {
        let sequences = sessions.iter_mut().zip(texts);
        let sequences = sequences.map(|(session, tokens)| Sequence {
            session,
            tokens,
            wanted: tokens.len(),
        });
        Pass::begin(&self.model, pool, sequences.collect())
    }

    /// Frees what `pass` and the source hold of a layer that is done.
    pub fn release(&self, pass: &mut Pass, index: usize) {
        pass.release_states(index);
        self.source.release(Some(index));
    }
}
