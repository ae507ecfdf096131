//! Gemma 4's text model. The small ones have an embedding for each layer, and last layers that share earlier caches; the
//! large ones use keys as values, and may have experts beside each dense block.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;

use crate::arch::{Activation, BesideExperts, Config, Family, Hyperparameters, Keys, NewKeys, Windows};
use crate::gguf::{Value, ValueType};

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
    merges_characters: true,
    partial_rope: true,
    qk_norm: true,
    value_norm: true,
    post_norms: true,
    keys_as_values: true,
    windows: Windows::Listed,
    fuses_experts: true,
    beside_experts: BesideExperts::Apart,
    activation: Activation::Gelu,
    convert,
    refine,
    ..Family::PLAIN
};

/// Newer checkpoints give the full layers' settings layer by layer.
fn of_full_layers<T: DeserializeOwned>(config: &Config, setting: &str) -> Result<Option<T>, String> {
    let layers: Option<BTreeMap<String, Config>> = config.optional("per_layer_config")?;
    let listed = layers
        .iter()
        .flatten()
        .find_map(|(_, layer)| layer.optional(setting).transpose());
    listed.transpose()
}

fn convert(config: &Config, keys: &mut NewKeys) -> Result<(), String> {
    config.insist("hidden_activation", "gelu_pytorch_tanh")?;
    config.insist("attention_bias", false)?;
    // The other value lets only the tokens of an image see ahead.
    if config.optional::<String>("use_bidirectional_attention")?.as_deref() == Some("all") {
        config.insist("use_bidirectional_attention", "vision")?;
    }
    config.rope("sliding_attention")?.insist("partial_rotary_factor", 1)?;
    if config.optional("enable_moe_block")? != Some(true) {
        ["expert_count", "expert_used_count"]
            .into_iter()
            .for_each(|key| keys.remove(key));
    }
    let sliding = config.head_dim()?;
    // Such a list leaves out whatever the full layers have in common with the others.
    let full = match config.optional::<Config>("per_layer_config")? {
        Some(_) => of_full_layers(config, "head_dim")?.unwrap_or(sliding),
        None => config.optional("global_head_dim")?.unwrap_or(sliding),
    };
    let full = NewKeys::bounded("global_head_dim", full)?;
    for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
        keys.set(key, full);
        keys.set(&format!("{key}_swa"), sliding);
    }
    let shared = config.optional("num_kv_shared_layers")?.unwrap_or(0u32);
    keys.set("attention.shared_kv_layers", shared);
    keys.set(
        "embedding_length_per_layer_input",
        config.optional("hidden_size_per_layer_input")?.unwrap_or(0u32),
    );
    // Written even when there is no cap, because a missing key means 30.
    keys.set(
        "final_logit_softcapping",
        config.optional("final_logit_softcapping")?.unwrap_or(0f32),
    );

    let kinds: Vec<String> = config.required("layer_types")?;
    if config.optional("use_double_wide_mlp")? == Some(true) {
        let width = config.required::<i32>("intermediate_size")?;
        let first_shared = kinds.len().saturating_sub(shared as usize);
        let widths = (0..kinds.len()).map(|layer| {
            if layer < first_shared {
                width
            } else {
                width.saturating_mul(2)
            }
        });
        keys.set("feed_forward_length", Value::array(ValueType::I32, widths));
    }
    let keys_are_values = config.optional("attention_k_eq_v")? == Some(true);
    let older = config
        .optional::<i32>("num_global_key_value_heads")?
        .filter(|_| keys_are_values);
    if let Some(full_heads) = of_full_layers(config, "num_key_value_heads")?.or(older) {
        let sliding_heads = config.required("num_key_value_heads")?;
        let heads = kinds.iter().map(|kind| {
            if kind == "full_attention" {
                full_heads
            } else {
                sliding_heads
            }
        });
        keys.set("attention.head_count_kv", Value::array(ValueType::I32, heads));
    }

    // "Proportional" RoPE turns only the first pairs. A huge divisor holds the others still.
    let rope = config.rope("full_attention")?;
    rope.insist("rope_type", "proportional")?;
    rope.insist("factor", 1)?;
    let turning = rope.rotated(full)? / 2;
    keys.set("rope.freq_base", rope.optional("rope_theta")?.unwrap_or(1e6f32));
    keys.set_rope_divisors(
        (0..full / 2)
            .map(|pair| if pair < turning { 1.0 } else { 1e30 })
            .collect(),
    );
    Ok(())
}

fn refine(keys: &Keys, hyperparameters: &mut Hyperparameters) -> Result<(), String> {
    hyperparameters.embedding_scale = (hyperparameters.width as f32).sqrt();
    if keys.required::<usize>("embedding_length_per_layer_input")? > 0 {
        hyperparameters.layer_input_width = keys.size("embedding_length_per_layer_input")?;
    }
    hyperparameters.logit_cap =
        Some(keys.optional("final_logit_softcapping")?.unwrap_or(30.0)).filter(|&cap| cap > 0.0);

    let shared: usize = keys.optional("attention.shared_kv_layers")?.unwrap_or(0);
    let first_shared = hyperparameters.layers.len().saturating_sub(shared);
    if shared > 0 && first_shared < 2 {
        return Err(format!(
            "{shared} layers are to share caches, which leaves too few to write them"
        ));
    }
    for (index, attention) in hyperparameters.attention_mut() {
        attention.score_scale = 1.0;
        if let (Some(rope), Some(_)) = (&mut attention.rope, attention.window) {
            rope.base = keys.positive_or("rope.freq_base_swa", 1e4)?;
        }
        if index >= first_shared {
            attention.cache_layer = first_shared - if attention.window.is_some() { 2 } else { 1 };
        }
    }
    let widths = keys.required_per_layer("feed_forward_length")?;
    for (layer, width) in hyperparameters.layers.iter_mut().zip(widths) {
        layer.dense_width = keys.plausible("feed_forward_length", width)?;
    }
    Ok(())
}
