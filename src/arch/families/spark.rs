//! Describes Spark-X2.5. It has a sigmoid gate on the output of each attention head, and its sliding-window and
//! full-attention layers each have RoPE parameters of their own.
//!
//! `convert` turns config.json settings into GGUF keys, after the code that all families share; see [`Family`].

use crate::arch::{Activation, AttentionGate, Config, Family, KeyWriter, SlidingLayers};

pub(super) const SPARK: Family = Family {
    name: "spark2_5",
    classes: &["Spark2_5ForCausalLM"],
    names: &[
        ("model.embedding", "token_embd"),
        ("~.self_attn.q_k_v_proj", "attn_qkv"),
        ("~.self_attn.g_proj", "attn_gate"),
        ("~.self_attn.out_proj", "attn_output"),
    ],
    partial_rope: true,
    attention_gate: Some(AttentionGate::PerHead),
    sliding_layers: SlidingLayers::Listed,
    activation: Activation::Gelu,
    convert,
    ..Family::PLAIN
};

/// Writes the number of rotated dimensions for each type of layer, and refuses what GGUF cannot express.
fn convert(config: &Config, keys: &mut KeyWriter) -> Result<(), String> {
    config.ensure_value("hidden_act", "gelu")?;
    config.ensure_value("headwise_attn_output_gate", true)?;
    config.ensure_value("gate_attn_act_mode", "sigmoid")?;
    keys.set_if_some("vocab_size", config.optional::<u32>("vocab_size")?);
    keys.set(
        "rope.dimension_count",
        config
            .rope_settings("full_attention")?
            .rotary_dims(config.head_dim()?)?,
    );
    keys.set(
        "rope.dimension_count_swa",
        config
            .rope_settings("sliding_attention")?
            .rotary_dims(config.head_dim()?)?,
    );
    Ok(())
}
