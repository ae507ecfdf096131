//! Maple: ternary experts, sliding windows, and no positional encoding in the full layers.

use crate::arch::{Config, Family, Hyperparameters, Keys, NewKeys, Windows};
use crate::gguf::{Value, ValueType};

/// Fixed in the model's code, not in its configuration.
const CLAMP: f32 = 7.0;

pub(super) const MAPLE: Family = Family {
    name: "maple",
    classes: &["MapleForCausalLM"],
    names: &[("model.word_embeddings", "token_embd")],
    partial_rope: true,
    qk_norm: true,
    windows: Windows::Listed,
    may_tie_output: false,
    convert,
    refine,
    ..Family::PLAIN
};

fn convert(config: &Config, keys: &mut NewKeys) -> Result<(), String> {
    config.insist("nope_on_global_attention", true)?;
    config.insist("norm_topk_prob", true)?;
    config.insist("num_shared_experts", 0)?;
    let layers = NewKeys::bounded("num_hidden_layers", config.required("num_hidden_layers")?)?;
    keys.set_if_some("vocab_size", config.optional::<u32>("vocab_size")?);
    keys.set(
        "rope.dimension_count",
        config.rope("full_attention")?.rotated(config.head_dim()?)?,
    );
    keys.set(
        "swiglu_clamp_exp",
        Value::array(ValueType::F32, (0..layers).map(|_| CLAMP)),
    );
    Ok(())
}

fn refine(keys: &Keys, hyperparameters: &mut Hyperparameters) -> Result<(), String> {
    for (layer, clamp) in hyperparameters
        .layers
        .iter_mut()
        .zip(keys.required_per_layer::<f32>("swiglu_clamp_exp")?)
    {
        layer.clamp = (clamp > 0.0).then_some(clamp);
    }
    for (_, attention) in hyperparameters.attention_mut() {
        attention.rope = attention.rope.filter(|_| attention.window.is_some());
    }
    Ok(())
}
