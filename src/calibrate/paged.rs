//! Runs a model in memory that does not grow with its number of layers.

use crate::error::Result;
use crate::model::{Model, Sequence};
use crate::ops::{Pool, Rows};
use crate::source::Source;

/// A larger model's layers leave memory after each use.
const RESIDENT_LIMIT: u64 = 512 << 20;

pub(super) struct Paged<'a> {
    pub source: &'a Source,
    pub model: Model,
}

impl<'a> Paged<'a> {
    pub fn new(source: &'a Source) -> Result<Self> {
        Ok(Self { source, model: Model::without_layers(source)? })
    }

    pub fn forward(&self, pool: &Pool, sequences: Vec<Sequence>) -> Rows {
        let stays_resident = self.source.tensor_bytes() <= RESIDENT_LIMIT;
        self.model.forward_with(pool, sequences, |index, run| {
            run(&self.model.load_layer(self.source, index));
            if !stays_resident {
                self.source.release(Some(index));
            }
        })
    }
}
