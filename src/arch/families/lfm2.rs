//! LFM2: short gated convolutions, with attention in some layers.

use crate::arch::{Config, Family, Keys, Mixer, NewKeys};
use crate::gguf::{Value, ValueType};

pub(super) const LFM2: Family = Family {
    name: "lfm2",
    classes: &["Lfm2ForCausalLM", "LFM2ForCausalLM"],
    defaults: &[(
        "lfm2",
        r#"{"hidden_size": 2560, "intermediate_size": 12288, "num_hidden_layers": 32, "num_attention_heads": 32,
        "num_key_value_heads": 8, "max_position_embeddings": 128000, "norm_eps": 1e-5, "rope_theta": 1e6, "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1, "block_multiple_of": 256}"#,
    )],
    names: &[
        ("model.embedding_norm", "token_embd_norm"),
        ("~.operator_norm", "attn_norm"),
        ("~.ffn_norm", "ffn_norm"),
        ("~.self_attn.q_layernorm", "attn_q_norm"),
        ("~.self_attn.k_layernorm", "attn_k_norm"),
        ("~.self_attn.out_proj", "attn_output"),
        ("~.feed_forward.w1", "ffn_gate"),
        ("~.feed_forward.w3", "ffn_up"),
        ("~.feed_forward.w2", "ffn_down"),
        ("~.conv.in_proj", "shortconv.in_proj"),
        ("~.conv.out_proj", "shortconv.out_proj"),
        ("~.conv.conv", "shortconv.conv"),
    ],
    biases: &[],
    pre_tokenizers: &["lfm2"],
    output_norm: "token_embd_norm",
    qk_norm: true,
    convert,
    recurrence,
    ..Family::PLAIN
};

/// The config may give the width that an ungated block would have. A gated one gets two thirds of that, rounded up.
fn feed_forward_width(config: &Config) -> Result<u32, String> {
    let given: u32 = config.any_of(&["block_ff_dim", "intermediate_size"])?.unwrap_or(0);
    if config.optional("block_auto_adjust_ff_dim")? != Some(true) {
        return Ok(given);
    }
    let gated = (f64::from(given) * 2.0 / 3.0).floor();
    let Some(multiplier) = config.optional::<f64>("block_ffn_dim_multiplier")? else {
        return Ok(gated as u32);
    };
    let step: f64 = config.required("block_multiple_of")?;
    Ok((((multiplier * gated).floor() / step).ceil() * step) as u32)
}

fn convert(config: &Config, keys: &mut NewKeys) -> Result<(), String> {
    config.insist("conv_bias", false)?;
    let layers = NewKeys::bounded("num_hidden_layers", config.required("num_hidden_layers")?)?;
    let full_layers: Option<Vec<u32>> = config.optional("full_attn_idxs")?;
    let is_unlisted = |layer| full_layers.as_ref().is_some_and(|full| !full.contains(&layer));
    let convolves = config
        .layers_of_kind("conv")?
        .unwrap_or_else(|| (0..layers).map(is_unlisted).collect());
    let kv_heads: i32 = config.required("num_key_value_heads")?;
    let kv_heads = convolves
        .into_iter()
        .map(|convolves| if convolves { 0 } else { kv_heads });
    keys.set("attention.head_count_kv", Value::array(ValueType::I32, kv_heads));
    keys.set("attention.layer_norm_rms_epsilon", config.required::<f32>("norm_eps")?);
    keys.set("feed_forward_length", feed_forward_width(config)?);
    keys.set("shortconv.l_cache", config.required::<u32>("conv_L_cache")?);
    keys.set_if_some("vocab_size", config.optional::<u32>("vocab_size")?);
    Ok(())
}

fn recurrence(keys: &Keys, layer: usize) -> Result<Option<Mixer>, String> {
    if keys.required_per_layer::<usize>("attention.head_count_kv")?[layer] > 0 {
        return Ok(None);
    }
    Ok(Some(Mixer::Convolution {
        taps: keys.size("shortconv.l_cache")?,
    }))
}
