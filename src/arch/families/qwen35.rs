//! Describes Alibaba's Qwen3.5, both dense and as a mixture of experts. Most of its layers are Gated DeltaNets (Yang et
//! al., arXiv 2412.06464), a form of linear attention, and every few layers one has gated full attention.
//!
//! `convert` turns config.json settings into GGUF keys. When a model is opened, `recurrent_mixer` and `read_own_keys`
//! read them back; see [`Family`]. GGUF stores a DeltaNet's dimensions under the `ssm.*` keys of state-space models, so
//! the names of those keys say little about what they hold here.

use crate::arch::{AttentionGate, Config, DeltaNet, DenseBlockRole, Family, Hyperparameters, KeyWriter, Keys, Mixer};
use crate::gguf::{Value, ValueType};

/// Every fourth layer has full attention, unless the config or the file gives another interval.
const DEFAULT_FULL_ATTENTION_INTERVAL: u32 = 4;

/// The dense Qwen3.5 models.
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
        ("~.nextn.fc", "nextn.eh_proj"),
        ("~.nextn.pre_fc_norm_embedding", "nextn.enorm"),
        ("~.nextn.pre_fc_norm_hidden", "nextn.hnorm"),
        ("~.nextn.norm", "nextn.shared_head_norm"),
    ],
    biases: &[],
    global_scales: true,
    has_mtp_block: true,
    feed_forward_norm: "post_attention_norm",
    zero_centered_norms: true,
    partial_rope: true,
    qk_norm: true,
    attention_gate: Some(AttentionGate::PerChannel),
    convert,
    recurrent_mixer,
    read_own_keys,
    ..Family::PLAIN
};

/// The Qwen3.5 models that have routed experts and one gated shared expert in each layer.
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
    dense_block_role: DenseBlockRole::SharedAndGated,
    ..QWEN35
};

/// Writes the keys for the DeltaNet layers, the shared expert and RoPE.
fn convert(config: &Config, keys: &mut KeyWriter) -> Result<(), String> {
    config.ensure_value("attention_bias", false)?;
    let head_dim: u32 = config.required("linear_key_head_dim")?;
    config.ensure_value("linear_value_head_dim", head_dim)?;
    let value_heads: u32 = config.required("linear_num_value_heads")?;
    keys.set("ssm.conv_kernel", config.required::<u32>("linear_conv_kernel_dim")?);
    keys.set("ssm.state_size", head_dim);
    keys.set("ssm.group_count", config.required::<u32>("linear_num_key_heads")?);
    keys.set("ssm.time_step_rank", value_heads);
    keys.set("ssm.inner_size", value_heads.saturating_mul(head_dim));
    let interval = config
        .optional("full_attention_interval")?
        .unwrap_or(DEFAULT_FULL_ATTENTION_INTERVAL);
    keys.set(
        "full_attention_interval",
        config.full_attention_period("linear_attention", interval)?,
    );
    keys.set_if_some(
        "expert_shared_feed_forward_length",
        config.optional::<u32>("shared_expert_intermediate_size")?,
    );
    write_mrope(config, keys)
}

/// Writes the keys for multimodal RoPE (M-RoPE). Its three *sections* say how many of the rotated pairs of dimensions
/// encode the position in time, in height and in width.
pub(super) fn write_mrope(config: &Config, keys: &mut KeyWriter) -> Result<(), String> {
    let rope = config.rope_settings("full_attention")?;
    let dims = rope.rotary_dims(KeyWriter::check_len("head_dim", config.head_dim()?)?)?;
    let pairs = KeyWriter::check_len("the rotated part of a head", dims)? / 2;
    // llama.cpp leaves some pairs unrotated if the sections are uneven. An even split keeps text exact, and for the released
    // models it changes only the slowest pairs of a picture.
    let [time, height, width] = match rope.optional::<[u32; 3]>("mrope_section")? {
        Some(sections) if adds_up_to(sections, pairs) && rotates_every_pair(&sections, pairs as usize) => sections,
        _ => [pairs.div_ceil(3), (pairs + 1) / 3, pairs / 3],
    };
    keys.set("rope.dimension_count", dims);
    keys.set(
        "rope.dimension_sections",
        Value::array(ValueType::I32, [time, height, width, 0].map(u32::cast_signed)),
    );
    Ok(())
}

fn adds_up_to(sections: [u32; 3], pairs: u32) -> bool {
    sections.into_iter().map(u64::from).sum::<u64>() == u64::from(pairs)
}

/// Whether llama.cpp rotates all `pairs` with these M-RoPE sections, so that for text the result is plain RoPE.
///
/// The pairs are assigned to time, height and width in turn, and in text all three are the token's position. But
/// llama.cpp does not rotate a pair whose section is already used up.
fn rotates_every_pair(sections: &[u32], pairs: usize) -> bool {
    let total: usize = sections.iter().map(|&size| size as usize).sum();
    let fits_its_section = |pair: usize| sections.get(pair % 3).is_some_and(|&size| pair / 3 < size as usize);
    total > 0 && (0..pairs.min(total)).all(fits_its_section)
}

/// Returns the Gated DeltaNet of the layer with this index, or `None` if the layer has full attention.
fn recurrent_mixer(keys: &Keys, layer: usize) -> Result<Option<Mixer>, String> {
    let interval = keys.size_or("full_attention_interval", DEFAULT_FULL_ATTENTION_INTERVAL as usize)?;
    if (layer + 1).is_multiple_of(interval) {
        return Ok(None);
    }
    let net = DeltaNet {
        key_heads: keys.size("ssm.group_count")?,
        value_heads: keys.size("ssm.time_step_rank")?,
        head_dim: keys.size("ssm.state_size")?,
        kernel_size: keys.size("ssm.conv_kernel")?,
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

/// Sets aside the multi-token prediction (MTP) layers, checks the M-RoPE sections, and reads the shared expert's width.
fn read_own_keys(keys: &Keys, hyperparameters: &mut Hyperparameters) -> Result<(), String> {
    let mtp_layers: usize = keys.optional("nextn_predict_layers")?.unwrap_or(0);
    let main_layers = hyperparameters.layers.len().saturating_sub(mtp_layers);
    if main_layers == 0 {
        return Err(format!(
            "{} is {mtp_layers}, which leaves no layer",
            keys.full_name("nextn_predict_layers")
        ));
    }
    hyperparameters.layers.truncate(main_layers);
    hyperparameters.mtp_layers = mtp_layers;

    let sections: Vec<u32> = keys.required("rope.dimension_sections")?;
    let first_rope = hyperparameters.layers.iter().find_map(|layer| layer.attention()?.rope);
    if let Some(rope) = first_rope
        && !rotates_every_pair(&sections, rope.dims / 2)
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
