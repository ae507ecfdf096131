//! Describes GGUF's `llama` architecture, which covers Llama 2 and 3, SmolLM2, Mistral, Mixtral and MiniCPM5. Granite
//! and Ministral 3 are derived from this description.
//!
//! `convert` turns config.json settings into GGUF keys, after the code that all families share; see [`Family`].

use std::f32::consts::TAU;

use crate::arch::rope::DEFAULT_ROPE_BASE;
use crate::arch::{Config, Family, KeyWriter, RopePairs};

pub(super) const LLAMA: Family = Family {
    name: "llama",
    classes: &[
        "LlamaForCausalLM",
        "LLaMAForCausalLM",
        "VLlama3ForCausalLM",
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
    // These are Mixtral's names. The dense models need only the common ones.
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
    global_scales: true,
    rope_pairs: RopePairs::Adjacent,
    rope_divisors: true,
    reorders_qk: true,
    convert,
    ..Family::PLAIN
};

/// Writes Llama's own keys. llama.cpp does not apply Mistral's sliding window, so the context is limited to it.
fn convert(config: &Config, keys: &mut KeyWriter) -> Result<(), String> {
    // Llama itself has no sliding window, and transformers ignores the setting there.
    if let Some(model_type) = config.optional::<String>("model_type")?
        && model_type != "llama"
    {
        config.limit_context_to_window(keys)?;
    }
    write_vocab_and_rope_keys(config, keys)
}

/// Writes the vocabulary size, the number of rotated dimensions, and the divisors for Llama 3's RoPE scaling.
pub(super) fn write_vocab_and_rope_keys(config: &Config, keys: &mut KeyWriter) -> Result<(), String> {
    let head_dim = KeyWriter::check_len("head_dim", config.head_dim()?)?;
    keys.set_if_some("vocab_size", config.optional::<u32>("vocab_size")?);
    keys.set("rope.dimension_count", head_dim);
    let rope = config.rope_settings("full_attention")?;
    if rope.rope_type()? == "llama3" {
        let divisors = llama3_divisors(&rope, head_dim, config.required("max_position_embeddings")?)?;
        keys.set_rope_divisors(divisors);
    }
    Ok(())
}

/// Expresses Llama 3's RoPE scaling as a divisor of the angle for each pair of dimensions. It divides the low
/// frequencies by `factor`, keeps the high ones, and blends the two in between. A frequency is judged by the number of
/// rotations that it makes within the original context, which is `context` unless the settings in `rope` give one.
fn llama3_divisors(rope: &Config, head_dim: u32, context: f32) -> Result<Vec<f32>, String> {
    let base: f32 = rope.optional("rope_theta")?.unwrap_or(DEFAULT_ROPE_BASE);
    let factor: f32 = rope.optional("factor")?.unwrap_or(8.0);
    let low_freq_factor: f32 = rope.optional("low_freq_factor")?.unwrap_or(1.0);
    let high_freq_factor: f32 = rope.optional("high_freq_factor")?.unwrap_or(4.0);
    let original_context: f32 = rope.optional("original_max_position_embeddings")?.unwrap_or(context);

    let mut divisors = Vec::new();
    for pair in 0..head_dim / 2 {
        let wavelength = TAU * base.powf((2 * pair) as f32 / head_dim as f32);
        let rotations = original_context / wavelength;
        let divisor = if rotations > high_freq_factor {
            1.0
        } else if rotations < low_freq_factor {
            factor
        } else {
            let blend = (rotations - low_freq_factor) / (high_freq_factor - low_freq_factor);
            1.0 / ((1.0 - blend) / factor + blend)
        };
        divisors.push(divisor);
    }
    Ok(divisors)
}
