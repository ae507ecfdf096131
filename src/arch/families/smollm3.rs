//! Describes Hugging Face's SmolLM3, which is Llama with no positional encoding (NoPE) in every fourth layer.
//!
//! `convert` turns config.json settings into GGUF keys, and `read_own_keys` applies the keys when a model is opened.
//! Both run after the code that all families share; see [`Family`].

use crate::arch::{Config, Family, Hyperparameters, KeyWriter, Keys, RopePairs};

/// Every fourth layer has no RoPE. No GGUF key holds this interval, which is fixed in llama.cpp.
const NOPE_INTERVAL: usize = 4;

pub(super) const SMOLLM3: Family = Family {
    name: "smollm3",
    classes: &["SmolLM3ForCausalLM"],
    defaults: &[(
        "smollm3",
        r#"{"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "num_attention_heads": 16,
        "num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6}"#,
    )],
    pre_tokenizers: &["smaug-bpe"],
    rope_pairs: RopePairs::Adjacent,
    reorders_qk: true,
    convert,
    read_own_keys,
    ..Family::PLAIN
};

/// Whether the layer with this index, counted from 0, uses RoPE.
fn has_rope(layer: usize) -> bool {
    !(layer + 1).is_multiple_of(NOPE_INTERVAL)
}

/// Refuses a config in which the layers without RoPE are not the ones that llama.cpp assumes.
fn check_nope_layers(config: &Config) -> Result<(), String> {
    let layer_count: usize = config.required("num_hidden_layers")?;
    // Despite the setting's name, a 1 marks a layer that has RoPE.
    let Some(rope_flags) = config.optional::<Vec<u32>>("no_rope_layers")? else {
        return config.ensure_value("no_rope_layer_interval", NOPE_INTERVAL);
    };
    for layer in 0..layer_count {
        if rope_flags.get(layer) != Some(&u32::from(has_rope(layer))) {
            return Err(
                "no_rope_layers must be 0 for every fourth layer and no other: GGUF can express only that".into(),
            );
        }
    }
    Ok(())
}

/// Writes SmolLM3's own keys. llama.cpp applies no sliding window here, so the context is limited to any that is used.
fn convert(config: &Config, keys: &mut KeyWriter) -> Result<(), String> {
    check_nope_layers(config)?;
    let sliding_flags = config.layers_of_type("sliding_attention")?;
    let use_sliding_window = config.is_true("use_sliding_window")?;
    let has_sliding_layers = match sliding_flags {
        Some(flags) => flags.contains(&true),
        None => use_sliding_window,
    };
    if has_sliding_layers {
        config.limit_context_to_window(keys)?;
    }
    keys.set_if_some("vocab_size", config.optional::<u32>("vocab_size")?);
    keys.set("rope.dimension_count", config.head_dim()?);
    Ok(())
}

/// Turns RoPE off in every fourth layer.
fn read_own_keys(_keys: &Keys, hyperparameters: &mut Hyperparameters) -> Result<(), String> {
    for (index, attention) in hyperparameters.attention_layers_mut() {
        if !has_rope(index) {
            attention.rope = None;
        }
    }
    Ok(())
}
