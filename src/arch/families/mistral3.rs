//! Describes Mistral's Ministral 3. It is Llama with YaRN's RoPE scaling (Peng et al., arXiv 2309.00071) and with Llama
//! 4's attention temperature scaling, which multiplies each query by a factor that grows with its position.
//!
//! `convert` turns config.json settings into GGUF keys, and `read_own_keys` applies the keys when a model is opened.
//! Both run after the code that all families share; see [`Family`].

use super::llama::LLAMA;
use crate::arch::{Config, Family, Hyperparameters, KeyWriter, Keys, Yarn};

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
    has_yarn_keys: true,
    convert,
    read_own_keys,
    ..LLAMA
};

/// Writes Llama's keys, and those for attention temperature scaling, which counts positions in original contexts.
fn convert(config: &Config, keys: &mut KeyWriter) -> Result<(), String> {
    (LLAMA.convert)(config, keys)?;
    let rope = config.rope_settings("full_attention")?;
    if let Some(temperature_scale) = rope.optional::<f32>("llama_4_scaling_beta")? {
        keys.set("attention.temperature_scale", temperature_scale);
        keys.set(
            "rope.scaling.original_context_length",
            rope.required::<u32>("original_max_position_embeddings")?,
        );
    }
    Ok(())
}

/// Reads the attention temperature scale, and the YaRN parameters that this family has keys for.
fn read_own_keys(keys: &Keys, hyperparameters: &mut Hyperparameters) -> Result<(), String> {
    hyperparameters.attention_temperature_scale = keys.optional("attention.temperature_scale")?.unwrap_or(0.0);
    // Temperature scaling divides positions by the original context, so that must not be 0.
    keys.check_size("rope.scaling.original_context_length", hyperparameters.original_context)?;
    let log_multiplier = keys.optional("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0);
    for (_, attention) in hyperparameters.attention_layers_mut() {
        if let Some(rope) = &mut attention.rope
            && let Some(yarn) = &mut rope.yarn
        {
            yarn.beta_fast = keys.positive_or("rope.scaling.yarn_beta_fast", yarn.beta_fast)?;
            yarn.beta_slow = keys.positive_or("rope.scaling.yarn_beta_slow", yarn.beta_slow)?;
            rope.attention_factor /= Yarn::magnitude(rope.factor, log_multiplier);
        }
    }
    Ok(())
}
