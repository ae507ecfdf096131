//! Describes Baidu's ERNIE 4.5, both dense and as a mixture of experts (MoE). The MoE models begin with dense layers,
//! and may have shared experts beside the routed ones.
//!
//! `convert_moe` turns config.json settings into GGUF keys, and `read_moe_keys` applies the keys when a model is
//! opened. Both run after the code that all families share; see [`Family`].

use crate::arch::{Config, Family, Hyperparameters, KeyWriter, Keys, RopePairs};

/// llama.cpp's lower bound on the sum that the chosen experts' weights are normalised by. It is 2⁻¹⁴.
const LLAMA_CPP_MOE_NORM_MIN: f32 = 1.0 / 16384.0;

/// The dense ERNIE 4.5 models.
pub(super) const ERNIE: Family = Family {
    name: "ernie4_5",
    classes: &["Ernie4_5ForCausalLM", "Ernie4_5_ForCausalLM"],
    defaults: &[(
        "ernie4_5",
        r#"{"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 18, "head_dim": 128,
        "num_attention_heads": 16, "num_key_value_heads": 2, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
        "rope_theta": 5e5}"#,
    )],
    // Despite its name, `up_gate_proj` holds the rows of the gate first.
    names: &[
        ("~.self_attn.qkv_proj", "attn_q+attn_k+attn_v"),
        ("~.mlp.up_gate_proj", "ffn_gate+ffn_up"),
    ],
    rope_pairs: RopePairs::Adjacent,
    convert: |config, _| config.ensure_value("use_bias", false),
    ..Family::PLAIN
};

/// The ERNIE 4.5 models with experts. Their router has a bias for choosing experts, `exp_probs_b`.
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
    convert: convert_moe,
    read_own_keys: read_moe_keys,
    ..ERNIE
};

/// Writes the keys for the leading dense layers and the shared experts. All layers after the dense ones must have
/// experts.
fn convert_moe(config: &Config, keys: &mut KeyWriter) -> Result<(), String> {
    config.ensure_value("use_bias", false)?;
    config.ensure_value("moe_layer_interval", 1)?;
    // A negative end index also stands for the last layer.
    let last_layer = config.required::<i64>("num_hidden_layers")? - 1;
    if let Some(last_moe_layer) = config.optional::<i64>("moe_layer_end_index")?
        && (0..last_layer).contains(&last_moe_layer)
    {
        config.ensure_value("moe_layer_end_index", last_layer)?;
    }
    // Real sums never go below llama.cpp's bound, so any lower bound gives the same results. A higher one is refused,
    // with a message that names the usual value.
    if let Some(norm_min) = config.optional::<f32>("moe_norm_min")?
        && norm_min > LLAMA_CPP_MOE_NORM_MIN
    {
        config.ensure_value("moe_norm_min", 1e-12)?;
    }

    keys.set("interleave_moe_layer_step", 1u32);
    let leading_dense_layers: u32 = config.optional("moe_layer_start_index")?.unwrap_or(0);
    keys.set("leading_dense_block_count", leading_dense_layers);

    // The shared experts are stored as one feed-forward block of their total width.
    let shared_experts: u32 = config.optional("moe_num_shared_experts")?.unwrap_or(0);
    if shared_experts > 0 {
        keys.set("expert_shared_count", shared_experts);
        let shared_width = shared_experts.saturating_mul(config.required("moe_intermediate_size")?);
        keys.set("expert_shared_feed_forward_length", shared_width);
    }
    Ok(())
}

/// Makes the leading layers dense, and gives the others their shared experts.
fn read_moe_keys(keys: &Keys, hyperparameters: &mut Hyperparameters) -> Result<(), String> {
    let leading_dense_layers: usize = keys.optional("leading_dense_block_count")?.unwrap_or(0);
    for (index, layer) in hyperparameters.layers.iter_mut().enumerate() {
        if index < leading_dense_layers {
            layer.experts = None;
            layer.dense_width = keys.size("feed_forward_length")?;
        } else if keys
            .optional::<usize>("expert_shared_feed_forward_length")?
            .unwrap_or(0)
            > 0
        {
            layer.dense_width = keys.size("expert_shared_feed_forward_length")?;
        }
    }
    Ok(())
}
