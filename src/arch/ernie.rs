//! ERNIE 4.5, dense and with experts.

use super::{Config, Family, Hyperparameters, Keys, NewKeys, RopePairs};

pub(super) const ERNIE: Family = Family {
    name: "ernie4_5",
    classes: &["Ernie4_5ForCausalLM", "Ernie4_5_ForCausalLM"],
    // Despite the name, the gate comes first.
    names: &[
        ("~.self_attn.qkv_proj", "attn_q+attn_k+attn_v"),
        ("~.mlp.up_gate_proj", "ffn_gate+ffn_up"),
    ],
    rope_pairs: RopePairs::Adjacent,
    ..Family::PLAIN
};

pub(super) const ERNIE_MOE: Family = Family {
    name: "ernie4_5-moe",
    classes: &["Ernie4_5_MoeForCausalLM"],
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
    config.insist("moe_layer_interval", 1)?;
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
