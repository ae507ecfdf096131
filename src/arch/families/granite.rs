//! Describes IBM's Granite 3, and those Granite 4 models that have neither experts nor Mamba layers. They are Llama
//! with four constant multipliers: on the embeddings, the attention scores, the blocks' outputs and the logits.
//!
//! `convert` turns config.json settings into GGUF keys, and `read_own_keys` applies the keys when a model is opened.
//! Both run after the code that all families share; see [`Family`].

use super::llama::{LLAMA, write_vocab_and_rope_keys};
use crate::arch::{Config, Family, Hyperparameters, KeyWriter, Keys};

/// The `model_type` of Granite 4, which even its dense, attention-only models have.
const GRANITE_4_MODEL_TYPE: &str = "granitemoehybrid";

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
            GRANITE_4_MODEL_TYPE,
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
    read_own_keys,
    global_scales: false,
    ..LLAMA
};

/// Writes the four multipliers, and then the keys that Llama has.
fn convert(config: &Config, keys: &mut KeyWriter) -> Result<(), String> {
    for (setting, key) in [
        ("embedding_multiplier", "embedding_scale"),
        ("attention_multiplier", "attention.scale"),
        ("residual_multiplier", "residual_scale"),
        ("logits_scaling", "logit_scale"),
    ] {
        let multiplier: f32 = config.optional(setting)?.unwrap_or(1.0);
        if multiplier <= 0.0 {
            return Err(format!("{setting} is {multiplier}, not a positive number"));
        }
        keys.set(key, multiplier);
    }
    if config.optional::<String>("model_type")?.as_deref() == Some(GRANITE_4_MODEL_TYPE) {
        convert_granite_4(config, keys)?;
    }
    write_vocab_and_rope_keys(config, keys)
}

/// Converts a Granite 4 model as a plain Granite one, or refuses it if it has Mamba layers or experts.
fn convert_granite_4(config: &Config, keys: &mut KeyWriter) -> Result<(), String> {
    for layer_type in config.required::<Vec<String>>("layer_types")? {
        if layer_type != "attention" && layer_type != "full_attention" {
            return Err(format!(
                "layer_types holds {layer_type:.40}; ggmill has Granite with attention only"
            ));
        }
    }
    if config.required::<u32>("num_local_experts")? > 0 {
        return Err("num_local_experts is not 0; ggmill has Granite without experts only".into());
    }
    keys.set(
        "feed_forward_length",
        config.required::<u32>("shared_intermediate_size")?,
    );
    // Despite its name, llama.cpp reads this key as the switch that turns RoPE on for Granite.
    let has_rope = config.optional::<String>("position_embedding_type")?.as_deref() == Some("rope");
    keys.set("rope.scaling.finetuned", has_rope);
    Ok(())
}

/// Applies the four multipliers, and turns RoPE off if the file says so.
fn read_own_keys(keys: &Keys, hyperparameters: &mut Hyperparameters) -> Result<(), String> {
    hyperparameters.embedding_scale = read_multiplier(keys, "embedding_scale")?.unwrap_or(1.0);
    hyperparameters.residual_scale = read_multiplier(keys, "residual_scale")?.unwrap_or(1.0);
    // The key is required, must be positive, and holds a divisor of the logits.
    hyperparameters.logit_scale = 1.0 / keys.positive_or("logit_scale", keys.required("logit_scale")?)?;
    let has_rope = keys.optional("rope.scaling.finetuned")?.unwrap_or(true);
    for (_, attention) in hyperparameters.attention_layers_mut() {
        if let Some(score_scale) = read_multiplier(keys, "attention.scale")? {
            attention.score_scale = score_scale;
        }
        if !has_rope {
            attention.rope = None;
        }
    }
    Ok(())
}

/// Reads an optional multiplier. As in llama.cpp, a value of 0 means that there is none.
fn read_multiplier(keys: &Keys, key: &str) -> Result<Option<f32>, String> {
    Ok(keys.optional::<f32>(key)?.filter(|&multiplier| multiplier != 0.0))
}
