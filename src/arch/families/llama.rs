//! Llama 2 and 3, SmolLM2, Mistral, Mixtral and MiniCPM5.

use std::f32::consts::TAU;

use crate::arch::{Config, Family, NewKeys, RopePairs};

pub(super) const LLAMA: Family = Family {
    name: "llama",
    classes: &[
        "LlamaForCausalLM",
        "LLaMAForCausalLM",
        "MistralForCausalLM",
        "MixtralForCausalLM",
        "LlamaModel",
        "MistralModel",
        "MixtralModel",
    ],
    defaults: &[
        (
            "llama",
            r#"{"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
            "num_attention_heads": 32, "max_position_embeddings": 2048}"#,
        ),
        (
            "mistral",
            r#"{"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
            "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}"#,
        ),
        (
            "mixtral",
            r#"{"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
            "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
            "rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 2}"#,
        ),
    ],
    names: &[
        ("~.block_sparse_moe.gate", "ffn_gate_inp"),
        ("~.block_sparse_moe.experts.gate_proj", "ffn_gate_exps"),
        ("~.block_sparse_moe.experts.up_proj", "ffn_up_exps"),
        ("~.block_sparse_moe.experts.gate_up_proj", "ffn_gate_exps+ffn_up_exps"),
        ("~.block_sparse_moe.experts.down_proj", "ffn_down_exps"),
        ("~.block_sparse_moe.experts.#.w1", "ffn_gate_exps"),
        ("~.block_sparse_moe.experts.#.w3", "ffn_up_exps"),
        ("~.block_sparse_moe.experts.#.w2", "ffn_down_exps"),
    ],
    biases: &[
        "attn_q",
        "attn_k",
        "attn_v",
        "attn_qkv",
        "attn_output",
        "ffn_gate",
        "ffn_up",
        "ffn_down",
    ],
    rope_pairs: RopePairs::Adjacent,
    rope_divisors: true,
    reorders_qk: true,
    convert,
    ..Family::PLAIN
};

fn convert(config: &Config, keys: &mut NewKeys) -> Result<(), String> {
    // Llama itself has no window, and ignores the setting.
    let model_type = config.optional::<String>("model_type")?;
    if model_type.is_some_and(|model_type| model_type != "llama") {
        config.limit_context_to_window(keys)?;
    }
    convert_without_window(config, keys)
}

pub(super) fn convert_without_window(config: &Config, keys: &mut NewKeys) -> Result<(), String> {
    let head_dim = NewKeys::bounded("head_dim", config.head_dim()?)?;
    keys.set_if_some("vocab_size", config.optional::<u32>("vocab_size")?);
    keys.set("rope.dimension_count", head_dim);
    let rope = config.rope("full_attention")?;
    if rope.rope_type()? == "llama3" {
        let divisors = llama3_divisors(&rope, head_dim, config.required("max_position_embeddings")?)?;
        keys.set_rope_divisors(divisors);
    }
    Ok(())
}

/// Llama 3 slows the long waves by `factor`, keeps the short ones, and blends those between.
fn llama3_divisors(rope: &Config, head_dim: u32, context: f32) -> Result<Vec<f32>, String> {
    let setting = |key, default: f32| rope.optional(key).map(|value| value.unwrap_or(default));
    let base = setting("rope_theta", 1e4)?;
    let factor = setting("factor", 8.0)?;
    let low = setting("low_freq_factor", 1.0)?;
    let high = setting("high_freq_factor", 4.0)?;
    let context = setting("original_max_position_embeddings", context)?;
    let divisor = |pair: u32| match context / (TAU * base.powf((2 * pair) as f32 / head_dim as f32)) {
        turns if turns > high => 1.0,
        turns if turns < low => factor,
        turns => {
            let blend = (turns - low) / (high - low);
            1.0 / ((1.0 - blend) / factor + blend)
        }
    };
    Ok((0..head_dim / 2).map(divisor).collect())
}
