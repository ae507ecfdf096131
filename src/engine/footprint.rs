//! The memory that `ggmill run` takes beside a model's weights.

use super::BATCH;
use super::session::Session;
use crate::arch::{CacheType, Hyperparameters};
use crate::gguf::Metadata;

const PROGRAM_BYTES: u64 = 16 << 20;
/// In the tokenizer, the logits and the sampler.
const BYTES_FOR_A_TOKEN: u64 = 256;

/// How a model will be run.
#[derive(Clone, Copy, Default)]
pub(crate) struct RunSettings {
    /// `None` for the default one.
    pub context: Option<usize>,
    pub cache_types: [CacheType; 2],
}

/// With a full context.
pub(crate) struct Footprint {
    pub context: usize,
    pub cache: u64,
    /// A session's bookmark, the buffers of a pass, and the program itself.
    pub buffers: u64,
}

impl RunSettings {
    /// Fails for a model that ggmill does not run.
    pub fn footprint(self, metadata: &Metadata) -> Result<Footprint, String> {
        let mut hyperparameters = Hyperparameters::read(metadata)?;
        hyperparameters.cache_types = self.cache_types;
        let context = hyperparameters.context_for(self.context);
        let cache = Session::bytes(&hyperparameters, context);
        let bookmark = Session::bytes_with_bookmark(&hyperparameters, context) - cache;
        let of_pass = Session::bytes_of_pass(&hyperparameters, BATCH.min(context));
        Ok(Footprint {
            context,
            cache,
            buffers: PROGRAM_BYTES + BYTES_FOR_A_TOKEN * hyperparameters.vocabulary as u64 + of_pass + bookmark,
        })
    }
}

impl Footprint {
    pub fn total(&self) -> u64 {
        self.cache.saturating_add(self.buffers)
    }
}
