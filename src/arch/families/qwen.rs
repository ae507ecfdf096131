//! Qwen2, Qwen3, and Qwen3 with experts.

use crate::arch::{Config, Family, NewKeys};

pub(super) const QWEN2: Family = Family {
    name: "qwen2",
    classes: &["Qwen2ForCausalLM", "Qwen2Model"],
    defaults: &[(
        "qwen2",
        r#"{"hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
        "num_attention_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}"#,
    )],
    biases: &["attn_q", "attn_k", "attn_v", "attn_qkv", "output"],
    convert,
    ..Family::PLAIN
};

pub(super) const QWEN3: Family = Family {
    name: "qwen3",
    classes: &["Qwen3ForCausalLM", "Qwen3Model"],
    defaults: &[(
        "qwen3",
        r#"{"hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32, "head_dim": 128,
        "num_attention_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}"#,
    )],
    qk_norm: true,
    convert,
    ..Family::PLAIN
};

pub(super) const QWEN3_MOE: Family = Family {
    name: "qwen3moe",
    classes: &["Qwen3MoeForCausalLM"],
    defaults: &[(
        "qwen3_moe",
        r#"{"hidden_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 32,
        "num_key_value_heads": 4, "max_position_embeddings": 32768, "sliding_window": 4096, "moe_intermediate_size": 768,
        "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": false}"#,
    )],
    convert: convert_experts,
    ..QWEN3
};

fn convert(config: &Config, keys: &mut NewKeys) -> Result<(), String> {
    let any_slides = match config.optional::<Vec<String>>("layer_types")? {
        Some(kinds) => kinds.iter().any(|kind| kind != "full_attention"),
        None => config.optional("max_window_layers")?.unwrap_or(0u32) < config.required("num_hidden_layers")?,
    };
    if any_slides && config.optional("use_sliding_window")? == Some(true) {
        config.limit_context_to_window(keys)?;
    }
    Ok(())
}

fn convert_experts(config: &Config, keys: &mut NewKeys) -> Result<(), String> {
    config.insist("norm_topk_prob", true)?;
    config.insist("decoder_sparse_step", 1)?;
    config.insist("mlp_only_layers", Vec::<u32>::new())?;
    // Here the window is in all layers or in none.
    if config.optional("use_sliding_window")? == Some(true) {
        config.limit_context_to_window(keys)?;
    }
    Ok(())
}
