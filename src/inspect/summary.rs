//! What a person wants to know about a model first.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Contents;
use crate::arch::{Hyperparameters, Keys};
use crate::chat::ChatTemplate;
use crate::engine::Session;
use crate::gguf::{FileType, Metadata, TypeShare, Value};

/// The memory that a model takes with a full context.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Memory {
    /// The tokens that the context holds.
    pub context: usize,
    /// The size of the key-value cache.
    pub kv_cache_bytes: u64,
    /// The size of the weights and the cache together.
    pub total_bytes: u64,
}

/// The main facts about a model. A member is `None` where the file does not say.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The value of `general.name`.
    pub name: Option<String>,
    /// The value of `general.architecture`.
    pub architecture: Option<String>,
    /// The type that the file is labelled with, such as `Q4_K_M`.
    pub file_type: Option<String>,
    /// The number of weights.
    pub parameters: u64,
    /// The number of weights that one token uses, in a model with experts.
    pub active_parameters: Option<u64>,
    /// The size of all tensors.
    pub tensor_bytes: u64,
    /// The mean size of a weight.
    pub bits_per_weight: f64,
    /// How much of the model each tensor type holds, largest first.
    pub types: Vec<TypeShare>,
    /// The number of layers.
    pub layers: Option<usize>,
    /// The context that the model was trained for.
    pub context_length: Option<usize>,
    /// The kind of tokenizer, such as `gpt2`.
    pub tokenizer: Option<String>,
    /// The name of its pre-tokenizer.
    pub pre_tokenizer: Option<String>,
    /// The number of tokens.
    pub vocabulary_size: Option<usize>,
    /// The text of the token in each key such as `tokenizer.ggml.eos_token_id`.
    pub special_tokens: BTreeMap<String, String>,
    /// Whether the model has a chat template.
    pub has_chat_template: bool,
    /// The memory to run it, which is known for the families that ggmill runs.
    pub memory: Option<Memory>,
    /// Whether any tensor has an interleaved type.
    pub repacked: bool,
    /// The number of files that could be read.
    pub shards: usize,
    /// Why the model is not whole, if it is not.
    pub incomplete: Vec<String>,
}

fn special_tokens(metadata: &Metadata) -> BTreeMap<String, String> {
    let Some(tokens) = metadata.tokens() else {
        return BTreeMap::new();
    };
    let with_text = |(key, id): (&str, &Value)| {
        let id = id
            .as_integer()
            .filter(|_| key.starts_with("tokenizer.") && key.ends_with("_token_id"))?;
        Some((key.into(), tokens.iter().nth(id.try_into().ok()?)?.to_string()))
    };
    metadata.iter().filter_map(with_text).collect()
}

impl Summary {
    pub(super) fn new(contents: &Contents, context: Option<usize>) -> Self {
        let metadata = &contents.first().metadata;
        let text = |key: &str| metadata.optional::<String>(key).ok().flatten();
        let number = |key: &str| Keys::new(metadata).ok()?.optional::<usize>(key).ok()?;
        let sized = contents
            .tensors()
            .map(|tensor| (tensor.ty, tensor.shape.iter().product(), tensor.byte_len));
        let types = TypeShare::tally(sized.clone());
        let (parameters, tensor_bytes) = TypeShare::totals(&types);

        let experts = contents
            .tensors()
            .zip(sized)
            .filter(|(tensor, _)| tensor.name.contains("_exps."))
            .map(|(_, sized)| sized);
        let (in_experts, _) = TypeShare::totals(&TypeShare::tally(experts));
        let active = number("expert_count")
            .zip(number("expert_used_count"))
            .filter(|&(count, used)| 0 < used && used <= count);
        let memory = Hyperparameters::read(metadata).ok().map(|hyperparameters| {
            let context = hyperparameters.context_for(context);
            let kv_cache_bytes = Session::bytes(&hyperparameters, context);
            Memory {
                context,
                kv_cache_bytes,
                total_bytes: tensor_bytes.saturating_add(kv_cache_bytes),
            }
        });
        Self {
            name: text("general.name"),
            architecture: text("general.architecture"),
            file_type: metadata
                .optional(FileType::KEY)
                .ok()
                .flatten()
                .and_then(FileType::name_of),
            parameters,
            active_parameters: active
                .map(|(count, used)| parameters - in_experts + in_experts / count as u64 * used as u64),
            tensor_bytes,
            bits_per_weight: 8.0 * tensor_bytes as f64 / parameters.max(1) as f64,
            types,
            layers: number("block_count"),
            context_length: number("context_length"),
            tokenizer: text("tokenizer.ggml.model"),
            pre_tokenizer: text("tokenizer.ggml.pre"),
            vocabulary_size: metadata.tokens().map(|tokens| tokens.len()),
            special_tokens: special_tokens(metadata),
            has_chat_template: metadata.get(ChatTemplate::KEY).is_some(),
            memory,
            repacked: contents.tensors().any(|tensor| tensor.ty.is_interleaved()),
            shards: contents.shards.len(),
            incomplete: contents.gaps.clone(),
        }
    }
}
