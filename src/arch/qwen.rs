//! Qwen2, Qwen3, and Qwen3 with experts.

use super::Family;

pub(super) const QWEN2: Family = Family {
    name: "qwen2",
    classes: &["Qwen2ForCausalLM", "Qwen2Model"],
    biases: &["attn_q", "attn_k", "attn_v", "attn_qkv", "output"],
    ..Family::PLAIN
};

pub(super) const QWEN3: Family = Family {
    name: "qwen3",
    classes: &["Qwen3ForCausalLM", "Qwen3Model"],
    qk_norm: true,
    ..Family::PLAIN
};

pub(super) const QWEN3_MOE: Family = Family {
    name: "qwen3moe",
    classes: &["Qwen3MoeForCausalLM"],
    convert: |config, _| config.insist("norm_topk_prob", true),
    ..QWEN3
};
