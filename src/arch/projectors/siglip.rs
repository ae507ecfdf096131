//! Describes the two projectors whose tower is SigLIP (Zhai et al., arXiv 2303.15343): that of SmolVLM and Idefics3, and
//! that of Gemma 3. They differ in how they merge neighbouring patches into one token.

use super::{Projector, ProjectorSettings, TensorChange, USUAL_COUNT_SETTINGS, write_activation};
use crate::arch::KeyWriter;
use crate::gguf::TensorType;

pub(super) const IDEFICS3: Projector = Projector {
    name: "idefics3",
    model_types: &["idefics3", "smolvlm"],
    text_families: &["llama"],
    components: &["vision"],
    defaults: r#"{"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16,
        "image_size": 224, "patch_size": 32, "hidden_act": "gelu_pytorch_tanh"}"#,
    count_settings: USUAL_COUNT_SETTINGS,
    pixel_statistics: [[0.5; 3]; 2],
    replacements: &[("vision_tower.", ""), ("vision_model.", "")],
    names: &[
        ("embeddings.patch_embedding", "v.patch_embd"),
        ("embeddings.position_embedding", "v.position_embd"),
        ("embeddings.position_ids", ""),
        ("encoder.layers.#.self_attn.q_proj", "v.blk.#.attn_q"),
        ("encoder.layers.#.self_attn.k_proj", "v.blk.#.attn_k"),
        ("encoder.layers.#.self_attn.v_proj", "v.blk.#.attn_v"),
        ("encoder.layers.#.self_attn.out_proj", "v.blk.#.attn_out"),
        ("encoder.layers.#.layer_norm1", "v.blk.#.ln1"),
        ("encoder.layers.#.layer_norm2", "v.blk.#.ln2"),
        ("encoder.layers.#.mlp.fc1", "v.blk.#.ffn_up"),
        ("encoder.layers.#.mlp.fc2", "v.blk.#.ffn_down"),
        ("post_layernorm", "v.post_ln"),
        ("connector.modality_projection.proj", "mm.model.fc"),
        (
            "multi_modal_projector.mm_input_projection_weight",
            "mm.input_projection.weight",
        ),
        ("multi_modal_projector.mm_soft_emb_norm", "mm.soft_emb_norm"),
        // SigLIP's pooling head gives one vector for a whole picture, which a language model has no use for.
        ("head.probe", ""),
        ("head.attention.in_proj_weight", ""),
        ("head.attention.in_proj_bias", ""),
        ("head.attention.out_proj", ""),
        ("head.layernorm", ""),
        ("head.mlp.fc1", ""),
        ("head.mlp.fc2", ""),
    ],
    changes: &[],
    copied_token: None,
    fixed_types: &[("patch_embd", TensorType::F32)],
    required: &["v.patch_embd.weight", "v.position_embd.weight", "v.post_ln.weight"],
    required_in_layers: &[
        "attn_q", "attn_k", "attn_v", "attn_out", "ln1", "ln2", "ffn_up", "ffn_down",
    ],
    output: ("mm.model.fc.weight", 1),
    convert: convert_idefics3,
};

pub(super) const GEMMA3: Projector = Projector {
    name: "gemma3",
    model_types: &["gemma3"],
    text_families: &["gemma3"],
    defaults: r#"{"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
        "image_size": 224, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh"}"#,
    changes: &[("mm.soft_emb_norm.weight", TensorChange::AddOne)],
    // llama.cpp transposes the last matrix when it runs, which it cannot do with blocks.
    fixed_types: &[
        ("patch_embd", TensorType::F32),
        ("mm.input_projection", TensorType::F16),
    ],
    required: &[
        "v.patch_embd.weight",
        "v.position_embd.weight",
        "v.post_ln.weight",
        "mm.soft_emb_norm.weight",
    ],
    output: ("mm.input_projection.weight", 0),
    convert: convert_gemma3,
    ..IDEFICS3
};

/// Writes how many patches along each side make one token, and the size to which a picture is scaled before it is cut up.
fn convert_idefics3(settings: &ProjectorSettings, keys: &mut KeyWriter) -> Result<(), String> {
    write_activation(&settings.vision, "hidden_act", keys)?;
    let scale_factor: u32 = settings.root.optional("scale_factor")?.unwrap_or(2);
    keys.set("vision.projector.scale_factor", scale_factor);
    let image_size: u32 = settings.vision.required("image_size")?;
    let longest_edge = settings.processor.child("size")?.optional("longest_edge")?;
    keys.set(
        "vision.preproc_image_size",
        longest_edge.unwrap_or(image_size.saturating_mul(4)),
    );
    Ok(())
}

/// Writes how many patches along each side are averaged into one token.
fn convert_gemma3(settings: &ProjectorSettings, keys: &mut KeyWriter) -> Result<(), String> {
    write_activation(&settings.vision, "hidden_act", keys)?;
    let image_size: u32 = settings.vision.required("image_size")?;
    let patches_per_side = image_size.checked_div(settings.vision.required("patch_size")?);
    let tokens: u32 = settings.root.optional("mm_tokens_per_image")?.unwrap_or(256);
    match patches_per_side.and_then(|patches| patches.checked_div(tokens.isqrt())) {
        Some(scale_factor @ 1..) => keys.set("vision.projector.scale_factor", scale_factor),
        _ => {
            return Err(format!(
                "mm_tokens_per_image is {tokens}, which does not fit the picture's patches"
            ));
        }
    }
    Ok(())
}
