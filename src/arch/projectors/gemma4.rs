//! Describes the projector of Gemma 4. The small models also have an audio tower, a Conformer (Gulati et al., arXiv
//! 2005.08100), which shares the file.
//!
//! A linear layer of either tower may clamp its input and its output, by four scalars that lie beside its weight.

use super::{
    Projector, ProjectorSettings, TensorChange, USUAL_COUNT_SETTINGS, check_heads_and_rope, write_activation,
    write_tower_sizes,
};
use crate::arch::{Config, KeyWriter};
use crate::gguf::TensorType;

/// A picture may have any size, but llama.cpp needs the key.
const NOMINAL_IMAGE_SIZE: u32 = 224;
const MEL_BINS: u32 = 128;
const AUDIO_DEFAULTS: &str = r#"{"hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 8}"#;

pub(super) const GEMMA4: Projector = Projector {
    name: "gemma4v",
    model_types: &["gemma4"],
    text_families: &["gemma4"],
    components: &["vision", "audio"],
    defaults: r#"{"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12,
        "head_dim": 64, "patch_size": 16, "pooling_kernel_size": 3, "hidden_activation": "gelu_pytorch_tanh"}"#,
    count_settings: USUAL_COUNT_SETTINGS,
    // The tower itself maps each colour to the range from -1 to 1.
    pixel_statistics: [[0.0; 3], [1.0; 3]],
    replacements: &[
        (".linear.", "."),
        ("vision_tower.encoder.layers.", "v."),
        ("vision_tower.", "v."),
        ("audio_tower.subsample_conv_projection.", "a."),
        ("audio_tower.layers.", "a."),
        ("audio_tower.", "a."),
    ],
    names: &[
        ("v.patch_embedder.input_proj", "v.patch_embd"),
        ("v.patch_embedder.position_embedding_table", "v.position_embd.weight"),
        ("v.#.self_attn.q_proj", "v.blk.#.attn_q"),
        ("v.#.self_attn.k_proj", "v.blk.#.attn_k"),
        ("v.#.self_attn.v_proj", "v.blk.#.attn_v"),
        ("v.#.self_attn.o_proj", "v.blk.#.attn_out"),
        ("v.#.self_attn.q_norm", "v.blk.#.attn_q_norm"),
        ("v.#.self_attn.k_norm", "v.blk.#.attn_k_norm"),
        ("v.#.input_layernorm", "v.blk.#.ln1"),
        ("v.#.post_attention_layernorm", "v.blk.#.attn_post_norm"),
        ("v.#.pre_feedforward_layernorm", "v.blk.#.ln2"),
        ("v.#.post_feedforward_layernorm", "v.blk.#.ffn_post_norm"),
        ("v.#.mlp.gate_proj", "v.blk.#.ffn_gate"),
        ("v.#.mlp.up_proj", "v.blk.#.ffn_up"),
        ("v.#.mlp.down_proj", "v.blk.#.ffn_down"),
        ("v.std_bias", "v.std_bias"),
        ("v.std_scale", "v.std_scale"),
        ("embed_vision.embedding_projection", "mm.input_projection"),
        ("a.layer0.conv", "a.conv1d.0"),
        ("a.layer0.norm", "a.conv1d.0.norm"),
        ("a.layer1.conv", "a.conv1d.1"),
        ("a.layer1.norm", "a.conv1d.1.norm"),
        ("a.input_proj_linear", "a.input_projection"),
        ("a.#.feed_forward1.pre_layer_norm", "a.blk.#.ffn_norm"),
        ("a.#.feed_forward1.ffw_layer_1", "a.blk.#.ffn_up"),
        ("a.#.feed_forward1.ffw_layer_2", "a.blk.#.ffn_down"),
        ("a.#.feed_forward1.post_layer_norm", "a.blk.#.ffn_post_norm"),
        ("a.#.norm_pre_attn", "a.blk.#.attn_pre_norm"),
        ("a.#.self_attn.q_proj", "a.blk.#.attn_q"),
        ("a.#.self_attn.k_proj", "a.blk.#.attn_k"),
        ("a.#.self_attn.v_proj", "a.blk.#.attn_v"),
        ("a.#.self_attn.post", "a.blk.#.attn_out"),
        ("a.#.self_attn.relative_k_proj", "a.blk.#.attn_k_rel"),
        ("a.#.self_attn.per_dim_scale", "a.blk.#.per_dim_scale.weight"),
        ("a.#.norm_post_attn", "a.blk.#.attn_post_norm"),
        // GGUF's names for the two norms of the convolution module are crossed.
        ("a.#.lconv1d.pre_layer_norm", "a.blk.#.conv_norm"),
        ("a.#.lconv1d.conv_norm", "a.blk.#.norm_conv"),
        ("a.#.lconv1d.linear_start", "a.blk.#.conv_pw1"),
        ("a.#.lconv1d.depthwise_conv1d", "a.blk.#.conv_dw"),
        ("a.#.lconv1d.linear_end", "a.blk.#.conv_pw2"),
        ("a.#.feed_forward2.pre_layer_norm", "a.blk.#.ffn_norm_1"),
        ("a.#.feed_forward2.ffw_layer_1", "a.blk.#.ffn_up_1"),
        ("a.#.feed_forward2.ffw_layer_2", "a.blk.#.ffn_down_1"),
        ("a.#.feed_forward2.post_layer_norm", "a.blk.#.ffn_post_norm_1"),
        ("a.#.norm_out", "a.blk.#.ln2"),
        ("a.output_proj", "a.pre_encode.out"),
        ("embed_audio.embedding_projection", "mm.a.input_projection"),
    ],
    changes: &[
        ("v.patch_embd.weight", TensorChange::LinearToConvolution),
        ("per_dim_scale.weight", TensorChange::Softplus),
        ("conv_dw.weight", TensorChange::DropMiddleAxis),
    ],
    copied_token: None,
    fixed_types: &[("a.conv1d.", TensorType::F32), ("conv_dw", TensorType::F32)],
    required: &["v.patch_embd.weight", "v.position_embd.weight"],
    required_in_layers: &[
        "attn_q", "attn_k", "attn_v", "attn_out", "ln1", "ln2", "ffn_gate", "ffn_up", "ffn_down",
    ],
    output: ("mm.input_projection.weight", 1),
    convert,
};

