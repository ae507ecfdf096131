//! Describes the model architectures that ggmill supports: what a model's metadata keys and tensors mean.
//!
//! A *family* is one value of GGUF's `general.architecture`, such as `llama` or `qwen3moe`. Each is described as data,
//! by a [`Family`] constant in `families/`. The converter, the checker and the engine all read that one description:
//!
//! ```text
//! config.json --Config::write_keys--> GGUF metadata --Hyperparameters::read--> dimensions and expected tensors
//! ```
//!
//! Throughout this module, a *setting* is an entry of a Hugging Face config.json, and a *key* is an entry of GGUF
//! metadata. A tensor's *stem* is its GGUF name without the `blk.N.` prefix and the `.weight` or `.bias` suffix.

mod bert;
mod config;
mod embedding;
mod families;
mod hyperparameters;
mod keys;
mod layer;
mod projectors;
mod rope;
mod rope_config;
mod sliding_window;
mod tensors;

pub(crate) use bert::Bert;
pub(crate) use config::Config;
pub use embedding::Pooling;
pub(crate) use embedding::{DENSE_STEMS, Head, PromptedReranker};
pub use hyperparameters::CacheType;
pub(crate) use hyperparameters::Hyperparameters;
pub(crate) use keys::{KeyWriter, Keys};
pub(crate) use layer::{Attention, AttentionGate, DeltaNet, Experts, Layer, Mixer};
pub(crate) use projectors::{Projector, ProjectorFile, TensorChange, projector_type};
pub(crate) use rope::{Rope, RopePairs, Yarn};
use sliding_window::SlidingLayers;
pub use tensors::layer_of;
pub(crate) use tensors::{COMMON_NAMES, file_order, stays_f32, without_trailing_ones};

/// Returns a message for each tensor of a model that is missing, has the wrong shape or is unexpected. It fails if the
/// metadata does not describe a model that ggmill knows.
pub(crate) fn tensor_faults<'a>(
    metadata: &crate::gguf::Metadata,
    shapes: impl Iterator<Item = (&'a str, &'a [usize])>,
) -> Result<Vec<String>, String> {
    if Bert::is_described_by(metadata) {
        return Ok(Bert::read(metadata)?.tensor_faults(shapes));
    }
    Ok(Hyperparameters::read(metadata)?.tensor_faults(shapes))
}

/// How a gated feed-forward block combines the outputs of its gate and up projections.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Activation {
    /// SwiGLU computes `silu(gate) * up`.
    Silu,
    /// GeGLU computes `gelu(gate) * up`, with the tanh approximation of GELU.
    Gelu,
    /// gpt-oss computes `gate * sigmoid(1.702 * gate) * (up + 1)`.
    QuickGeluPlusOne,
}

/// The role of the dense feed-forward block in a layer that also has routed experts.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DenseBlockRole {
    /// The dense block is a shared expert, which every token passes through.
    Shared,
    /// The dense block is a shared expert whose output is scaled by a sigmoid gate.
    SharedAndGated,
    /// The dense block is a branch in parallel with the experts. Each branch, and the router, has its own norms.
    Apart,
}

