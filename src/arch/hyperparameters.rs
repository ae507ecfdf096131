//! A model's dimensions and the options of each layer, read from its metadata.

use super::{Family, Keys};
use crate::common::setting::Setting;
use crate::gguf::{Metadata, Value};

/// Unless more is asked for, the context is at most this: a model's own may need far more memory than its weights.
const DEFAULT_CONTEXT: usize = 8192;

pub(crate) struct Hyperparameters {
    pub family: &'static Family,
    pub width: usize,
    pub vocabulary: usize,
    /// The context that the model was trained for.
    pub context: usize,
    pub epsilon: f32,
    pub layers: Vec<Layer>,
    pub embedding_scale: f32,
    /// The width of the extra embedding that each layer receives; 0 for none.
    pub layer_input_width: usize,
    /// Logits are squeezed to within this, by tanh.
    pub logit_cap: Option<f32>,
}

#[derive(Clone)]
pub(crate) struct Layer {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub score_scale: f32,
    pub rope: Option<Rope>,
    /// How many positions a token sees, its own included.
    pub window: Option<usize>,
    /// The layer whose keys and values this one reads. If that is another, it writes none.
    pub cache_layer: usize,
    /// The width of the feed-forward block that every token passes; 0 for none.
    pub dense_width: usize,
    pub experts: Option<Experts>,
    /// The limit on gate and up, before they are combined.
    pub clamp: Option<f32>,
}