fn convert(settings: &ProjectorSettings, keys: &mut KeyWriter) -> Result<(), String> {
    let vision = &settings.vision;
    // A file with two towers names the type of each.
    keys.remove("projector_type");
    keys.set("vision.projector_type", GEMMA4.name);
    keys.set("vision.image_size", NOMINAL_IMAGE_SIZE);
    keys.set(
        "vision.projector.scale_factor",
        vision.required::<u32>("pooling_kernel_size")?,
    );
    write_activation(vision, "hidden_activation", keys)?;
    check_heads_and_rope(vision, 100.0)?;
    vision.ensure_value("num_key_value_heads", vision.required::<u32>("num_attention_heads")?)?;
    match settings.root.optional::<Config>("audio_config")? {
        Some(audio) => convert_audio(audio.with_default_settings(AUDIO_DEFAULTS), settings.text_width, keys),
        None => Ok(()),
    }
}

/// Writes the keys of the audio tower, and refuses the settings for which llama.cpp has only the released values.
fn convert_audio(mut audio: Config, text_width: u32, keys: &mut KeyWriter) -> Result<(), String> {
    for (setting, value) in [
        ("attention_chunk_size", 12.0),
        ("attention_context_left", 13.0),
        ("attention_context_right", 0.0),
        ("attention_logit_cap", 50.0),
        ("conv_kernel_size", 5.0),
        ("residual_weight", 0.5),
    ] {
        audio.ensure_value(setting, value)?;
    }
    audio.ensure_value("hidden_act", "silu")?;
    let width: u32 = audio.required("hidden_size")?;
    audio.set("intermediate_size", width.saturating_mul(4).into());
    keys.set("has_audio_encoder", true);
    keys.set("audio.projector_type", "gemma4a");
    keys.set("audio.projection_dim", text_width);
    keys.set("audio.num_mel_bins", MEL_BINS);
    write_tower_sizes(&audio, "audio", USUAL_COUNT_SETTINGS, keys)
}
