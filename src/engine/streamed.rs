//! Runs a model in memory that does not grow with its number of layers.

use super::forward::{Pass, SequenceInput};
use super::layer::Layer;
use super::model::Model;
use super::session::Session;
use crate::common::error::Result;
use crate::ops::{Pool, Rows};
use crate::source::{Source, Tensor};
use crate::tokenizer::Token;

pub(crate) struct StreamedModel<'a> {
    pub source: &'a Source,
    pub model: Model,
}

impl<'a> StreamedModel<'a> {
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

    pub fn packed_layer(&self, index: usize) -> Layer {
        Layer::load_packed(self.source, &self.model.hyperparameters, index)
    }

    /// For many short passes. The first layers stay in memory, up to `budget` bytes.
    pub fn hold(&self, budget: u64) -> Held<'_> {
        let mut bytes = 0;
        let layers = (0..self.layer_count()).map(|index| {
            bytes += self.source.tensors_of(Some(index)).map(Tensor::byte_len).sum::<u64>();
            let is_mapped = self
                .source
                .tensors_of(Some(index))
                .all(|tensor| tensor.as_stored().is_some());
            // A layer that only points into its file costs nothing to keep, even while its pages are gone.
            (
                (bytes <= budget || is_mapped).then(|| self.layer(index)),
                bytes <= budget,
            )
        });
        Held {
            paged: self,
            layers: layers.collect(),
        }
    }

    /// A session for each of `texts`, for [`StreamedModel::begin`].
    pub fn sessions(&self, texts: &[Vec<Token>]) -> Result<Vec<Session>> {
        texts
            .iter()
            .map(|text| Session::for_text(&self.model.hyperparameters, text.len()))
            .collect()
    }

    /// One pass over all of `texts`, with a result for every token, which the caller takes through the layers.
    pub fn begin<'b>(&'b self, pool: &'b Pool, sessions: &'b mut [Session], texts: &'b [Vec<Token>]) -> Pass<'b> {
        let sequences = sessions.iter_mut().zip(texts);
        let sequences = sequences.map(|(session, tokens)| SequenceInput {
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

/// A model whose layers are loaded once, where that takes no memory or there is room.
pub(crate) struct Held<'a> {
    paged: &'a StreamedModel<'a>,
    /// Each with whether its pages stay between passes.
    layers: Vec<(Option<Layer>, bool)>,
}

impl Held<'_> {
    pub fn forward_batch(&self, pool: &Pool, sequences: Vec<SequenceInput>) -> Rows {
        let mut pass = Pass::begin(&self.paged.model, pool, sequences);
        for (index, (layer, stays)) in self.layers.iter().enumerate() {
            match layer {
                Some(layer) => pass.layer(layer, &mut ()),
                None => pass.layer(&self.paged.layer(index), &mut ()),
            }
            if !stays {
                self.paged.source.release(Some(index));
            }
        }
        pass.end(&mut ())
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        (0..self.layers.len())
            .map(Some)
            .chain([None])
            .for_each(|layer| self.paged.source.release(layer));
    }
}
