//! Ministral 3: Llama with YaRN, and queries that grow with their position.

use super::llama::LLAMA;
use crate::arch::{Config, Family, Hyperparameters, Keys, NewKeys, Yarn};

pub(super) const MISTRAL3: Family = Family {
    name: "mistral3",
    classes: &["Ministral3ForCausalLM"],
    defaults: &[(
        "ministral3",
        r#"{"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 34, "head_dim": 128,
        "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5,
        "rope_theta": 1e6, "rope_parameters": {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 16384,
            "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}}"#,
    )],
    tunes_yarn: true,
    convert,
    refine,
    ..LLAMA
};

fn convert(config: &Config, keys: &mut NewKeys) -> Result<(), String> {
    (LLAMA.convert)(config, keys)?;
    let rope = config.rope("full_attention")?;
    if let Some(growth) = rope.optional::<f32>("llama_4_scaling_beta")? {
        keys.set("attention.temperature_scale", growth);
        keys.set(
            "rope.scaling.original_context_length",
            rope.required::<u32>("original_max_position_embeddings")?,
        );
    }
    Ok(())
}

fn refine(keys: &Keys, hyperparameters: &mut Hyperparameters) -> Result<(), String> {
    hyperparameters.query_growth = keys.optional("attention.temperature_scale")?.unwrap_or(0.0);
    keys.plausible("rope.scaling.original_context_length", hyperparameters.original_context)?;
    let weight = keys.optional("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0);
    for rope in hyperparameters
        .attention_mut()
        .filter_map(|(_, attention)| attention.rope.as_mut())
    {
        let Some(Yarn {
            betas: [fast, slow], ..
        }) = &mut rope.yarn
        else {
            continue;
        };
        *fast = keys.positive_or("rope.scaling.yarn_beta_fast", *fast)?;
        *slow = keys.positive_or("rope.scaling.yarn_beta_slow", *slow)?;
        rope.attention_factor /= Yarn::magnitude(rope.factor, weight);
    }
    Ok(())
}
