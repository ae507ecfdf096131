//! The keys and values of one sequence, and whether they fit in memory.

use crate::arch::Blueprint;
use crate::error::{Error, Result};
use crate::kernels::STRIP;
use crate::memory;
use crate::ops::{CacheShape, LayerCache};

/// The most tokens of one sequence in one pass. More would not be faster, and would need larger buffers.
pub(crate) const BATCH: usize = 256;

pub(crate) struct Cache {
    /// `None` for a layer that reads another's.
    pub(super) layers: Vec<Option<LayerCache>>,
    /// How many positions are filled.
    pub(super) len: usize,
    /// The most that were filled since the cache was last empty.
    pub(super) reached: usize,
    context: usize,
    slides: bool,
}

impl Cache {
    fn shapes(blueprint: &Blueprint, context: usize) -> impl Iterator<Item = Option<CacheShape>> {
        blueprint.layers.iter().enumerate().map(move |(index, layer)| {
            // A batch is stored before it is read, so it must not overwrite the window of its own first token.
            let slots = layer.window.map_or(context, |window| context.min(window + BATCH + STRIP));
            (layer.cache_layer == index).then_some(CacheShape {
                heads: layer.kv_heads,
                head_dim: layer.head_dim,
                slots,
            })
        })
    }

    /// The memory that a full cache takes.
    pub fn bytes(blueprint: &Blueprint, context: usize) -> u64 {
        Self::shapes(blueprint, context).flatten().map(CacheShape::bytes).fold(0, u64::saturating_add)
    }

    pub fn new(blueprint: &Blueprint, context: usize) -> Result<Self> {
        memory::check_free(
            &format!("a context of {context} tokens (set a smaller one with -c)"),
            Self::bytes(blueprint, context),
        )?;
        Self::unchecked(blueprint, context)
    }

    /// For a caller that fills only some layers at a time. A layer takes memory once it is written.
    pub fn unchecked(blueprint: &Blueprint, context: usize) -> Result<Self> {
        let layers = Self::shapes(blueprint, context).map(|shape| shape.map(LayerCache::new).transpose());
        let layers = layers
            .collect::<Result<_, _>>()
            .map_err(|error| Error::Request(format!("cannot allocate a context of {context} tokens: {error}")))?;
        Ok(Self {
            layers,
            len: 0,
            reached: 0,
            context,
            slides: blueprint.layers.iter().any(|layer| layer.window.is_some()),
        })
    }

    /// Frees a layer's keys and values, which no later layer may need.
    pub fn drop_layer(&mut self, index: usize) {
        self.layers[index] = None;
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn context(&self) -> usize {
        self.context
    }

    /// Forgets the positions from `len` on. Forgets all if a sliding layer has overwritten what `len` still needs.
    pub fn truncate(&mut self, len: usize) {
        self.len = if self.slides && self.reached > len + BATCH { 0 } else { self.len.min(len) };
        if self.len == 0 {
            self.reached = 0;
        }
    }
}
