//! The dimensions and options of one layer.

use super::{Keys, Rope};

#[derive(Clone)]
pub(crate) struct Layer {
    pub mixer: Mixer,
    /// The width of the feed-forward block that every token passes; 0 for none.
    pub dense_width: usize,
    pub experts: Option<Experts>,
    /// The limit on gate and up, before they are combined.
    pub clamp: Option<f32>,
}

/// The part of a layer through which a token learns of those before it.
#[derive(Clone, Copy)]
pub(crate) enum Mixer {
    Attention(Attention),
    DeltaNet(DeltaNet),
    /// A gated convolution over this many tokens.
    Convolution {
        taps: usize,
    },
}

#[derive(Clone, Copy)]
pub(crate) struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub score_scale: f32,
    pub rope: Option<Rope>,
    /// How many positions a token sees, its own included.
    pub window: Option<usize>,
    /// The layer whose keys and values this one reads. If that is another, it writes none.
    pub cache_layer: usize,
    pub gate: Option<AttentionGate>,
}

/// A sigmoid that scales the heads' results.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum AttentionGate {
    /// From a matrix of its own.
    ForEachHead,
    /// From the query matrix, in which each head's gates follow its query.
    ForEachChannel,
}

/// A gated delta net: each value head keeps a square matrix that maps keys to values.
#[derive(Clone, Copy)]
pub(crate) struct DeltaNet {
    pub key_heads: usize,
    pub value_heads: usize,
    pub head_dim: usize,
    /// How many tokens the convolution before it spans.
    pub taps: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Experts {
    pub count: usize,
    pub used: usize,
    pub width: usize,
}

impl Layer {
    pub fn attention(&self) -> Option<&Attention> {
        match &self.mixer {
            Mixer::Attention(attention) => Some(attention),
            _ => None,
        }
    }

    /// In a model of this width: the rows of the mixer's matrices that read the residual, and the columns of the one
    /// that writes to it.
    pub fn mixer_widths(&self, width: usize) -> [usize; 2] {
        match self.mixer {
            Mixer::Attention(attention) => [attention.qkv_rows().iter().sum(), attention.query_width()],
            Mixer::DeltaNet(net) => [net.channels() + net.value_width(), net.value_width()],
            Mixer::Convolution { .. } => [3 * width, width],
        }
    }
}

impl Attention {
    pub fn query_width(&self) -> usize {
        self.heads * self.head_dim
    }

    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    /// Of each head, in the query matrix.
    pub fn query_rows(&self) -> usize {
        match self.gate {
            Some(AttentionGate::ForEachChannel) => 2 * self.head_dim,
            _ => self.head_dim,
        }
    }

    pub fn qkv_rows(&self) -> [usize; 3] {
        [self.heads * self.query_rows(), self.kv_width(), self.kv_width()]
    }

    pub(super) fn check(&self, cache_layer: &Layer) -> Result<(), String> {
        if !self.heads.is_multiple_of(self.kv_heads) {
            return Err(format!(
                "{} query heads cannot share {} key-value heads evenly",
                self.heads, self.kv_heads
            ));
        }
        if let Some(rope) = self.rope.filter(|rope| rope.dims > self.head_dim || rope.dims % 2 == 1) {
            return Err(format!(
                "RoPE cannot turn {} dimensions of a head of {}",
                rope.dims, self.head_dim
            ));
        }
        let cache_shape = |layer: &Self| (layer.kv_heads, layer.head_dim, layer.window);
        if Some(cache_shape(self)) != cache_layer.attention().map(cache_shape) {
            return Err(format!(
                "it shares the cache of layer {}, which is of another kind",
                self.cache_layer
            ));
        }
        Ok(())
    }
}

impl DeltaNet {
    pub fn key_width(&self) -> usize {
        self.key_heads * self.head_dim
    }

    pub fn value_width(&self) -> usize {
        self.value_heads * self.head_dim
    }

    /// Of the convolution: all queries, then all keys, then all values.
    pub fn channels(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }
}

impl Experts {
    pub(super) fn read(keys: &Keys, feed_forward_length: usize) -> Result<Option<Self>, String> {
        if keys.optional("expert_count")?.unwrap_or(0usize) == 0 {
            return Ok(None);
        }
        let count = keys.size("expert_count")?;
        let used = keys.size("expert_used_count")?;
        if used > count {
            return Err(format!("each token is to use {used} experts, but there are {count}"));
        }
        Ok(Some(Self {
            count,
            used,
            width: keys.size_or("expert_feed_forward_length", feed_forward_length)?,
        }))
    }
}