/// The description of one model architecture. Each family lists only how it differs from [`Family::PLAIN`].
pub(crate) struct Family {
    // How the family is recognised.
    /// The value of `general.architecture`, which is also the prefix of the family's keys.
    pub name: &'static str,
    /// The transformers classes that `architectures[0]` in config.json may name.
    pub classes: &'static [&'static str],
    /// Each `model_type` of the family, with a JSON object of the values that transformers gives to the settings that a
    /// config leaves out.
    pub defaults: &'static [(&'static str, &'static str)],

    // Tensors.
    /// Maps checkpoint tensor names to GGUF names. It is searched before [`COMMON_NAMES`], and has the same form.
    pub names: &'static [(&'static str, &'static str)],
    /// The stems of the tensors that may have a bias.
    pub biases: &'static [&'static str],
    /// Whether those biases are mandatory, because llama.cpp does not load a file without them.
    pub requires_biases: bool,
    /// Whether the token embedding may stand in for a missing output matrix (tied embeddings).
    pub may_tie_output: bool,
    /// Whether llama.cpp multiplies the product of each matrix in a layer by a tensor `STEM.scale`, if there is one.
    /// NVFP4 keeps its global scale there.
    pub global_scales: bool,
    /// Whether a checkpoint's block for multi-token prediction is converted, as the layer after the last.
    pub has_mtp_block: bool,

    // The tokenizer.
    /// The names that llama.cpp's converter writes to `tokenizer.ggml.pre` for this family. They break the tie when
    /// several pre-tokenizers split text in the same way.
    pub pre_tokenizers: &'static [&'static str],
    /// Whether a vocabulary that fits both SentencePiece and Gemma 4's BPE over characters is written as the latter,
    /// as llama.cpp's converter does for this family.
    pub uses_character_bpe: bool,

    // Norms.
    /// The stem of the norm before the feed-forward block.
    pub feed_forward_norm: &'static str,
    /// The stem of the final norm, before the output matrix.
    pub output_norm: &'static str,
    /// Whether the checkpoint's RMSNorm multiplies by `1 + weight`. Conversion then adds 1 to the stored weights.
    pub zero_centered_norms: bool,
    /// Whether each head of Q and K goes through an RMSNorm.
    pub qk_norm: bool,
    /// Whether each head of V goes through an RMSNorm that has no weight.
    pub value_norm: bool,
    /// Whether the outputs of attention and of the feed-forward block are normalised before they are added to the
    /// residual stream.
    pub post_norms: bool,

    // Rotary position embeddings (RoPE).
    /// Which two dimensions of a head are rotated together, in the GGUF file.
    pub rope_pairs: RopePairs,
    /// Whether conversion permutes the rows of Q and K, because the checkpoint pairs a head's halves and the GGUF file
    /// pairs adjacent dimensions.
    pub reorders_qk: bool,
    /// Whether RoPE may rotate only a part of each head (`partial_rotary_factor`).
    pub partial_rope: bool,
    /// Whether llama.cpp divides the RoPE angles by a `rope_freqs` tensor, which can express any scaling of the
    /// frequencies.
    pub rope_divisors: bool,
    /// Whether the family uses LongRoPE, which has two tensors of divisors: one for contexts within the original
    /// length, and one for longer contexts.
    pub long_rope: bool,
    /// Whether llama.cpp reads the keys `yarn_beta_fast`, `yarn_beta_slow` and `yarn_log_multiplier` for this family.
    /// For the other families it uses YaRN's defaults.
    pub has_yarn_keys: bool,
    /// Whether YaRN's `truncate = false`, which GGUF cannot express, is dropped with a note instead of being refused.
    /// The released models ask for it, so a refusal would leave them with no GGUF at all.
    pub ignores_yarn_truncate: bool,

    // Attention.
    /// Whether a token sees only the tokens before it. If not, the model can only embed texts.
    pub is_causal: bool,
    /// Whether a full-attention layer that has no V matrix uses its K matrix for the values too.
    pub keys_as_values: bool,
    /// The sigmoid gate on the output of attention, if the family has one.
    pub attention_gate: Option<AttentionGate>,
    /// Whether each head has an attention sink: a learned logit that takes part in the softmax, but has no value
    /// vector.
    pub sinks: bool,
    /// How a file says which layers use sliding-window attention.
    sliding_layers: SlidingLayers,

    // The feed-forward block.
    /// The activation function of the dense blocks and of the experts.
    pub activation: Activation,
    /// Whether `ffn_up` is a fused matrix that holds the rows of the gate projection, and then those of the up
    /// projection.
    pub gate_in_up: bool,
    /// Whether llama.cpp also accepts the experts' gate and up matrices fused into one tensor, `ffn_gate_up_exps`.
    pub fuses_experts: bool,
    /// Whether the checkpoint stores the experts' matrices transposed, with a column for each output, and with the
    /// columns of gate and up interleaved.
    pub transposes_experts: bool,
    /// Whether some checkpoints store the experts' matrices transposed, with all of gate's columns before those of up.
    /// Their shapes tell which.
    pub may_transpose_experts: bool,
    /// The role of the dense block in a layer that also has routed experts.
    pub dense_block_role: DenseBlockRole,

    // Embedding and reranking.
    /// The number of dense layers that llama.cpp can apply after the pooling.
    pub dense_layer_count: usize,
    /// The family's rerankers, if their checkpoints look like its language models.
    pub reranker: Option<PromptedReranker>,

    // Hooks for whatever the fields above cannot describe.
    /// Runs during conversion, after the common keys are written. It writes the family's own keys, or refuses a
    /// configuration that GGUF cannot express.
    pub convert: fn(&Config, &mut KeyWriter) -> Result<(), String>,
    /// Returns the token mixer of the layer with the given index, or `None` if that layer uses attention.
    pub recurrent_mixer: fn(&Keys, usize) -> Result<Option<Mixer>, String>,
    /// Runs when a model is opened, after the common keys are read. It applies the family's own keys to the
    /// hyperparameters.
    pub read_own_keys: fn(&Keys, &mut Hyperparameters) -> Result<(), String>,
}

