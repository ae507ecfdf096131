//! Phi-3 and Phi-4: fused matrices, and RoPE that is stretched otherwise for long contexts than for short ones.

use crate::arch::{Config, Family, NewKeys};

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

fn convert(config: &Config, keys: &mut NewKeys) -> Result<(), String> {
    config.insist("head_dim", config.width_for_each_head()?)?;
    config.limit_context_to_window(keys)?;
    keys.set(
        "attention.sliding_window",
        config.optional("sliding_window")?.unwrap_or(0u32),
    );
    let rope = config.rope("full_attention")?;
    let dims = rope.rotated(config.head_dim()?)?;
    let original: u32 = rope.required("original_max_position_embeddings")?;
    keys.set("rope.dimension_count", dims);
    keys.set("rope.scaling.original_context_length", original);
    // The first releases had other names for it.
    if !["longrope", "su", "yarn"].contains(&&*rope.rope_type()?) {
        return Ok(());
    }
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
    let stretch = config.required::<f64>("max_position_embeddings")? / f64::from(original);
    let stretch = rope.optional("factor")?.unwrap_or(stretch).max(1.0);
    let magnitude = (1.0 + stretch.ln() / f64::from(original).ln()).sqrt() as f32;
    keys.set(
        "rope.scaling.attn_factor",
        rope.optional("attention_factor")?.unwrap_or(magnitude),
    );
    Ok(())
}
