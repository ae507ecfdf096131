//! Describes Liquid AI's LFM2, a hybrid in which most layers mix tokens with a gated short convolution, and the others
//! with attention. A GGUF file marks a convolution layer by giving it 0 KV heads.
//!
//! `convert` turns config.json settings into GGUF keys, and `recurrent_mixer` finds the convolution layers when a model
//! is opened; see [`Family`].

use crate::arch::{Config, Family, KeyWriter, Keys, Mixer};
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
    // Despite its name, this norm comes after the last layer.
    output_norm: "token_embd_norm",
    qk_norm: true,
    convert,
    recurrent_mixer,
    ..Family::PLAIN
};

/// Writes the type of each layer, the norm epsilon, the feed-forward width and the convolution's kernel size.
fn convert(config: &Config, keys: &mut KeyWriter) -> Result<(), String> {
    config.ensure_value("conv_bias", false)?;
    let is_convolution = convolution_layers(config)?;
    let kv_heads: i32 = config.required("num_key_value_heads")?;
    let kv_heads_per_layer = is_convolution
        .into_iter()
        .map(|is_convolution| if is_convolution { 0 } else { kv_heads });
    keys.set(
        "attention.head_count_kv",
        Value::array(ValueType::I32, kv_heads_per_layer),
    );
    keys.set("attention.layer_norm_rms_epsilon", config.required::<f32>("norm_eps")?);
    keys.set("feed_forward_length", feed_forward_width(config)?);
    keys.set("shortconv.l_cache", config.required::<u32>("conv_L_cache")?);
    keys.set_if_some("vocab_size", config.optional::<u32>("vocab_size")?);
    Ok(())
}

/// Returns a flag for each layer, which is true for a convolution. `layer_types` decides if it is there, and otherwise
/// `full_attn_idxs` lists the attention layers. With neither, every layer has attention.
fn convolution_layers(config: &Config) -> Result<Vec<bool>, String> {
    let layer_count = KeyWriter::check_len("num_hidden_layers", config.required("num_hidden_layers")?)?;
    let attention_layers: Option<Vec<u32>> = config.optional("full_attn_idxs")?;
    if let Some(flags) = config.layers_of_type("conv")? {
        return Ok(flags);
    }
    let Some(attention_layers) = attention_layers else {
        return Ok(vec![false; layer_count as usize]);
    };
    Ok((0..layer_count)
        .map(|layer| !attention_layers.contains(&layer))
        .collect())
}

/// Computes the feed-forward width as transformers does. With `block_auto_adjust_ff_dim`, the config gives the width
/// that an ungated block would have. The gated block gets two thirds of that, which may then be scaled and rounded up.
fn feed_forward_width(config: &Config) -> Result<u32, String> {
    let stated_width: u32 = config
        .first_present(&["block_ff_dim", "intermediate_size"])?
        .unwrap_or(0);
    if !config.is_true("block_auto_adjust_ff_dim")? {
        return Ok(stated_width);
    }
    let gated_width = (f64::from(stated_width) * 2.0 / 3.0).floor();
    let Some(multiplier) = config.optional::<f64>("block_ffn_dim_multiplier")? else {
        return Ok(gated_width as u32);
    };
    let multiple_of: f64 = config.required("block_multiple_of")?;
    let scaled_width = (multiplier * gated_width).floor();
    Ok(((scaled_width / multiple_of).ceil() * multiple_of) as u32)
}

/// Returns the convolution of a layer that has no KV heads, and `None` for an attention layer.
fn recurrent_mixer(keys: &Keys, layer: usize) -> Result<Option<Mixer>, String> {
    if keys.required_per_layer::<usize>("attention.head_count_kv")?[layer] > 0 {
        return Ok(None);
    }
    Ok(Some(Mixer::Convolution {
        taps: keys.size("shortconv.l_cache")?,
    }))
}
