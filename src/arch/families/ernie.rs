//! ERNIE 4.5, dense and with experts.

use crate::arch::{Config, Family, Hyperparameters, Keys, NewKeys, RopePairs};

pub(super) const ERNIE: Family = Family {
    name: "ernie4_5",
    classes: &["Ernie4_5ForCausalLM", "Ernie4_5_ForCausalLM"],
    defaults: &[(
        "ernie4_5",
        r#"{"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 18, "head_dim": 128,
        "num_attention_heads": 16, "num_key_value_heads": 2, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
        "rope_theta": 5e5}"#,
    )],
    // Despite the name, the gate comes first.
    names: &[
        ("~.self_attn.qkv_proj", "attn_q+attn_k+attn_v"),
        ("~.mlp.up_gate_proj", "ffn_gate+ffn_up"),
    ],
    rope_pairs: RopePairs::Adjacent,
    convert: |config, _| config.insist("use_bias", false),
    ..Family::PLAIN
};

pub(super) const ERNIE_MOE: Family = Family {
    name: "ernie4_5-moe",
    classes: &["Ernie4_5_MoeForCausalLM"],
    defaults: &[(
        "ernie4_5_moe",
        r#"{"hidden_size": 2560, "intermediate_size": 12288, "num_hidden_layers": 28,
        "num_attention_heads": 20, "num_key_value_heads": 4, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
        "rope_theta": 5e5, "moe_intermediate_size": 1536, "moe_num_experts": 64, "moe_k": 6, "moe_num_shared_experts": 2,
        "moe_layer_start_index": 1}"#,
    )],
    names: &[
        ("~.mlp.moe_statics.e_score_correction_bias", "exp_probs_b.bias"),
        ("~.mlp.gate.moe_statics.e_score_correction_bias", "exp_probs_b.bias"),
        ("~.mlp.shared_experts.gate_proj", "ffn_gate_shexp"),
        ("~.mlp.shared_experts.up_proj", "ffn_up_shexp"),
        ("~.mlp.shared_experts.down_proj", "ffn_down_shexp"),
    ],
    biases: &["attn_q", "attn_k", "attn_v", "attn_qkv", "exp_probs_b"],
    convert,
    refine,
    ..ERNIE
};

fn convert(config: &Config, keys: &mut NewKeys) -> Result<(), String> {
    config.insist("use_bias", false)?;
    config.insist("moe_layer_interval", 1)?;
    let last = config.required::<i64>("num_hidden_layers")? - 1;
    if config
        .optional("moe_layer_end_index")?
        .is_some_and(|end| (0..last).contains(&end))
    {
        config.insist("moe_layer_end_index", last)?;
    }
    // The least that the chosen experts' weights are divided by. llama.cpp's is 2⁻¹⁴, which real weights never go below.
    if config
        .optional::<f32>("moe_norm_min")?
        .is_some_and(|least| least > 1.0 / 16384.0)
    {
        config.insist("moe_norm_min", 1e-12)?;
    }
    keys.set("interleave_moe_layer_step", 1u32);
    keys.set(
        "leading_dense_block_count",
        config.optional("moe_layer_start_index")?.unwrap_or(0u32),
    );
    if let Some(shared @ 1..) = config.optional::<u32>("moe_num_shared_experts")? {
        keys.set("expert_shared_count", shared);
        keys.set(
            "expert_shared_feed_forward_length",
            shared.saturating_mul(config.required("moe_intermediate_size")?),
        );
    }
    Ok(())
}

fn refine(keys: &Keys, hyperparameters: &mut Hyperparameters) -> Result<(), String> {
    let leading = keys.optional("leading_dense_block_count")?.unwrap_or(0);
    for (index, layer) in hyperparameters.layers.iter_mut().enumerate() {
        if index < leading {
            layer.experts = None;
            layer.dense_width = keys.size("feed_forward_length")?;
        } else if let Some(1usize..) = keys.optional("expert_shared_feed_forward_length")? {
            layer.dense_width = keys.size("expert_shared_feed_forward_length")?;
        }
    }
    Ok(())
}
