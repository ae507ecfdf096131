//! Describes Alibaba's Qwen2 and Qwen2.5, Qwen3, and Qwen3's mixtures of experts. Qwen3.5 is in `qwen35.rs`.
//!
//! These need no GGUF keys beyond the common ones, so their `convert` hooks only deal with the config.json settings
//! that GGUF cannot express; see [`Family`].

use crate::arch::{Config, Family, KeyWriter, PromptedReranker};

/// The prompt that Qwen3-Reranker was trained with, with its default instruction.
const RERANKER_PROMPT: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and \
    the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a \
    web search query, retrieve relevant passages that answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n\
    <|im_start|>assistant\n<think>\n\n</think>\n\n";

/// Qwen2 and Qwen2.5, which have biases on Q, K and V.
pub(super) const QWEN2: Family = Family {
    name: "qwen2",
    classes: &["Qwen2ForCausalLM", "Qwen2Model"],
    defaults: &[(
        "qwen2",
        r#"{"hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
        "num_attention_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}"#,
    )],
    biases: &["attn_q", "attn_k", "attn_v", "attn_qkv", "output"],
    convert,
    ..Family::PLAIN
};

/// The dense Qwen3 models, which normalise each head of Q and K.
pub(super) const QWEN3: Family = Family {
    name: "qwen3",
    classes: &["Qwen3ForCausalLM", "Qwen3Model"],
    defaults: &[(
        "qwen3",
        r#"{"hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32, "head_dim": 128,
        "num_attention_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}"#,
    )],
    global_scales: true,
    qk_norm: true,
    reranker: Some(PromptedReranker {
        name: "Qwen3-Reranker",
        answers: ["yes", "no"],
        template: RERANKER_PROMPT,
    }),
    convert,
    ..Family::PLAIN
};

/// The Qwen3 models that have routed experts in every layer.
pub(super) const QWEN3_MOE: Family = Family {
    name: "qwen3moe",
    classes: &["Qwen3MoeForCausalLM"],
    defaults: &[(
        "qwen3_moe",
        r#"{"hidden_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 32,
        "num_key_value_heads": 4, "max_position_embeddings": 32768, "sliding_window": 4096, "moe_intermediate_size": 768,
        "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": false}"#,
    )],
    reranker: None,
    convert: convert_experts,
    ..QWEN3
};

/// Limits the context to the sliding window if any layer uses one, because llama.cpp does not apply it.
fn convert(config: &Config, keys: &mut KeyWriter) -> Result<(), String> {
    let has_sliding_layers = match config.optional::<Vec<String>>("layer_types")? {
        Some(layer_types) => layer_types.iter().any(|layer_type| layer_type != "full_attention"),
        None => {
            // Despite its name, this setting counts the leading layers that have no window.
            let full_attention_layers: u32 = config.optional("max_window_layers")?.unwrap_or(0);
            full_attention_layers < config.required("num_hidden_layers")?
        }
    };
    if has_sliding_layers && config.is_true("use_sliding_window")? {
        config.limit_context_to_window(keys)?;
    }
    Ok(())
}

/// Refuses dense layers and unnormalised expert weights, and limits the context to any sliding window.
fn convert_experts(config: &Config, keys: &mut KeyWriter) -> Result<(), String> {
    config.ensure_value("norm_topk_prob", true)?;
    config.ensure_value("decoder_sparse_step", 1)?;
    config.ensure_value("mlp_only_layers", Vec::<u32>::new())?;
    // Unlike in the dense models, either all layers have the window or none has.
    if config.is_true("use_sliding_window")? {
        config.limit_context_to_window(keys)?;
    }
    Ok(())
}
