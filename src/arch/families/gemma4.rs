//! Describes the text model of Google's Gemma 4, whose sliding-window and full-attention layers differ in head size.
//!
//! The small models give each layer a token embedding of its own, and their last layers reuse the KV caches of earlier
//! ones. The large models use K as V in the full-attention layers, and may have experts beside each dense block.
//!
//! `convert` turns config.json settings into GGUF keys, and `read_own_keys` applies the keys when a model is opened.
//! Both run after the code that all families share; see [`Family`].

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;

use crate::arch::rope::DEFAULT_ROPE_BASE;
use crate::arch::{Activation, Config, DenseBlockRole, Family, Hyperparameters, KeyWriter, Keys, SlidingLayers};
use crate::gguf::{Value, ValueType};

/// The soft cap on the logits that llama.cpp applies if the file has no key for it.
const DEFAULT_LOGIT_CAP: f32 = 30.0;
/// A divisor of the RoPE angle that is so large that its pair of dimensions is in effect not rotated.
const DIVISOR_FOR_NO_ROTATION: f32 = 1e30;

pub(super) const GEMMA4: Family = Family {
    name: "gemma4",
    classes: &[
        "Gemma4ForConditionalGeneration",
        "Gemma4ForCausalLM",
        "Gemma4UnifiedForConditionalGeneration",
        "Gemma4UnifiedForCausalLM",
    ],
    defaults: &[
        (
            "gemma4_text",
            r#"{"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30, "head_dim": 256,
        "global_head_dim": 512, "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131072,
        "sliding_window": 512, "hidden_size_per_layer_input": 256, "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}"#,
        ),
        (
            "gemma4_unified_text",
            r#"{"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30, "head_dim": 256,
        "global_head_dim": 512, "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 262144,
        "sliding_window": 1024, "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}"#,
        ),
    ],
    names: &[
        ("~.post_attention_layernorm", "post_attention_norm"),
        ("~.pre_feedforward_layernorm", "ffn_norm"),
        ("~.post_feedforward_layernorm", "post_ffw_norm"),
        ("~.layer_scalar", "layer_output_scale"),
        ("~.per_layer_input_gate", "inp_gate"),
        ("~.per_layer_projection", "proj"),
        ("~.post_per_layer_input_norm", "post_norm"),
        ("~.router.proj", "ffn_gate_inp"),
        ("~.router.scale", "ffn_gate_inp.scale"),
        ("~.router.per_expert_scale", "ffn_down_exps.scale"),
        ("~.experts.gate_up_proj", "ffn_gate_up_exps"),
        ("~.experts.down_proj", "ffn_down_exps"),
        ("~.pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
        ("~.post_feedforward_layernorm_1", "post_ffw_norm_1"),
        ("~.post_feedforward_layernorm_2", "post_ffw_norm_2"),
        ("model.embed_tokens_per_layer", "per_layer_token_embd"),
        ("model.per_layer_model_projection", "per_layer_model_proj"),
        ("model.per_layer_projection_norm", "per_layer_proj_norm"),
    ],
    biases: &[],
    uses_character_bpe: true,
    partial_rope: true,
    qk_norm: true,
    value_norm: true,
    post_norms: true,
    keys_as_values: true,
    sliding_layers: SlidingLayers::Listed,
    fuses_experts: true,
    dense_block_role: DenseBlockRole::Apart,
    activation: Activation::Gelu,
    convert,
    read_own_keys,
    ..Family::PLAIN
};

/// Writes Gemma 4's own keys, and refuses the settings that GGUF cannot express.
fn convert(config: &Config, keys: &mut KeyWriter) -> Result<(), String> {
    config.ensure_value("hidden_activation", "gelu_pytorch_tanh")?;
    config.ensure_value("attention_bias", false)?;
    // "vision" lets only the tokens of an image attend to later ones, so text stays causal. "all" is refused.
    if config.optional::<String>("use_bidirectional_attention")?.as_deref() == Some("all") {
        config.ensure_value("use_bidirectional_attention", "vision")?;
    }
    let sliding_rope = config.rope_settings("sliding_attention")?;
    sliding_rope.ensure_value("partial_rotary_factor", 1)?;
    if !config.is_true("enable_moe_block")? {
        keys.remove("expert_count");
        keys.remove("expert_used_count");
    }

    let sliding_head_dim = config.head_dim()?;
    let full_head_dim = full_attention_head_dim(config, sliding_head_dim)?;
    for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
        keys.set(key, full_head_dim);
        keys.set(&format!("{key}_swa"), sliding_head_dim);
    }
    let kv_shared_layers: u32 = config.optional("num_kv_shared_layers")?.unwrap_or(0);
    keys.set("attention.shared_kv_layers", kv_shared_layers);
    let layer_input_width: u32 = config.optional("hidden_size_per_layer_input")?.unwrap_or(0);
    keys.set("embedding_length_per_layer_input", layer_input_width);
    // A model with no cap gets a 0, because a missing key would mean `DEFAULT_LOGIT_CAP`.
    let logit_cap: f32 = config.optional("final_logit_softcapping")?.unwrap_or(0.0);
    keys.set("final_logit_softcapping", logit_cap);

    let layer_types: Vec<String> = config.required("layer_types")?;
    if config.is_true("use_double_wide_mlp")? {
        write_double_wide_feed_forward(config, layer_types.len(), kv_shared_layers as usize, keys)?;
    }
    write_kv_heads_per_layer(config, &layer_types, keys)?;
    write_proportional_rope(config, full_head_dim, keys)
}

