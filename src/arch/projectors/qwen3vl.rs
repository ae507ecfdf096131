//! Describes the projector of Qwen3-VL and Qwen3.5.
//!
//! Qwen3-VL also feeds the outputs of some layers of its tower to the first layers of the text model, each through a
//! merger of its own. That is DeepStack (Meng et al., arXiv 2406.04334).

use super::{Projector, ProjectorSettings, TensorChange, write_activation};
use crate::arch::KeyWriter;
use crate::arch::families::deepstack_layers;
use crate::gguf::{Value, ValueType};

pub(super) const QWEN3VL: Projector = Projector {
    name: "qwen3vl_merger",
    model_types: &["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"],
    text_families: &["qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"],
    components: &["vision"],
    defaults: r#"{"hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16, "patch_size": 16,
        "num_position_embeddings": 2304, "hidden_act": "gelu_pytorch_tanh"}"#,
    count_settings: ["depth", "num_heads"],
    pixel_statistics: [[0.5; 3]; 2],
    replacements: &[("visual.", "")],
    names: &[
        ("patch_embed.proj", "v.patch_embd"),
        ("pos_embed", "v.position_embd"),
        ("blocks.#.attn.qkv", "v.blk.#.attn_qkv"),
        ("blocks.#.attn.proj", "v.blk.#.attn_out"),
        ("blocks.#.norm1", "v.blk.#.ln1"),
        ("blocks.#.norm2", "v.blk.#.ln2"),
        ("blocks.#.mlp.linear_fc1", "v.blk.#.ffn_up"),
        ("blocks.#.mlp.linear_fc2", "v.blk.#.ffn_down"),
        ("merger.norm", "v.post_ln"),
        ("merger.linear_fc1", "mm.0"),
        ("merger.linear_fc2", "mm.2"),
        ("deepstack_merger_list.#.norm", "v.deepstack.#.norm"),
        ("deepstack_merger_list.#.linear_fc1", "v.deepstack.#.fc1"),
        ("deepstack_merger_list.#.linear_fc2", "v.deepstack.#.fc2"),
    ],
    changes: &[("v.patch_embd.weight", TensorChange::SplitFrames)],
    copied_token: None,
    fixed_types: &[],
    required: &[
        "v.patch_embd.weight",
        "v.patch_embd.weight.1",
        "v.position_embd.weight",
        "v.post_ln.weight",
        "mm.0.weight",
    ],
    required_in_layers: &["attn_qkv", "attn_out", "ln1", "ln2", "ffn_up", "ffn_down"],
    output: ("mm.2.weight", 1),
    convert,
};

fn convert(settings: &ProjectorSettings, keys: &mut KeyWriter) -> Result<(), String> {
    let vision = &settings.vision;
    write_activation(vision, "hidden_act", keys)?;
    vision.ensure_value("temporal_patch_size", 2)?;
    vision.ensure_value("spatial_merge_size", 2)?;
    keys.set("vision.spatial_merge_size", 2u32);
    // A picture may have any size. This is the one for which the position embeddings were learned.
    let patches_per_side = vision.required::<u32>("num_position_embeddings")?.isqrt();
    keys.set(
        "vision.image_size",
        patches_per_side.saturating_mul(vision.required("patch_size")?),
    );

    let depth = KeyWriter::check_len("depth", vision.required("depth")?)?;
    let layers = deepstack_layers(&settings.root)?;
    if !layers.is_sorted_by(|a, b| a < b) || layers.last().is_some_and(|&last| last >= depth) {
        return Err("deepstack_visual_indexes must list layers of the tower, in order".into());
    }
    if !layers.is_empty() {
        let flags = (0..depth).map(|layer| layers.contains(&layer));
        keys.set("vision.is_deepstack_layers", Value::array(ValueType::Bool, flags));
    }
    Ok(())
}
