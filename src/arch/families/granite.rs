//! Granite 3, and those of Granite 4 that have neither experts nor Mamba layers: Llama with four multipliers.

use super::llama::{LLAMA, convert_without_window};
use crate::arch::{Config, Family, Hyperparameters, Keys, NewKeys};

const GRANITE_4: &str = "granitemoehybrid";

pub(super) const GRANITE: Family = Family {
    name: "granite",
    classes: &["GraniteForCausalLM", "GraniteMoeHybridForCausalLM"],
    defaults: &[
        (
            "granite",
            r#"{"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32,
            "max_position_embeddings": 2048}"#,
        ),
        (
            GRANITE_4,
            r#"{"hidden_size": 4096, "shared_intermediate_size": 1024, "num_hidden_layers": 32, "num_attention_heads": 32,
            "max_position_embeddings": 2048, "num_local_experts": 8}"#,
        ),
    ],
    names: &[
        ("~.shared_mlp.input_linear", "ffn_gate+ffn_up"),
        ("~.shared_mlp.output_linear", "ffn_down"),
    ],
    pre_tokenizers: &["dbrx", "refact"],
    convert,
    refine,
    ..LLAMA
};

fn convert(config: &Config, keys: &mut NewKeys) -> Result<(), String> {
    for (setting, key) in [
        ("embedding_multiplier", "embedding_scale"),
        ("attention_multiplier", "attention.scale"),
        ("residual_multiplier", "residual_scale"),
        ("logits_scaling", "logit_scale"),
    ] {
        match config.optional(setting)?.unwrap_or(1f32) {
            multiplier if multiplier > 0.0 => keys.set(key, multiplier),
            other => return Err(format!("{setting} is {other}, not a positive number")),
        }
    }
    if config.optional::<String>("model_type")?.as_deref() == Some(GRANITE_4) {
        convert_granite_4(config, keys)?;
    }
    convert_without_window(config, keys)
}

fn convert_granite_4(config: &Config, keys: &mut NewKeys) -> Result<(), String> {
    let kinds: Vec<String> = config.required("layer_types")?;
    if let Some(kind) = kinds
        .iter()
        .find(|kind| !["attention", "full_attention"].contains(&kind.as_str()))
    {
        return Err(format!(
            "layer_types holds {kind:.40}; ggmill has Granite with attention only"
        ));
    }
    if config.required::<u32>("num_local_experts")? > 0 {
        return Err("num_local_experts is not 0; ggmill has Granite without experts only".into());
    }
    keys.set(
        "feed_forward_length",
        config.required::<u32>("shared_intermediate_size")?,
    );
    let has_rope = config.optional::<String>("position_embedding_type")?.as_deref() == Some("rope");
    keys.set("rope.scaling.finetuned", has_rope);
    Ok(())
}

fn refine(keys: &Keys, hyperparameters: &mut Hyperparameters) -> Result<(), String> {
    // To llama.cpp, a multiplier of 0 is none.
    let multiplier = |key| {
        keys.optional::<f32>(key)
            .map(|found| found.filter(|&multiplier| multiplier != 0.0))
    };
    hyperparameters.embedding_scale = multiplier("embedding_scale")?.unwrap_or(1.0);
    hyperparameters.residual_scale = multiplier("residual_scale")?.unwrap_or(1.0);
    hyperparameters.logit_scale = 1.0 / keys.positive_or("logit_scale", keys.required("logit_scale")?)?;
    let has_rope = keys.optional("rope.scaling.finetuned")?.unwrap_or(true);
    for (_, attention) in hyperparameters.attention_mut() {
        attention.score_scale = multiplier("attention.scale")?.unwrap_or(attention.score_scale);
        attention.rope = attention.rope.filter(|_| has_rope);
    }
    Ok(())
}
