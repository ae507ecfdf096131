//! Describes Microsoft's Phi-3 and Phi-4. They fuse Q, K and V into one matrix, and gate and up into another. The
//! long-context models use LongRoPE (Ding et al., arXiv 2402.13753), which has one set of frequency divisors for short
//! contexts and another for long ones.
//!
//! `convert` turns config.json settings into GGUF keys, after the code that all families share; see [`Family`].

use crate::arch::{Config, Family, KeyWriter};

pub(super) const PHI3: Family = Family {
    name: "phi3",
    classes: &["Phi3ForCausalLM", "Phi4ForCausalLMV"],
    defaults: &[(
        "phi3",
        r#"{"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 32, "num_attention_heads": 32,
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}"#,
    )],
    names: &[("~.self_attn.qkv_proj", "attn_qkv"), ("~.mlp.gate_up_proj", "ffn_up")],
    biases: &[],
    pre_tokenizers: &["dbrx"],
    partial_rope: true,
    long_rope: true,
    gate_in_up: true,
    convert,
    ..Family::PLAIN
};

/// Writes the keys for the sliding window and for RoPE. llama.cpp does not apply the window, so the context is limited
/// to it.
fn convert(config: &Config, keys: &mut KeyWriter) -> Result<(), String> {
    config.ensure_value("head_dim", config.hidden_size_per_head()?)?;
    config.limit_context_to_window(keys)?;
    let window: u32 = config.optional("sliding_window")?.unwrap_or(0);
    keys.set("attention.sliding_window", window);

    let rope = config.rope_settings("full_attention")?;
    let dims = rope.rotary_dims(config.head_dim()?)?;
    let original_context: u32 = rope.required("original_max_position_embeddings")?;
    keys.set("rope.dimension_count", dims);
    keys.set("rope.scaling.original_context_length", original_context);
    // The first releases of Phi-3 called LongRoPE "su" or "yarn".
    if matches!(rope.rope_type()?.as_str(), "longrope" | "su" | "yarn") {
        add_long_rope_tensors(&rope, dims, keys)?;
        let attention_factor = long_rope_attention_factor(config, &rope, original_context)?;
        keys.set("rope.scaling.attn_factor", attention_factor);
    }
    Ok(())
}

/// Turns LongRoPE's two lists of factors into tensors. Each holds a divisor for every pair of the `dims` rotated
/// dimensions.
fn add_long_rope_tensors(rope: &Config, dims: u32, keys: &mut KeyWriter) -> Result<(), String> {
    for (setting, stem) in [
        ("long_factor", "rope_factors_long"),
        ("short_factor", "rope_factors_short"),
    ] {
        let divisors: Vec<f32> = rope.required(setting)?;
        if divisors.len() != dims as usize / 2 || divisors.iter().any(|&divisor| divisor <= 0.0) {
            return Err(format!("{setting} must hold {} positive numbers", dims / 2));
        }
        keys.rope_tensors.push((stem, divisors));
    }
    Ok(())
}

/// Returns the factor by which LongRoPE multiplies the cosines and sines. Unless the config gives it, it is
/// `sqrt(1 + ln(s) / ln(original_context))`, where `s` is the factor by which the context was extended.
fn long_rope_attention_factor(config: &Config, rope: &Config, original_context: u32) -> Result<f32, String> {
    let original_context = f64::from(original_context);
    let context_ratio = config.required::<f64>("max_position_embeddings")? / original_context;
    let extension = rope.optional("factor")?.unwrap_or(context_ratio).max(1.0);
    let default_factor = (1.0 + extension.ln() / original_context.ln()).sqrt() as f32;
    Ok(rope.optional("attention_factor")?.unwrap_or(default_factor))
}
