//! Model families. Each is a small description that the converter, the checker and the runner all read.

mod config;
mod families;
mod hyperparameters;
mod keys;
mod layer;
mod rope;
mod rope_config;
mod tensors;
mod windows;

pub(crate) use config::Config;
pub use hyperparameters::CacheType;
pub(crate) use hyperparameters::Hyperparameters;
pub(crate) use keys::{Keys, NewKeys};
pub(crate) use layer::{Attention, AttentionGate, DeltaNet, Experts, Layer, Mixer};
pub(crate) use rope::{Rope, RopePairs, Yarn};
pub use tensors::layer_of;
pub(crate) use tensors::{COMMON_NAMES, file_order, stays_f32, without_trailing_ones};
use windows::Windows;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Activation {
    Silu,
    Gelu,
    /// `gate·sigmoid(1.702·gate) ⊙ (up + 1)`
    QuickGeluPlusOne,
}

/// What a dense block is, in a layer that also has routed experts.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BesideExperts {
    /// An expert that every token meets.
    Shared,
    /// The same, with a weight from a sigmoid.
    SharedAndGated,
    /// A branch of its own. Both branches, and the router, have their own norms.
    Apart,
}

/// What sets a family apart from [`Family::PLAIN`].
pub(crate) struct Family {
    /// `general.architecture`
    pub name: &'static str,
    /// The values of `architectures[0]` in config.json.
    pub classes: &'static [&'static str],
    /// Each `model_type` of the family, with the values that transformers gives the settings that a config leaves out.
    pub defaults: &'static [(&'static str, &'static str)],
    /// Checkpoint and GGUF names that go before [`COMMON_NAMES`], in the same form.
    pub names: &'static [(&'static str, &'static str)],
    /// Stems of the layer tensors that may have a bias.
    pub biases: &'static [&'static str],
    /// llama.cpp does not load a file without them.
    pub requires_biases: bool,
    /// Of the pre-tokenizers that cut alike, those that llama.cpp's converter names for this family.
    pub pre_tokenizers: &'static [&'static str],
    /// Where a vocabulary fits both SentencePiece's scheme and Gemma 4's, llama.cpp's converter writes the latter.
    pub merges_characters: bool,
    /// The stems of the norm before the feed-forward block, and of the last one.
    pub feed_forward_norm: &'static str,
    pub output_norm: &'static str,
    /// The checkpoint holds the norms' weights less 1.
    pub centres_norms: bool,
    pub rope_pairs: RopePairs,
    /// RoPE may turn only a part of each head.
    pub partial_rope: bool,
    /// llama.cpp divides the angles by a `rope_freqs` tensor, which can express any scaling of the frequencies.
    pub rope_divisors: bool,
    /// It has two such tensors: for contexts within the original one, and for longer ones.
    pub long_rope: bool,
    /// llama.cpp reads YaRN's betas and its weight on the magnitude.
    pub tunes_yarn: bool,
    /// The released models ask for a ramp that GGUF cannot express, so a refusal would leave them with no GGUF at all.
    pub truncates_yarn_anyway: bool,
    /// The checkpoint pairs halves, so conversion reorders the rows of Q and K.
    pub reorders_qk: bool,
    /// Each head of Q and K is normalised.
    pub qk_norm: bool,
    /// Each head of V is normalised, with no weight.
    pub value_norm: bool,
    /// The results of attention and of the feed-forward block are normalised before they join the residual.
    pub post_norms: bool,
    /// A full layer that has no value matrix uses the key matrix twice.
    pub keys_as_values: bool,
    pub attention_gate: Option<AttentionGate>,
    /// Each head's softmax has one more term, which has no value.
    pub sinks: bool,
    windows: Windows,
    /// `ffn_up` holds the gate's rows, and then its own.
    pub gate_in_up: bool,
    /// llama.cpp also loads the experts' gate and up matrices as one tensor.
    pub fuses_experts: bool,
    /// The checkpoint's experts have a column for each output, and those of gate and up alternate.
    pub transposes_experts: bool,
    pub beside_experts: BesideExperts,
    /// The embedding may stand in for a missing output matrix.
    pub may_tie_output: bool,
    pub activation: Activation,
    /// Writes the keys beyond the common ones, or refuses a configuration that the family cannot express.
    pub convert: fn(&Config, &mut NewKeys) -> Result<(), String>,
    /// The mixer of a layer, if it is not attention.
    pub recurrence: fn(&Keys, usize) -> Result<Option<Mixer>, String>,
    /// Reads the family's own keys back.
    pub refine: fn(&Keys, &mut Hyperparameters) -> Result<(), String>,
}

impl Family {
    const PLAIN: Self = Self {
        name: "",
        classes: &[],
        defaults: &[],
        names: &[],
        biases: &["attn_q", "attn_k", "attn_v", "attn_qkv"],
        requires_biases: false,
        pre_tokenizers: &[],
        merges_characters: false,
        feed_forward_norm: "ffn_norm",
        output_norm: "output_norm",
        centres_norms: false,
        long_rope: false,
        tunes_yarn: false,
        truncates_yarn_anyway: false,
        rope_pairs: RopePairs::Halves,
        partial_rope: false,
        rope_divisors: false,
        reorders_qk: false,
        qk_norm: false,
        value_norm: false,
        post_norms: false,
        keys_as_values: false,
        attention_gate: None,
        sinks: false,
        windows: Windows::None,
        gate_in_up: false,
        fuses_experts: false,
        transposes_experts: false,
        beside_experts: BesideExperts::Shared,
        may_tie_output: true,
        activation: Activation::Silu,
        convert: |_, _| Ok(()),
        recurrence: |_, _| Ok(None),
        refine: |_, _| Ok(()),
    };

    fn find(what: &str, matches: impl Fn(&Self) -> bool) -> Result<&'static Self, String> {
        families::ALL.iter().find(|family| matches(family)).ok_or_else(|| {
            let known: Vec<_> = families::ALL.iter().map(|family| family.name).collect();
            format!(
                "unknown model family {what:?}; ggmill converts and runs {}",
                known.join(", ")
            )
        })
    }

    pub fn named(architecture: &str) -> Result<&'static Self, String> {
        Self::find(architecture, |family| family.name == architecture)
    }

    /// A trainer's wrapper may go before the class, as in `FSDPLlamaForCausalLM`.
    pub fn of_class(class: &str) -> Result<&'static Self, String> {
        let bare = ["FSDP", "Peft"]
            .iter()
            .find_map(|wrapper| class.strip_prefix(wrapper))
            .unwrap_or(class);
        Self::find(class, |family| family.classes.contains(&bare))
    }

    pub fn of_model_type(model_type: &str) -> Result<&'static Self, String> {
        Self::find(model_type, |family| {
            family.defaults.iter().any(|(own, _)| *own == model_type)
        })
    }
}
