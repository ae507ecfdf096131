//! Gemma 3's text model: many norms, and a full layer after every five sliding ones.

use crate::arch::{Activation, Config, Family, Hyperparameters, Keys, NewKeys, Windows};

const PERIOD: u32 = 6;
/// llama.cpp knows the 27B model by this, and scales its scores by another width.
const LAYERS_OF_27B: usize = 62;

pub(super) const GEMMA3: Family = Family {
    name: "gemma3",
    classes: &["Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"],
    defaults: &[(
        "gemma3_text",
        r#"{"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "head_dim": 256,
        "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131072, "sliding_window": 4096,
        "query_pre_attn_scalar": 256, "rope_theta": 1e6}"#,
    )],
    names: &[
        ("~.post_attention_layernorm", "post_attention_norm"),
        ("~.pre_feedforward_layernorm", "ffn_norm"),
        ("~.post_feedforward_layernorm", "post_ffw_norm"),
    ],
    biases: &[],
    centres_norms: true,
    qk_norm: true,
    post_norms: true,
    windows: Windows::Periodic(PERIOD as usize),
    activation: Activation::Gelu,
    convert,
    refine,
    ..Family::PLAIN
};

fn convert(config: &Config, keys: &mut NewKeys) -> Result<(), String> {
    config.insist("hidden_activation", "gelu_pytorch_tanh")?;
    config.insist("attention_bias", false)?;
    config.insist("use_bidirectional_attention", false)?;
    config.insist("attn_logit_softcapping", serde_json::Value::Null)?;
    let score_width = match config.required("num_hidden_layers")? {
        LAYERS_OF_27B => config.width_for_each_head()?,
        _ => config.head_dim()?,
    };
    config.insist("query_pre_attn_scalar", score_width)?;
    keys.set_if_some(
        "final_logit_softcapping",
        config.optional::<f32>("final_logit_softcapping")?,
    );

    let period = config.any_of(&["sliding_window_pattern", "_sliding_window_pattern"])?;
    let period = config.period("sliding_attention", period.unwrap_or(PERIOD))?;
    if period != 1 {
        keys.set("attention.sliding_window", config.required::<u32>("sliding_window")?);
        keys.set_if_some("attention.sliding_window_pattern", (period != PERIOD).then_some(period));
    }
    // llama.cpp would apply YaRN's magnitude to the sliding layers too.
    if config.rope("full_attention")?.rope_type()? == "yarn" {
        return Err("RoPE scaling of type \"yarn\" cannot be expressed for this family".into());
    }
    let sliding = config.child("rope_parameters")?.child("sliding_attention")?;
    sliding.insist("rope_type", "default")?;
    let base = sliding
        .optional("rope_theta")?
        .or(config.optional("rope_local_base_freq")?);
    keys.set("rope.freq_base_swa", base.unwrap_or(1e4f32));
    Ok(())
}

fn refine(keys: &Keys, hyperparameters: &mut Hyperparameters) -> Result<(), String> {
    let width = hyperparameters.width as f32;
    let is_27b = hyperparameters.layers.len() == LAYERS_OF_27B;
    hyperparameters.embedding_scale = width.sqrt();
    hyperparameters.logit_cap = keys.optional("final_logit_softcapping")?.filter(|&cap| cap > 0.0);
    for (_, attention) in hyperparameters.attention_mut() {
        if is_27b {
            attention.score_scale = 1.0 / (width / attention.heads as f32).floor().sqrt();
        }
        if let (Some(rope), Some(_)) = (&mut attention.rope, attention.window) {
            rope.base = keys.positive_or("rope.freq_base_swa", 1e4)?;
            rope.factor = 1.0;
        }
    }
    Ok(())
}
