//! Describes the text model of Google's Gemma 3. It has norms both before and after each block, and on Q and K. Five
//! layers of sliding-window attention alternate with one of full attention, and the two types have different RoPE
//! bases.
//!
//! `convert` turns config.json settings into GGUF keys, and `read_own_keys` applies the keys when a model is opened.
//! Both run after the code that all families share; see [`Family`].

use crate::arch::rope::DEFAULT_ROPE_BASE;
use crate::arch::{Activation, Config, Family, Hyperparameters, KeyWriter, Keys, SlidingLayers};

/// Every sixth layer has full attention, unless the file gives another period.
const DEFAULT_PERIOD: u32 = 6;
/// llama.cpp recognises the 27B model by this number of layers. It scales that model's attention scores by
/// `hidden_size / heads` instead of the head size, since no GGUF key holds `query_pre_attn_scalar`.
const LAYERS_OF_27B: usize = 62;

pub(super) const GEMMA3: Family = Family {
    name: "gemma3",
    classes: &["Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"],
    defaults: &[(
        "gemma3_text",
        r#"{"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "head_dim": 256,
        "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131072, "sliding_window": 4096,
        "query_pre_attn_scalar": 256, "rope_theta": 1e6}"#,
    )],
    names: &[
        ("~.post_attention_layernorm", "post_attention_norm"),
        ("~.pre_feedforward_layernorm", "ffn_norm"),
        ("~.post_feedforward_layernorm", "post_ffw_norm"),
    ],
    biases: &[],
    zero_centered_norms: true,
    qk_norm: true,
    post_norms: true,
    sliding_layers: SlidingLayers::Periodic(DEFAULT_PERIOD as usize),
    activation: Activation::Gelu,
    convert,
    read_own_keys,
    ..Family::PLAIN
};

/// EmbeddingGemma, in which each token attends in both directions, and a sliding window reaches half its size each way.
pub(super) const GEMMA_EMBEDDING: Family = Family {
    name: "gemma-embedding",
    classes: &["Gemma3TextModel"],
    is_causal: false,
    dense_layer_count: 2,
    convert: convert_embedding,
    ..GEMMA3
};

fn convert(config: &Config, keys: &mut KeyWriter) -> Result<(), String> {
    config.ensure_value("use_bidirectional_attention", false)?;
    convert_layers(config, keys)
}

fn convert_embedding(config: &Config, keys: &mut KeyWriter) -> Result<(), String> {
    if !config.is_true("use_bidirectional_attention")? {
        return Err("use_bidirectional_attention is not true, and GGUF has no causal Gemma3TextModel".into());
    }
    keys.set("attention.causal", false);
    convert_layers(config, keys)
}

/// Writes the keys for the logit soft cap and the sliding layers, and refuses the settings that llama.cpp does not
/// read.
fn convert_layers(config: &Config, keys: &mut KeyWriter) -> Result<(), String> {
    config.ensure_value("hidden_activation", "gelu_pytorch_tanh")?;
    config.ensure_value("attention_bias", false)?;
    config.ensure_value("attn_logit_softcapping", serde_json::Value::Null)?;
    let scalar_in_llama_cpp = if config.required::<usize>("num_hidden_layers")? == LAYERS_OF_27B {
        config.hidden_size_per_head()?
    } else {
        config.head_dim()?
    };
    config.ensure_value("query_pre_attn_scalar", scalar_in_llama_cpp)?;
    keys.set_if_some(
        "final_logit_softcapping",
        config.optional::<f32>("final_logit_softcapping")?,
    );

    let stated_period = config.first_present(&["sliding_window_pattern", "_sliding_window_pattern"])?;
    let period = config.full_attention_period("sliding_attention", stated_period.unwrap_or(DEFAULT_PERIOD))?;
    // With a period of 1, every layer has full attention.
    if period != 1 {
        keys.set("attention.sliding_window", config.required::<u32>("sliding_window")?);
        if period != DEFAULT_PERIOD {
            keys.set("attention.sliding_window_pattern", period);
        }
    }

    // llama.cpp would apply YaRN's magnitude to the sliding layers too, which are not meant to be scaled.
    if config.rope_settings("full_attention")?.rope_type()? == "yarn" {
        return Err("RoPE scaling of type \"yarn\" cannot be expressed for this family".into());
    }
    let sliding_rope = config.child("rope_parameters")?.child("sliding_attention")?;
    sliding_rope.ensure_value("rope_type", "default")?;
    let newer_base = sliding_rope.optional::<f32>("rope_theta")?;
    let older_base = config.optional::<f32>("rope_local_base_freq")?;
    keys.set(
        "rope.freq_base_swa",
        newer_base.or(older_base).unwrap_or(DEFAULT_ROPE_BASE),
    );
    Ok(())
}

/// Sets the embedding scale, the logit soft cap, the 27B model's score scale, and the sliding layers' unscaled RoPE.
fn read_own_keys(keys: &Keys, hyperparameters: &mut Hyperparameters) -> Result<(), String> {
    let width = hyperparameters.width as f32;
    let is_27b = hyperparameters.layers.len() == LAYERS_OF_27B;
    hyperparameters.embedding_scale = width.sqrt();
    hyperparameters.logit_cap = keys.optional("final_logit_softcapping")?.filter(|&cap| cap > 0.0);
    for (_, attention) in hyperparameters.attention_layers_mut() {
        if is_27b {
            attention.score_scale = 1.0 / (width / attention.heads as f32).floor().sqrt();
        }
        if attention.window.is_some()
            && let Some(rope) = &mut attention.rope
        {
            rope.base = keys.positive_or("rope.freq_base_swa", DEFAULT_ROPE_BASE)?;
            rope.factor = 1.0;
        }
    }
    Ok(())
}
