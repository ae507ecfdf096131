//! Qwen3.5, dense and with experts: gated delta nets, with gated attention every few layers.

use crate::arch::{AttentionGate, BesideExperts, Config, DeltaNet, Family, Hyperparameters, Keys, Mixer, NewKeys};
use crate::gguf::{Value, ValueType};

pub(super) const QWEN35: Family = Family {
    name: "qwen35",
    classes: &["Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"],
    defaults: &[(
        "qwen3_5_text",
        r#"{"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32, "head_dim": 256,
        "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
        "linear_num_value_heads": 32}"#,
    )],
    names: &[
        ("~.linear_attn.in_proj_qkv", "attn_qkv"),
        ("~.linear_attn.in_proj_z", "attn_gate"),
        ("~.linear_attn.in_proj_a", "ssm_alpha"),
        ("~.linear_attn.in_proj_b", "ssm_beta"),
        ("~.linear_attn.conv1d", "ssm_conv1d"),
        ("~.linear_attn.A_log", "ssm_a"),
        ("~.linear_attn.dt_bias", "ssm_dt.bias"),
        ("~.linear_attn.norm", "ssm_norm"),
        ("~.linear_attn.out_proj", "ssm_out"),
        ("~.post_attention_layernorm", "post_attention_norm"),
        ("~.mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
        ("~.mlp.shared_expert.up_proj", "ffn_up_shexp"),
        ("~.mlp.shared_expert.down_proj", "ffn_down_shexp"),
        ("~.mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ],
    biases: &[],
    feed_forward_norm: "post_attention_norm",
    centres_norms: true,
    partial_rope: true,
    qk_norm: true,
    attention_gate: Some(AttentionGate::ForEachChannel),
    convert,
    recurrence,
    refine,
    ..Family::PLAIN
};

pub(super) const QWEN35_MOE: Family = Family {
    name: "qwen35moe",
    classes: &["Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"],
    defaults: &[(
        "qwen3_5_moe_text",
        r#"{"hidden_size": 2048, "num_hidden_layers": 40, "head_dim": 256,
        "num_attention_heads": 16, "num_key_value_heads": 2, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
        "linear_num_value_heads": 32, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
        "num_experts": 256, "num_experts_per_tok": 8}"#,
    )],
    fuses_experts: true,
    beside_experts: BesideExperts::SharedAndGated,
    ..QWEN35
};

/// Pairs take turns among time, height and width, and in a text all three are the position. But llama.cpp holds a pair
/// still if its axis has had its share.
fn turns_every_pair(sections: &[u32], pairs: usize) -> bool {
    let total: usize = sections.iter().map(|&share| share as usize).sum();
    let has_room = |pair: usize| sections.get(pair % 3).is_some_and(|&share| pair / 3 < share as usize);
    total > 0 && (0..pairs.min(total)).all(has_room)
}

fn convert(config: &Config, keys: &mut NewKeys) -> Result<(), String> {
    config.insist("attention_bias", false)?;
    let head_dim: u32 = config.required("linear_key_head_dim")?;
    config.insist("linear_value_head_dim", head_dim)?;
    let value_heads: u32 = config.required("linear_num_value_heads")?;
    keys.set("ssm.conv_kernel", config.required::<u32>("linear_conv_kernel_dim")?);
    keys.set("ssm.state_size", head_dim);
    keys.set("ssm.group_count", config.required::<u32>("linear_num_key_heads")?);
    keys.set("ssm.time_step_rank", value_heads);
    keys.set("ssm.inner_size", value_heads.saturating_mul(head_dim));
    let interval = config.optional("full_attention_interval")?.unwrap_or(4);
    keys.set("full_attention_interval", config.period("linear_attention", interval)?);
    keys.set_if_some(
        "expert_shared_feed_forward_length",
        config.optional::<u32>("shared_expert_intermediate_size")?,
    );

    let rope = config.rope("full_attention")?;
    let dims = rope.rotated(NewKeys::bounded("head_dim", config.head_dim()?)?)?;
    let pairs = NewKeys::bounded("the rotated part of a head", dims)? / 2;
    // Only images need the checkpoint's own sections, so even ones stand in for any that llama.cpp would misread.
    let sections = rope.optional::<[u32; 3]>("mrope_section")?;
    let sections = sections.filter(|own| own.iter().all(|&share| share <= pairs) && own.iter().sum::<u32>() == pairs);
    let sections = sections.filter(|own| turns_every_pair(own, pairs as usize));
    let [time, height, width] = sections.unwrap_or([2, 1, 0].map(|extra| (pairs + extra) / 3));
    keys.set("rope.dimension_count", dims);
    keys.set(
        "rope.dimension_sections",
        Value::array(ValueType::I32, [time, height, width, 0].map(u32::cast_signed)),
    );
    Ok(())
}

fn recurrence(keys: &Keys, layer: usize) -> Result<Option<Mixer>, String> {
    if (layer + 1).is_multiple_of(keys.size_or("full_attention_interval", 4)?) {
        return Ok(None);
    }
    let net = DeltaNet {
        key_heads: keys.size("ssm.group_count")?,
        value_heads: keys.size("ssm.time_step_rank")?,
        head_dim: keys.size("ssm.state_size")?,
        taps: keys.size("ssm.conv_kernel")?,
    };
    if !net.value_heads.is_multiple_of(net.key_heads) {
        return Err(format!(
            "{} value heads cannot share {} key heads evenly",
            net.value_heads, net.key_heads
        ));
    }
    if keys.size("ssm.inner_size")? != net.value_width() {
        return Err("the delta net's key and value heads must be equally wide".into());
    }
    Ok(Some(Mixer::DeltaNet(net)))
}

fn refine(keys: &Keys, hyperparameters: &mut Hyperparameters) -> Result<(), String> {
    let drafts: usize = keys.optional("nextn_predict_layers")?.unwrap_or(0);
    let kept = hyperparameters.layers.len().saturating_sub(drafts);
    if kept == 0 {
        return Err(format!(
            "{} is {drafts}, which leaves no layer",
            keys.full_name("nextn_predict_layers")
        ));
    }
    hyperparameters.layers.truncate(kept);
    hyperparameters.draft_layers = drafts;

    let sections: Vec<u32> = keys.required("rope.dimension_sections")?;
    let mut ropes = hyperparameters
        .layers
        .iter()
        .filter_map(|layer| layer.attention()?.rope);
    if ropes
        .next()
        .is_some_and(|rope| !turns_every_pair(&sections, rope.dims / 2))
    {
        return Err(format!(
            "{} is uneven, which is not supported",
            keys.full_name("rope.dimension_sections")
        ));
    }
    for layer in &mut hyperparameters.layers {
        if layer.experts.is_some() {
            layer.dense_width = keys.size("expert_shared_feed_forward_length")?;
        }
    }
    Ok(())
}