/// Reads a setting of the full-attention layers from `per_layer_config`. In newer checkpoints, that object lists those
/// layers one by one, with only the settings in which they differ from the sliding layers.
fn full_attention_override<T: DeserializeOwned>(config: &Config, setting: &str) -> Result<Option<T>, String> {
    let layers: BTreeMap<String, Config> = config.optional("per_layer_config")?.unwrap_or_default();
    for layer in layers.values() {
        if let Some(value) = layer.optional(setting)? {
            return Ok(Some(value));
        }
    }
    Ok(None)
}

/// Returns the head size of the full-attention layers, which older checkpoints call `global_head_dim`.
fn full_attention_head_dim(config: &Config, sliding_head_dim: u32) -> Result<u32, String> {
    let head_dim = if config.optional::<Config>("per_layer_config")?.is_some() {
        full_attention_override(config, "head_dim")?
    } else {
        config.optional("global_head_dim")?
    };
    KeyWriter::check_len("global_head_dim", head_dim.unwrap_or(sliding_head_dim))
}

/// Writes a feed-forward width for each layer, which is doubled in the last `kv_shared_layers` of them.
fn write_double_wide_feed_forward(
    config: &Config,
    layer_count: usize,
    kv_shared_layers: usize,
    keys: &mut KeyWriter,
) -> Result<(), String> {
    let width: i32 = config.required("intermediate_size")?;
    let mut widths = vec![width; layer_count];
    widths[layer_count.saturating_sub(kv_shared_layers)..].fill(width.saturating_mul(2));
    keys.set("feed_forward_length", Value::array(ValueType::I32, widths));
    Ok(())
}

/// Writes a number of KV heads for each layer, if the config gives the full-attention layers a number of their own.
fn write_kv_heads_per_layer(config: &Config, layer_types: &[String], keys: &mut KeyWriter) -> Result<(), String> {
    let uses_k_as_v = config.is_true("attention_k_eq_v")?;
    let older_setting = config.optional::<i32>("num_global_key_value_heads")?;
    let full_kv_heads = match (full_attention_override(config, "num_key_value_heads")?, older_setting) {
        (Some(heads), _) => heads,
        // The older setting takes effect only together with `attention_k_eq_v`.
        (None, Some(heads)) if uses_k_as_v => heads,
        _ => return Ok(()),
    };
    let sliding_kv_heads: i32 = config.required("num_key_value_heads")?;
    let kv_heads = layer_types.iter().map(|layer_type| {
        if layer_type == "full_attention" {
            full_kv_heads
        } else {
            sliding_kv_heads
        }
    });
    keys.set("attention.head_count_kv", Value::array(ValueType::I32, kv_heads));
    Ok(())
}

/// Converts the "proportional" RoPE of the full-attention layers. It computes the frequencies for the whole head, but
/// rotates only the first pairs. GGUF expresses that with a huge divisor for each of the other pairs.
fn write_proportional_rope(config: &Config, head_dim: u32, keys: &mut KeyWriter) -> Result<(), String> {
    let rope = config.rope_settings("full_attention")?;
    rope.ensure_value("rope_type", "proportional")?;
    rope.ensure_value("factor", 1)?;
    let rotated_pairs = rope.rotary_dims(head_dim)? / 2;
    keys.set("rope.freq_base", rope.optional("rope_theta")?.unwrap_or(1e6f32));
    let divisors = (0..head_dim / 2).map(|pair| {
        if pair < rotated_pairs {
            1.0
        } else {
            DIVISOR_FOR_NO_ROTATION
        }
    });
    keys.set_rope_divisors(divisors.collect());
    Ok(())
}

/// Sets the scales, the per-layer embeddings, the logit soft cap, the shared KV caches and the dense blocks' widths.
fn read_own_keys(keys: &Keys, hyperparameters: &mut Hyperparameters) -> Result<(), String> {
    hyperparameters.embedding_scale = (hyperparameters.width as f32).sqrt();
    if keys.required::<usize>("embedding_length_per_layer_input")? > 0 {
        hyperparameters.layer_input_width = keys.size("embedding_length_per_layer_input")?;
    }
    let logit_cap = keys.optional("final_logit_softcapping")?.unwrap_or(DEFAULT_LOGIT_CAP);
    hyperparameters.logit_cap = if logit_cap > 0.0 { Some(logit_cap) } else { None };

    // The last `shared` layers have no KV cache of their own. Those with full attention read the cache of the last
    // layer that has one, and those with a sliding window read the cache of the layer before that.
    let shared: usize = keys.optional("attention.shared_kv_layers")?.unwrap_or(0);
    let first_shared = hyperparameters.layers.len().saturating_sub(shared);
    if shared > 0 && first_shared < 2 {
        return Err(format!(
            "{shared} layers are to share caches, which leaves too few to write them"
        ));
    }
    for (index, attention) in hyperparameters.attention_layers_mut() {
        let is_sliding = attention.window.is_some();
        attention.score_scale = 1.0;
        if is_sliding && let Some(rope) = &mut attention.rope {
            rope.base = keys.positive_or("rope.freq_base_swa", DEFAULT_ROPE_BASE)?;
        }
        if index >= first_shared {
            attention.cache_layer = if is_sliding { first_shared - 2 } else { first_shared - 1 };
        }
    }

    // Every layer has a dense block, even if it also has experts.
    let widths = keys.required_per_layer("feed_forward_length")?;
    for (layer, width) in hyperparameters.layers.iter_mut().zip(widths) {
        layer.dense_width = keys.check_size("feed_forward_length", width)?;
    }
    Ok(())
}