impl Family {
    /// The baseline that the families start from: a pre-norm decoder with RMSNorm, RoPE, full attention and SwiGLU.
    const PLAIN: Self = Self {
        name: "",
        classes: &[],
        defaults: &[],

        names: &[],
        biases: &["attn_q", "attn_k", "attn_v", "attn_qkv"],
        requires_biases: false,
        may_tie_output: true,
        global_scales: false,
        has_mtp_block: false,

        pre_tokenizers: &[],
        uses_character_bpe: false,

        feed_forward_norm: "ffn_norm",
        output_norm: "output_norm",
        zero_centered_norms: false,
        qk_norm: false,
        value_norm: false,
        post_norms: false,

        rope_pairs: RopePairs::Halves,
        reorders_qk: false,
        partial_rope: false,
        rope_divisors: false,
        long_rope: false,
        has_yarn_keys: false,
        ignores_yarn_truncate: false,

        is_causal: true,
        keys_as_values: false,
        attention_gate: None,
        sinks: false,
        sliding_layers: SlidingLayers::None,

        activation: Activation::Silu,
        gate_in_up: false,
        fuses_experts: false,
        transposes_experts: false,
        may_transpose_experts: false,
        dense_block_role: DenseBlockRole::Shared,

        dense_layer_count: 0,
        reranker: None,

        convert: |_, _| Ok(()),
        recurrent_mixer: |_, _| Ok(None),
        read_own_keys: |_, _| Ok(()),
    };

    /// Finds the first family that `matches`. If there is none, the error quotes `wanted_name` and lists the families.
    fn find(wanted_name: &str, matches: impl Fn(&Self) -> bool) -> Result<&'static Self, String> {
        if let Some(family) = families::ALL.iter().find(|family| matches(family)) {
            return Ok(family);
        }
        let known: Vec<_> = families::ALL.iter().map(|family| family.name).collect();
        Err(format!(
            "unknown model family {wanted_name:?}; ggmill converts and runs bert, {}",
            known.join(", ")
        ))
    }

    /// Finds the family for a value of `general.architecture`.
    pub fn named(architecture: &str) -> Result<&'static Self, String> {
        Self::find(architecture, |family| family.name == architecture)
    }

    /// Finds the family for a transformers class. A training wrapper may have put a prefix before the name, as in
    /// `FSDPLlamaForCausalLM`.
    pub fn of_class(class: &str) -> Result<&'static Self, String> {
        let unwrapped = ["FSDP", "Peft"]
            .iter()
            .find_map(|wrapper| class.strip_prefix(wrapper))
            .unwrap_or(class);
        Self::find(class, |family| family.classes.contains(&unwrapped))
    }

    /// Finds the family for the `model_type` of a config.json.
    pub fn of_model_type(model_type: &str) -> Result<&'static Self, String> {
        Self::find(model_type, |family| family.defaults_for(model_type).is_some())
    }

    /// Returns the JSON of the default settings for `model_type`, if that is one of this family's types.
    fn defaults_for(&self, model_type: &str) -> Option<&'static str> {
        let (_, defaults) = self.defaults.iter().find(|(name, _)| *name == model_type)?;
        Some(defaults)
    }
}
