//! Model families. Each is a small description that the converter, the checker and the runner all read.

mod config;
mod ernie;
mod gemma4;
mod hyperparameters;
mod keys;
mod llama;
mod maple;
mod qwen;
mod rope_config;
mod spark;
mod tensors;

pub(crate) use config::Config;
pub(crate) use hyperparameters::{Hyperparameters, Layer, Rope, Yarn};
pub(crate) use keys::{Keys, NewKeys};
pub(crate) use tensors::{COMMON_NAMES, file_order, layer_of, without_trailing_ones};

/// Which two dimensions of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RopePairs {
    Adjacent,
    Halves,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Activation {
    Silu,
    Gelu,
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
    pub rope_pairs: RopePairs,
    /// RoPE may turn only a part of each head.
    pub partial_rope: bool,
    /// llama.cpp divides the angles by a `rope_freqs` tensor, which can express any scaling of the frequencies.
    pub rope_divisors: bool,
    /// The checkpoint pairs halves, so conversion reorders the rows of Q and K.
    pub reorders_qk: bool,
    /// Each head of Q and K is normalised.
    pub qk_norm: bool,
    /// Each head of V is normalised, with no weight.
    pub value_norm: bool,
    /// The results of attention and of the feed-forward block are normalised before they join the residual.
    pub post_norms: bool,
    /// Each head's result is scaled by a sigmoid gate.
    pub head_gate: bool,
    /// Some layers see only a sliding window.
    pub windowed: bool,
    /// The embedding may stand in for a missing output matrix.
    pub may_tie_output: bool,
    pub activation: Activation,
    /// Writes the keys beyond the common ones, or refuses a configuration that the family cannot express.
    pub convert: fn(&Config, &mut NewKeys) -> Result<(), String>,
    /// Reads those keys back.
    pub refine: fn(&Keys, &mut Hyperparameters) -> Result<(), String>,
}

impl Family {
    const PLAIN: Self = Self {
        name: "",
        classes: &[],
        defaults: &[],
        names: &[],
        biases: &["attn_q", "attn_k", "attn_v", "attn_qkv"],
        rope_pairs: RopePairs::Halves,
        partial_rope: false,
        rope_divisors: false,
        reorders_qk: false,
        qk_norm: false,
        value_norm: false,
        post_norms: false,
        head_gate: false,
        windowed: false,
        may_tie_output: true,
        activation: Activation::Silu,
        convert: |_, _| Ok(()),
        refine: |_, _| Ok(()),
    };

    const ALL: &[Self] = &[
        llama::LLAMA,
        qwen::QWEN2,
        qwen::QWEN3,
        qwen::QWEN3_MOE,
        ernie::ERNIE,
        ernie::ERNIE_MOE,
        maple::MAPLE,
        spark::SPARK,
        gemma4::GEMMA4,
    ];

    fn find(what: &str, matches: impl Fn(&Self) -> bool) -> Result<&'static Self, String> {
        Self::ALL.iter().find(|family| matches(family)).ok_or_else(|| {
            let known: Vec<_> = Self::ALL.iter().map(|family| family.name).collect();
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