#[derive(Clone, Copy)]
pub(crate) struct Experts {
    pub count: usize,
    pub used: usize,
    pub width: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Rope {
    /// How many of a head's dimensions turn.
    pub dims: usize,
    pub base: f32,
    /// Positions are divided by this.
    pub factor: f32,
    pub yarn: Option<Yarn>,
    /// Multiplies the cosines and sines, beyond what YaRN does by itself.
    pub attention_factor: f32,
    /// Whether the `rope_freqs` tensor, if there is one, divides the angles.
    pub uses_divisors: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Yarn {
    pub original_context: usize,
}

impl Yarn {
    /// The turns within the original context at which pairs begin to be slowed, and at which they are in full.
    pub const BETAS: [f32; 2] = [32.0, 1.0];

    /// What YaRN multiplies the cosines and sines by.
    pub fn magnitude(factor: f32, weight: f32) -> f32 {
        if factor > 1.0 {
            1.0 + 0.1 * weight * factor.ln()
        } else {
            1.0
        }
    }

    /// The first pair that is slowed at all, and the first that is slowed in full.
    pub fn ramp(self, dims: usize, base: f32, betas: [f32; 2], truncates: bool) -> [f32; 2] {
        let pair_that_turns = |times: f32| {
            dims as f32 * (self.original_context as f32 / (std::f32::consts::TAU * times)).ln() / (2.0 * base.ln())
        };
        let [low, high] = betas.map(pair_that_turns);
        let [low, high] = if truncates {
            [low.floor(), high.ceil()]
        } else {
            [low, high]
        };
        [low.max(0.0), high.min(dims as f32 - 1.0)]
    }

    /// What a pair's angle is multiplied by.
    pub fn scaling([low, high]: [f32; 2], factor: f32, pair: usize) -> f32 {
        let slowed = ((pair as f32 - low) / (high - low).max(0.001)).clamp(0.0, 1.0);
        1.0 - slowed + slowed / factor
    }
}

impl Hyperparameters {
    pub fn read(metadata: &Metadata) -> Result<Self, String> {
        if metadata
            .optional::<String>("general.type")
            .is_ok_and(|kind| kind.as_deref() == Some("adapter"))
        {
            return Err(format!(
                "it is an adapter; name the model that it is for with {}",
                Setting::BaseModel
            ));
        }
        Family::named(&metadata.architecture()?)?;
        let Some(Value::Array(tokens)) = metadata.get("tokenizer.ggml.tokens") else {
            return Err("key tokenizer.ggml.tokens is missing, or is not an array".into());
        };
        Self::with_vocabulary(metadata, tokens.len())
    }

    /// For metadata that has no tokens yet.
    pub fn with_vocabulary(metadata: &Metadata, vocabulary: usize) -> Result<Self, String> {
        let keys = Keys::new(metadata)?;
        let family = Family::named(&keys.architecture)?;
        let mut hyperparameters = Self {
            family,
            width: keys.size("embedding_length")?,
            vocabulary,
            context: keys.required("context_length")?,
            epsilon: keys.required("attention.layer_norm_rms_epsilon")?,
            layers: Vec::new(),
            embedding_scale: 1.0,
            layer_input_width: 0,
            logit_cap: None,
        };
        if hyperparameters.vocabulary == 0 || hyperparameters.context == 0 {
            return Err("the vocabulary or the context length is empty".into());
        }
        hyperparameters.read_layers(&keys)?;
        (family.refine)(&keys, &mut hyperparameters)?;
        for (index, layer) in hyperparameters.layers.iter().enumerate() {
            layer
                .check(&hyperparameters.layers[layer.cache_layer])
                .map_err(|problem| format!("layer {index}: {problem}"))?;
        }
        Ok(hyperparameters)
    }

    /// The context to run with. As in llama.cpp, asking for 0 gives the model's own.
    pub fn context_for(&self, asked: Option<usize>) -> usize {
        match asked {
            None => self.context.min(DEFAULT_CONTEXT),
            Some(0) => self.context,
            Some(context) => context,
        }
    }

    /// Later layers only read what this one and those before it keep of each token.
    pub fn last_layer_with_state(&self) -> usize {
        self.layers.iter().map(|layer| layer.cache_layer).max().unwrap_or(0)
    }

    fn read_layers(&mut self, keys: &Keys) -> Result<(), String> {
        let heads = keys.required_per_layer("attention.head_count")?;
        let kv_heads = keys
            .per_layer("attention.head_count_kv")?
            .unwrap_or_else(|| heads.clone());
        let widths = keys
            .per_layer("feed_forward_length")?
            .unwrap_or_else(|| vec![0; heads.len()]);
        let slides = match self.family.windowed {
            true => keys.required_per_layer("attention.sliding_window_pattern")?,
            false => vec![false; heads.len()],
        };
        for (index, slides) in slides.into_iter().enumerate() {
            let heads = keys.plausible("attention.head_count", heads[index])?;
            let mut head_dim = keys.size_or("attention.key_length", self.width / heads)?;
            if keys.size_or("attention.value_length", head_dim)? != head_dim {
                return Err("keys and values of different lengths are not supported".into());
            }
            let mut rope = self.read_rope(keys, head_dim)?;
            if slides {
                head_dim = keys.size_or("attention.key_length_swa", head_dim)?;
                rope.dims = keys.size_or("rope.dimension_count_swa", rope.dims)?;
                rope.base = keys.positive_or("rope.freq_base_swa", rope.base)?;
                rope.uses_divisors = false;
            }
            let experts = Experts::read(keys, widths[index])?;
            self.layers.push(Layer {
                heads,
                kv_heads: keys.plausible("attention.head_count_kv", kv_heads[index])?,
                head_dim,
                score_scale: 1.0 / (head_dim as f32).sqrt(),
                rope: Some(rope),
                window: slides.then(|| keys.size("attention.sliding_window")).transpose()?,
                cache_layer: index,
                dense_width: if experts.is_some() {
                    0
                } else {
                    keys.plausible("feed_forward_length", widths[index])?
                },
                experts,
                clamp: None,
            });
        }
        Ok(())
    }

    fn read_rope(&self, keys: &Keys, head_dim: usize) -> Result<Rope, String> {
        let factor = || keys.positive_or("rope.scaling.factor", 1.0);
        let (factor, yarn) = match keys.optional::<String>("rope.scaling.type")?.as_deref() {
            Some("none") => (1.0, None),
            None | Some("linear") => (factor()?, None),
            Some("yarn") => {
                let original_context = keys.size_or("rope.scaling.original_context_length", self.context)?;
                (factor()?, Some(Yarn { original_context }))
            }
            Some(other) => return Err(format!("RoPE scaling of type {other:?} is not supported")),
        };
        let dims = keys.size_or("rope.dimension_count", head_dim)?;
        let base = keys.positive_or("rope.freq_base", 1e4)?;
        let attention_factor = keys.positive_or("rope.scaling.attn_factor", 1.0)?;
        Ok(Rope {
            dims,
            base,
            factor,
            yarn,
            attention_factor,
            uses_divisors: true,
        })
    }
}

impl Layer {
    pub fn query_width(&self) -> usize {
        self.heads * self.head_dim
    }

    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    fn check(&self, cache_layer: &Self) -> Result<(), String> {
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
        if cache_shape(self) != cache_shape(cache_layer) {
            return Err(format!(
                "it shares the cache of layer {}, which is of another kind",
                self.cache_layer
            ));
        }
        Ok(())
    }
}

impl Experts {
    fn read(keys: &Keys, feed_forward_length: usize) -> Result<Option<Self>, String> {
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
