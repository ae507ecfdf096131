//! Granite: Llama with four multipliers.

use super::llama::LLAMA;
use crate::arch::{Config, Family, Hyperparameters, Keys, NewKeys};

pub(super) const GRANITE: Family = Family {
    name: "granite",
    classes: &["GraniteForCausalLM"],
    defaults: &[(
        "granite",
        r#"{"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32,
        "max_position_embeddings": 2048}"#,
    )],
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
    (LLAMA.convert)(config, keys)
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
