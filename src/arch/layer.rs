//! The dimensions and options of one decoder layer.
//!
//! A layer is a token mixer (attention, or a recurrent substitute for it) followed by a feed-forward block, which may
//! be dense, a mixture of experts, or both. These types hold no weights. `Hyperparameters::read` builds them from GGUF
//! metadata, and the engine sizes its tensors and caches by them.

use super::{Keys, Rope};

/// The structure of one decoder layer.
#[derive(Clone, PartialEq)]
pub(crate) struct Layer {
    pub mixer: Mixer,
    /// The intermediate width of the dense feed-forward block or shared expert, which every token passes through. It is
    /// 0 if the layer has only routed experts.
    pub dense_width: usize,
    /// The routed experts, if this is a mixture-of-experts layer.
    pub experts: Option<Experts>,
    /// The SwiGLU limit. Before the activation, the gate is clamped from above to it, and the up projection on both
    /// sides.
    pub clamp: Option<f32>,
}

/// The token mixer: the part of a layer that carries information from earlier tokens to the current one.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mixer {
    Attention(Attention),
    DeltaNet(DeltaNet),
    /// LFM2's gated short convolution, which is causal and depthwise.
    Convolution {
        /// The kernel size of the convolution, in tokens.
        taps: usize,
    },
}

/// The dimensions and options of a layer's grouped-query attention.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Attention {
    /// The number of query heads.
    pub heads: usize,
    /// The number of key-value heads. Each serves `heads / kv_heads` query heads.
    pub kv_heads: usize,
    /// The width of one head, which is the same for queries, keys and values.
    pub head_dim: usize,
    /// The factor by which `q · k` is multiplied before the softmax. It is usually `1 / sqrt(head_dim)`.
    pub score_scale: f32,
    /// The rotary position embedding, or `None` in a layer that has no positional encoding (NoPE).
    pub rope: Option<Rope>,
    /// The size of the sliding window, which counts the token's own position. It is `None` for full attention.
    pub window: Option<usize>,
    /// The index of the layer whose KV cache this one reads. If that is another layer, this one writes no cache.
    pub cache_layer: usize,
    /// The gate on the heads' outputs, if there is one.
    pub gate: Option<AttentionGate>,
}

/// A sigmoid gate that scales the output of the attention heads, before the output projection.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum AttentionGate {
    /// Each head has one gate, which comes from the separate matrix `attn_gate`.
    PerHead,
    /// Each channel of each head has a gate. The gates come from the Q matrix, in which the rows of each head's gates
    /// follow those of its query.
    PerChannel,
}

/// The dimensions of a Gated DeltaNet (Yang et al., arXiv 2412.06464), a form of linear attention. Instead of a KV
/// cache, each value head keeps a `[head_dim, head_dim]` state matrix that maps keys to values.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct DeltaNet {
    /// The number of key heads, which is also the number of query heads.
    pub key_heads: usize,
    /// The number of value heads, which is a multiple of `key_heads`.
    pub value_heads: usize,
    /// The width of one head, which is the same for queries, keys and values.
    pub head_dim: usize,
    /// The kernel size, in tokens, of the causal convolution that Q, K and V go through first.
    pub kernel_size: usize,
}

/// The dimensions of the routed experts of a mixture-of-experts layer.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Experts {
    /// The number of experts in the layer.
    pub count: usize,
    /// The number of experts that the router chooses for each token (top-k).
    pub used: usize,
    /// The intermediate width of each expert.
    pub width: usize,
}

impl Layer {
    /// Returns the layer's attention, or `None` if its mixer is recurrent.
    pub fn attention(&self) -> Option<&Attention> {
        match &self.mixer {
            Mixer::Attention(attention) => Some(attention),
            _ => None,
        }
    }

    /// Returns two inner widths of the mixer, in a model whose residual stream is `width` wide: the total rows of its
    /// input projections (such as Q, K and V), and the columns of its output projection.
    pub fn mixer_widths(&self, width: usize) -> [usize; 2] {
        match self.mixer {
            Mixer::Attention(attention) => [attention.qkv_rows().iter().sum(), attention.query_width()],
            Mixer::DeltaNet(net) => [net.channels() + net.value_width(), net.value_width()],
            Mixer::Convolution { .. } => [3 * width, width],
        }
    }
}

impl Attention {
    /// The width of one token's queries over all heads, which is also the width of the heads' joint output.
    pub fn query_width(&self) -> usize {
        self.heads * self.head_dim
    }

    /// The width of one token's keys over all heads. Its values are equally wide.
    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    /// The number of rows that each head has in the Q matrix, including those of any gates.
    pub fn query_rows(&self) -> usize {
        match self.gate {
            Some(AttentionGate::PerChannel) => 2 * self.head_dim,
            _ => self.head_dim,
        }
    }

    /// The numbers of rows in the Q, K and V matrices.
    pub fn qkv_rows(&self) -> [usize; 3] {
        [self.heads * self.query_rows(), self.kv_width(), self.kv_width()]
    }

    /// Checks that the dimensions fit each other, and those of `cache_layer`, which owns the KV cache that is read.
    pub(super) fn check(&self, cache_layer: &Layer) -> Result<(), String> {
        if !self.heads.is_multiple_of(self.kv_heads) {
            return Err(format!(
                "{} query heads cannot share {} key-value heads evenly",
                self.heads, self.kv_heads
            ));
        }
        if let Some(rope) = self.rope
            && (rope.dims > self.head_dim || rope.dims % 2 == 1)
        {
            return Err(format!(
                "RoPE cannot turn {} dimensions of a head of {}",
                rope.dims, self.head_dim
            ));
        }
        let cache_fits = cache_layer.attention().is_some_and(|owner| {
            owner.kv_heads == self.kv_heads && owner.head_dim == self.head_dim && owner.window == self.window
        });
        if !cache_fits {
            return Err(format!(
                "it shares the cache of layer {}, which is of another kind",
                self.cache_layer
            ));
        }
        Ok(())
    }
}

impl DeltaNet {
    /// The width of one token's keys over all heads. Its queries are equally wide.
    pub fn key_width(&self) -> usize {
        self.key_heads * self.head_dim
    }

    /// The width of one token's values over all heads.
    pub fn value_width(&self) -> usize {
        self.value_heads * self.head_dim
    }

    /// The number of channels in the convolution. They hold all queries, then all keys, then all values.
    pub fn channels(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }
}

impl Experts {
    /// Reads the experts' dimensions, or returns `None` for a dense model. The experts are `default_width` wide unless
    /// the file gives them a width of their own.
    pub(super) fn read(keys: &Keys, default_width: usize) -> Result<Option<Self>, String> {
        if keys.optional::<usize>("expert_count")?.unwrap_or(0) == 0 {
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
            width: keys.size_or("expert_feed_forward_length", default_width)?,
        }))
    }
}
