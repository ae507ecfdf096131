//! What a mixer remembers of a session's past.

use ggmill_kernels::STRIP;

use crate::arch::Hyperparameters;
use crate::ops::{CacheShape, LayerCache};

/// What a session has room for.
#[derive(Clone, Copy)]
pub(in crate::engine) struct Capacity {
    pub context: usize,
    /// The most of its tokens in one pass.
    pub pass: usize,
}

pub(in crate::engine) enum State {
    /// The layer reads another's, or its own has been released.
    None,
    KeysAndValues {
        cache: LayerCache,
        /// How many positions can be forgotten before those that a window then needs have been overwritten.
        slack: usize,
    },
}

fn cache_shape(hyperparameters: &Hyperparameters, index: usize, capacity: Capacity) -> Option<CacheShape> {
    let layer = &hyperparameters.layers[index];
    // A pass is stored before it is read, so it must not overwrite the window of its own first token.
    let slots = layer.window.map_or(capacity.context, |window| {
        capacity.context.min(window + capacity.pass + STRIP)
    });
    (layer.cache_layer == index).then_some(CacheShape {
        heads: layer.kv_heads,
        head_dim: layer.head_dim,
        slots,
    })
}

impl State {
    /// The memory that the state of layer `index` takes when it is full.
    pub fn bytes(hyperparameters: &Hyperparameters, index: usize, capacity: Capacity) -> u64 {
        cache_shape(hyperparameters, index, capacity).map_or(0, CacheShape::bytes)
    }

    /// It takes memory only as it fills.
    pub fn new(hyperparameters: &Hyperparameters, index: usize, capacity: Capacity) -> std::io::Result<Self> {
        let Some(shape) = cache_shape(hyperparameters, index, capacity) else {
            return Ok(Self::None);
        };
        let slack = hyperparameters.layers[index]
            .window
            .map_or(usize::MAX, |_| capacity.pass);
        Ok(Self::KeysAndValues {
            cache: LayerCache::new(shape)?,
            slack,
        })
    }

    /// All that it remembers.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::None => &mut [],
            Self::KeysAndValues { cache, .. } => cache.bytes_mut(),
        }
    }

    /// Whether it can go on as if the last `positions` had never come.
    pub fn can_forget(&self, positions: usize) -> bool {
        match self {
            Self::None => true,
            Self::KeysAndValues { slack, .. } => positions <= *slack,
        }
    }
}
