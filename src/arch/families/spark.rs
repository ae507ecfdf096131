//! Spark-X2.5: gated heads, and sliding and full layers that each have their own RoPE.

use crate::arch::{Activation, AttentionGate, Config, Family, NewKeys, Windows};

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
    attention_gate: Some(AttentionGate::ForEachHead),
    windows: Windows::Listed,
    activation: Activation::Gelu,
    convert,
    ..Family::PLAIN
};

fn convert(config: &Config, keys: &mut NewKeys) -> Result<(), String> {
    config.insist("hidden_act", "gelu")?;
    config.insist("headwise_attn_output_gate", true)?;
    config.insist("gate_attn_act_mode", "sigmoid")?;
    keys.set_if_some("vocab_size", config.optional::<u32>("vocab_size")?);
    keys.set(
        "rope.dimension_count",
        config.rope("full_attention")?.rotated(config.head_dim()?)?,
    );
    keys.set(
        "rope.dimension_count_swa",
        config.rope("sliding_attention")?.rotated(config.head_dim()?)?,
    );
    Ok(())
}
