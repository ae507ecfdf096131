//! A model's dimensions and the options of each layer, read from its metadata.

use super::{Attention, Experts, Family, Keys, Layer, Mixer, Rope};
use crate::gguf::Metadata;

/// Unless more is asked for, the context is at most this: a model's own may need far more memory than its weights.
const DEFAULT_CONTEXT: usize = 8192;

pub(crate) struct Hyperparameters {
    pub family: &'static Family,
    pub width: usize,
    pub vocabulary: usize,
    /// The context that the model was trained for.
    pub context: usize,
    /// The context before it was lengthened.
    pub original_context: usize,
    pub epsilon: f32,
    pub layers: Vec<Layer>,
    /// Further layers in the file, which guess later tokens and do not change the logits.
    pub draft_layers: usize,
    pub embedding_scale: f32,
    /// Multiplies whatever joins the residual.
    pub residual_scale: f32,
    /// Queries are multiplied by 1 + this × ln(1 + the number of original contexts before them).
    pub query_growth: f32,
    pub logit_scale: f32,
    /// The width of the extra embedding that each layer receives; 0 for none.
    pub layer_input_width: usize,
    /// Of the keys, and of the values. Whoever runs the model chooses these; no file has them.
    pub cache_types: [CacheType; 2],
    /// Logits are squeezed to within this, by tanh.
    pub logit_cap: Option<f32>,
}

impl Hyperparameters {
    pub fn read(metadata: &Metadata) -> Result<Self, String> {
        if metadata
            .optional::<String>("general.type")
            .is_ok_and(|kind| kind.as_deref() == Some("adapter"))
        {
            return Err("it is an adapter, not a model".into());
        }
        Family::named(&metadata.architecture()?)?;
        let Some(tokens) = metadata.tokens() else {
            return Err("key tokenizer.ggml.tokens is missing, or is not an array".into());
        };
        Self::with_vocabulary(metadata, tokens.len())
    }

    /// For metadata that has no tokens yet.
    pub fn with_vocabulary(metadata: &Metadata, vocabulary: usize) -> Result<Self, String> {
        let keys = Keys::new(metadata)?;
        let family = Family::named(&keys.architecture)?;
        let context = keys.required("context_length")?;
        let mut hyperparameters = Self {
            family,
            width: keys.size("embedding_length")?,
            vocabulary,
            context,
            original_context: keys
                .optional("rope.scaling.original_context_length")?
                .unwrap_or(context),
            epsilon: keys.required("attention.layer_norm_rms_epsilon")?,
            layers: Vec::new(),
            draft_layers: 0,
            embedding_scale: 1.0,
            residual_scale: 1.0,
            query_growth: 0.0,
            logit_scale: 1.0,
            layer_input_width: 0,
            cache_types: Default::default(),
            logit_cap: None,
        };
        if hyperparameters.vocabulary == 0 || hyperparameters.context == 0 {
            return Err("the vocabulary or the context length is empty".into());
        }
        hyperparameters.read_layers(&keys)?;
        (family.refine)(&keys, &mut hyperparameters)?;
        for (index, layer) in hyperparameters.layers.iter().enumerate() {
            let Some(attention) = layer.attention() else { continue };
            attention
                .check(&hyperparameters.layers[attention.cache_layer])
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

    /// The layer whose state layer `index` reads.
    pub fn state_layer(&self, index: usize) -> usize {
        self.layers[index]
            .attention()
            .map_or(index, |attention| attention.cache_layer)
    }

    /// Later layers only read what this one and those before it keep of each token.
    pub fn last_layer_with_state(&self) -> usize {
        (0..self.layers.len())
            .rfind(|&index| self.state_layer(index) == index)
            .unwrap_or(0)
    }

    pub fn is_recurrent(&self) -> bool {
        self.layers.iter().any(|layer| layer.attention().is_none())
    }

    /// Whether a tensor belongs to one of the draft layers.
    pub fn is_draft(&self, name: &str) -> bool {
        let drafts = self.layers.len()..self.layers.len() + self.draft_layers;
        super::layer_of(name).is_some_and(|(index, _)| drafts.contains(&index))
    }

    /// With the number of its layer.
    pub(super) fn attention_mut(&mut self) -> impl Iterator<Item = (usize, &mut Attention)> {
        let layers = self.layers.iter_mut().enumerate();
        layers.filter_map(|(index, layer)| match &mut layer.mixer {
            Mixer::Attention(attention) => Some((index, attention)),
            _ => None,
        })
    }

    fn read_layers(&mut self, keys: &Keys) -> Result<(), String> {
        let heads = keys.required_per_layer("attention.head_count")?;
        let kv_heads = keys
            .per_layer("attention.head_count_kv")?
            .unwrap_or_else(|| heads.clone());
        let widths = keys
            .per_layer("feed_forward_length")?
            .unwrap_or_else(|| vec![0; heads.len()]);
        for (index, slides) in self.family.windows.read(keys)?.into_iter().enumerate() {
            let mixer = match (self.family.recurrence)(keys, index)? {
                Some(mixer) => mixer,
                None => Mixer::Attention(self.read_attention(keys, index, [heads[index], kv_heads[index]], slides)?),
            };
            let experts = Experts::read(keys, widths[index])?;
            self.layers.push(Layer {
                mixer,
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

    fn read_attention(
        &self,
        keys: &Keys,
        index: usize,
        [heads, kv_heads]: [usize; 2],
        slides: bool,
    ) -> Result<Attention, String> {
        let heads = keys.plausible("attention.head_count", heads)?;
        let mut head_dim = keys.size_or("attention.key_length", self.width / heads)?;
        if keys.size_or("attention.value_length", head_dim)? != head_dim {
            return Err("keys and values of different lengths are not supported".into());
        }
        let mut rope = Rope::read(keys, head_dim, self.original_context)?;
        if slides {
            head_dim = keys.size_or("attention.key_length_swa", head_dim)?;
            rope.dims = keys.size_or("rope.dimension_count_swa", rope.dims)?;
            rope.base = keys.positive_or("rope.freq_base_swa", rope.base)?;
            rope.uses_divisors = false;
        }
        Ok(Attention {
            heads,
            kv_heads: keys.plausible("attention.head_count_kv", kv_heads)?,
            head_dim,
            score_scale: 1.0 / (head_dim as f32).sqrt(),
            rope: Some(rope),
            window: slides.then(|| keys.size("attention.sliding_window")).transpose()?,
            cache_layer: index,
            gate: self.family.attention_gate,
        })
    }
}

/// How a key-value cache holds its numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum CacheType {
    /// 16-bit floats.
    #[default]
    F16,
    /// Blocks of 8-bit integers, which take 53% of the memory.
    Q8_0,
}
