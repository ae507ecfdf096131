//! Describes Maple, a mixture of experts with ternary weights. Its sliding-window layers use RoPE, and its
//! full-attention layers have no positional encoding (NoPE).
//!
//! `convert` turns config.json settings into GGUF keys, and `read_own_keys` applies the keys when a model is opened.
//! Both run after the code that all families share; see [`Family`].

use crate::arch::{Config, Family, Hyperparameters, KeyWriter, Keys, SlidingLayers};
use crate::gguf::{Value, ValueType};

/// The limit to which the outputs of the experts' gate and up projections are clamped. It is fixed in the model's code,
/// so config.json does not give it.
const SWIGLU_LIMIT: f32 = 7.0;

pub(super) const MAPLE: Family = Family {
    name: "maple",
    classes: &["MapleForCausalLM"],
    names: &[("model.word_embeddings", "token_embd")],
    partial_rope: true,
    qk_norm: true,
    sliding_layers: SlidingLayers::Listed,
    may_tie_output: false,
    convert,
    read_own_keys,
    ..Family::PLAIN
};

/// Writes the number of rotated dimensions and each layer's SwiGLU limit, and refuses what GGUF cannot express.
fn convert(config: &Config, keys: &mut KeyWriter) -> Result<(), String> {
    config.ensure_value("nope_on_global_attention", true)?;
    config.ensure_value("norm_topk_prob", true)?;
    config.ensure_value("num_shared_experts", 0)?;
    let layer_count = KeyWriter::check_len("num_hidden_layers", config.required("num_hidden_layers")?)?;
    keys.set_if_some("vocab_size", config.optional::<u32>("vocab_size")?);
    keys.set(
        "rope.dimension_count",
        config
            .rope_settings("full_attention")?
            .rotary_dims(config.head_dim()?)?,
    );
    keys.set(
        "swiglu_clamp_exp",
        Value::array(ValueType::F32, vec![SWIGLU_LIMIT; layer_count as usize]),
    );
    Ok(())
}

/// Sets each layer's SwiGLU limit, where 0 means none, and turns RoPE off in the full-attention layers.
fn read_own_keys(keys: &Keys, hyperparameters: &mut Hyperparameters) -> Result<(), String> {
    let limits = keys.required_per_layer::<f32>("swiglu_clamp_exp")?;
    for (layer, limit) in hyperparameters.layers.iter_mut().zip(limits) {
        layer.clamp = if limit > 0.0 { Some(limit) } else { None };
    }
    for (_, attention) in hyperparameters.attention_layers_mut() {
        if attention.window.is_none() {
            attention.rope = None;
        }
    }
    Ok(())
}
