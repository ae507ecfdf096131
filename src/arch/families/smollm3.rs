//! SmolLM3: Llama with no positional encoding in every fourth layer.

use crate::arch::{Config, Family, Hyperparameters, Keys, NewKeys, RopePairs};

/// Fixed in llama.cpp.
const PERIOD: usize = 4;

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
    refine,
    ..Family::PLAIN
};

fn has_rope(layer: usize) -> bool {
    !(layer + 1).is_multiple_of(PERIOD)
}

fn convert(config: &Config, keys: &mut NewKeys) -> Result<(), String> {
    let layers = config.required("num_hidden_layers")?;
    // Despite the name, 1 marks a layer that has RoPE.
    match config.optional::<Vec<u32>>("no_rope_layers")? {
        Some(marks) if (0..layers).all(|layer| marks.get(layer) == Some(&has_rope(layer).into())) => {}
        Some(_) => {
            return Err(
                "no_rope_layers must be 0 for every fourth layer and no other: GGUF can express only that".into(),
            );
        }
        None => config.insist("no_rope_layer_interval", PERIOD)?,
    }
    let slides = config
        .layers_of_kind("sliding_attention")?
        .map(|layers| layers.contains(&true));
    if slides.or(config.optional("use_sliding_window")?) == Some(true) {
        config.limit_context_to_window(keys)?;
    }
    keys.set_if_some("vocab_size", config.optional::<u32>("vocab_size")?);
    keys.set("rope.dimension_count", config.head_dim()?);
    Ok(())
}

fn refine(_keys: &Keys, hyperparameters: &mut Hyperparameters) -> Result<(), String> {
    for (index, attention) in hyperparameters.attention_mut() {
        attention.rope = attention.rope.filter(|_| has_rope(index));
    }
    Ok(())
}
