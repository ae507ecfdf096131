//! What a mixer remembers of a session's past.

use ggmill_kernels::STRIP;

use memmap2::MmapMut;

use crate::arch::{Attention, Hyperparameters, Mixer};
use crate::ops::{self, CacheShape, LayerCache};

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
    /// Of a fixed size, and with no way back: the last inputs of a convolution, then any matrices.
    Recurrent { memory: MmapMut, inputs_len: usize },
}

fn cache_shape(hyperparameters: &Hyperparameters, attention: Attention, capacity: Capacity) -> CacheShape {
    // A pass is stored before it is read, so it must not overwrite the window of its own first token.
    let slots = attention.window.map_or(capacity.context, |window| {
        capacity.context.min(window + capacity.pass + STRIP)
    });
    CacheShape {
        heads: attention.kv_heads,
        head_dim: attention.head_dim,
        slots,
        types: hyperparameters.cache_types,
    }
}

/// The numbers in the two parts of a recurrent state.
fn recurrent_lens(hyperparameters: &Hyperparameters, index: usize) -> [usize; 2] {
    match hyperparameters.layers[index].mixer {
        Mixer::Attention(_) => [0, 0],
        Mixer::DeltaNet(net) => [(net.taps - 1) * net.channels(), ops::delta_memory_len(net)],
        Mixer::Convolution { taps } => [(taps - 1) * hyperparameters.width, 0],
    }
}

impl State {
    /// The memory that the state of layer `index` takes when it is full.
    pub fn bytes(hyperparameters: &Hyperparameters, index: usize, capacity: Capacity) -> u64 {
        match hyperparameters.layers[index].mixer {
            Mixer::Attention(attention) if attention.cache_layer == index => {
                cache_shape(hyperparameters, attention, capacity).bytes()
            }
            _ => Self::recurrent_bytes(hyperparameters, index),
        }
    }

    pub fn recurrent_bytes(hyperparameters: &Hyperparameters, index: usize) -> u64 {
        (recurrent_lens(hyperparameters, index).iter().sum::<usize>() * size_of::<f32>()) as u64
    }

    /// It takes memory only as it fills.
    pub fn new(hyperparameters: &Hyperparameters, index: usize, capacity: Capacity) -> std::io::Result<Self> {
        Ok(match hyperparameters.layers[index].mixer {
            Mixer::Attention(attention) if attention.cache_layer != index => Self::None,
            Mixer::Attention(attention) => Self::KeysAndValues {
                cache: LayerCache::new(cache_shape(hyperparameters, attention, capacity))?,
                slack: attention.window.map_or(usize::MAX, |_| capacity.pass),
            },
            _ => Self::Recurrent {
                memory: MmapMut::map_anon(Self::recurrent_bytes(hyperparameters, index) as usize)?,
                inputs_len: recurrent_lens(hyperparameters, index)[0],
            },
        })
    }

    pub fn is_recurrent(&self) -> bool {
        matches!(self, Self::Recurrent { .. })
    }

    /// All that it remembers.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::None => &mut [],
            Self::KeysAndValues { cache, .. } => cache.bytes_mut(),
            Self::Recurrent { memory, .. } => memory,
        }
    }

    /// Whether it can go on as if the last `positions` had never come. A recurrent state needs a copy of itself for that.
    pub fn can_forget(&self, positions: usize) -> bool {
        match self {
            Self::None | Self::Recurrent { .. } => true,
            Self::KeysAndValues { slack, .. } => positions <= *slack,
        }
    }
}
