//! Describes OpenAI's gpt-oss. It has attention sinks, a sliding window in every other layer, and experts that have
//! biases and are released in MXFP4.
//!
//! `convert` turns config.json settings into GGUF keys, and `read_own_keys` applies the keys when a model is opened.
//! Both run after the code that all families share; see [`Family`].

use crate::arch::{Activation, Config, Family, Hyperparameters, KeyWriter, Keys, SlidingLayers};

/// The limit to which the outputs of the gate and up projections are clamped. No GGUF key holds it, so it is fixed.
const SWIGLU_LIMIT: f32 = 7.0;

pub(super) const GPT_OSS: Family = Family {
    name: "gpt-oss",
    classes: &["GptOssForCausalLM"],
    defaults: &[(
        "gpt_oss",
        r#"{"hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36, "head_dim": 64,
        "num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 128,
        "rms_norm_eps": 1e-5, "num_experts": 128, "num_experts_per_tok": 4, "rope_theta": 1.5e5, "rope_parameters":
            {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}}"#,
    )],
    names: &[
        ("~.post_attention_layernorm", "post_attention_norm"),
        ("~.self_attn.sinks", "attn_sinks"),
        ("~.mlp.router", "ffn_gate_inp"),
        ("~.mlp.experts.gate_up_proj_bias", "ffn_gate_exps+ffn_up_exps.bias"),
        ("~.mlp.experts.down_proj_bias", "ffn_down_exps.bias"),
    ],
    biases: &[
        "attn_q",
        "attn_k",
        "attn_v",
        "attn_qkv",
        "attn_output",
        "ffn_gate_inp",
        "ffn_gate_exps",
        "ffn_up_exps",
        "ffn_down_exps",
    ],
    requires_biases: true,
    feed_forward_norm: "post_attention_norm",
    ignores_yarn_truncate: true,
    sinks: true,
    sliding_layers: SlidingLayers::Periodic(2),
    transposes_experts: true,
    may_tie_output: false,
    activation: Activation::QuickGeluPlusOne,
    convert,
    read_own_keys,
    ..Family::PLAIN
};

/// Writes the window size and the experts' width, and refuses any other value of the settings that GGUF has no key for.
fn convert(config: &Config, keys: &mut KeyWriter) -> Result<(), String> {
    config.ensure_value("attention_bias", true)?;
    config.ensure_value("swiglu_limit", SWIGLU_LIMIT)?;
    config.ensure_value("swiglu_alpha", 1.702)?;
    if config.full_attention_period("sliding_attention", 2)? != 2 {
        return Err(
            "layer_types must alternate, from a sliding layer on: GGUF can express no other order for this family"
                .into(),
        );
    }
    keys.set("attention.sliding_window", config.required::<u32>("sliding_window")?);
    keys.set(
        "expert_feed_forward_length",
        config.required::<u32>("intermediate_size")?,
    );
    Ok(())
}

/// Sets the SwiGLU limit in every layer.
fn read_own_keys(_keys: &Keys, hyperparameters: &mut Hyperparameters) -> Result<(), String> {
    for layer in &mut hyperparameters.layers {
        layer.clamp = Some(SWIGLU_LIMIT);
    }
    Ok(())
}
