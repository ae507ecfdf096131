//! Describes the text models of Alibaba's Qwen3-VL, dense and with experts. On text they are Qwen3, and their keys add
//! only what llama.cpp needs to feed them pictures. The projector is in `projectors/qwen3vl.rs`.

use super::qwen::{QWEN3, QWEN3_MOE};
use super::qwen35::write_mrope;
use crate::arch::{Config, Family, KeyWriter};

pub(super) const QWEN3VL: Family = Family {
    name: "qwen3vl",
    classes: &["Qwen3VLForConditionalGeneration"],
    defaults: &[(
        "qwen3_vl_text",
        r#"{"hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32, "head_dim": 128,
        "num_attention_heads": 32, "max_position_embeddings": 128000, "rope_theta": 5e5}"#,
    )],
    global_scales: false,
    reranker: None,
    convert,
    ..QWEN3
};

pub(super) const QWEN3VL_MOE: Family = Family {
    name: "qwen3vlmoe",
    classes: &["Qwen3VLMoeForConditionalGeneration"],
    defaults: &[(
        "qwen3_vl_moe_text",
        r#"{"hidden_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 16,
        "max_position_embeddings": 128000, "rope_theta": 5e5, "moe_intermediate_size": 1408, "num_experts": 60,
        "num_experts_per_tok": 4}"#,
    )],
    may_transpose_experts: true,
    convert: convert_experts,
    ..QWEN3VL
};

/// Returns the layers of the vision tower whose outputs are added to the first layers of the text model. `root` is the
/// whole of config.json.
pub(in crate::arch) fn deepstack_layers(root: &Config) -> Result<Vec<u32>, String> {
    // Qwen3.5 has the same tower, but no use for the setting.
    let model_type: String = root.optional("model_type")?.unwrap_or_default();
    if model_type.starts_with("qwen3_5") {
        return Ok(Vec::new());
    }
    let layers = root.child("vision_config")?.optional("deepstack_visual_indexes")?;
    Ok(layers.unwrap_or_else(|| vec![8, 16, 24]))
}

fn convert(config: &Config, keys: &mut KeyWriter) -> Result<(), String> {
    keys.set("n_deepstack_layers", deepstack_layers(config)?.len() as u32);
    write_mrope(config, keys)
}

fn convert_experts(config: &Config, keys: &mut KeyWriter) -> Result<(), String> {
    (QWEN3_MOE.convert)(config, keys)?;
    convert(config, keys)
}
