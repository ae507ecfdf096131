//! Describes the projector of Mistral Small 3 and Ministral 3, whose tower is Pixtral's (Agrawal et al., arXiv
//! 2410.07073).

use super::{Projector, ProjectorSettings, TensorChange, USUAL_COUNT_SETTINGS, check_heads_and_rope, write_activation};
use crate::arch::KeyWriter;

pub(super) const PIXTRAL: Projector = Projector {
    name: "pixtral",
    model_types: &["mistral3"],
    text_families: &["llama", "mistral3"],
    components: &["vision"],
    defaults: r#"{"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16,
        "image_size": 1024, "patch_size": 16, "hidden_act": "gelu", "rms_norm_eps": 1e-5}"#,
    count_settings: USUAL_COUNT_SETTINGS,
    pixel_statistics: [
        [0.481_454_66, 0.457_827_5, 0.408_210_73],
        [0.268_629_54, 0.261_302_6, 0.275_777_1],
    ],
    replacements: &[
        ("vision_tower.", ""),
        ("transformer.", ""),
        ("multi_modal_projector.", ""),
    ],
    names: &[
        ("patch_conv", "v.patch_embd"),
        ("ln_pre", "v.pre_ln"),
        ("layers.#.attention.q_proj", "v.blk.#.attn_q"),
        ("layers.#.attention.k_proj", "v.blk.#.attn_k"),
        ("layers.#.attention.v_proj", "v.blk.#.attn_v"),
        ("layers.#.attention.o_proj", "v.blk.#.attn_out"),
        ("layers.#.attention_norm", "v.blk.#.ln1"),
        ("layers.#.ffn_norm", "v.blk.#.ln2"),
        ("layers.#.feed_forward.gate_proj", "v.blk.#.ffn_gate"),
        ("layers.#.feed_forward.up_proj", "v.blk.#.ffn_up"),
        ("layers.#.feed_forward.down_proj", "v.blk.#.ffn_down"),
        ("norm", "mm.input_norm"),
        ("patch_merger.merging_layer", "mm.patch_merger"),
        ("linear_1", "mm.1"),
        ("linear_2", "mm.2"),
    ],
    changes: &[
        ("attn_q.weight", TensorChange::PermuteForRope),
        ("attn_k.weight", TensorChange::PermuteForRope),
    ],
    copied_token: Some(("[IMG_BREAK]", "v.token_embd.img_break")),
    fixed_types: &[],
    required: &[
        "v.patch_embd.weight",
        "v.pre_ln.weight",
        "mm.1.weight",
        "v.token_embd.img_break",
    ],
    required_in_layers: &[
        "attn_q", "attn_k", "attn_v", "attn_out", "ln1", "ln2", "ffn_gate", "ffn_up", "ffn_down",
    ],
    output: ("mm.2.weight", 1),
    convert,
};

fn convert(settings: &ProjectorSettings, keys: &mut KeyWriter) -> Result<(), String> {
    let ProjectorSettings { root, vision, .. } = settings;
    vision.ensure_value("model_type", "pixtral")?;
    write_activation(vision, "hidden_act", keys)?;
    check_heads_and_rope(vision, 10_000.0)?;
    root.ensure_value("projector_hidden_act", "gelu")?;
    root.ensure_value("vision_feature_layer", -1)?;
    keys.set(
        "vision.spatial_merge_size",
        root.optional("spatial_merge_size")?.unwrap_or(2u32),
    );
    Ok(())
}
