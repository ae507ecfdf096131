//! The overview at the top of `ggmill inspect`: a model's size, quantization, tokenizer and memory needs.
//!
//! It is computed from the headers alone and never fails, so a key that is missing or has the wrong type is left out.
//!
//! A session holds one sequence's tokens and its states, which are each layer's KV cache or recurrent state.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{ModelHeaders, ProjectorSummary};
use crate::arch::{Hyperparameters, Keys, Pooling};
use crate::chat::ChatTemplate;
use crate::engine::Session;
use crate::gguf::{FileType, Metadata, TensorInfo, TypeShare};

/// The memory that a model needs when its context is full.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Memory {
    /// The context length, in tokens, that the sizes are computed for.
    pub context: usize,
    /// The size of the KV cache, together with the state of any recurrent layers.
    pub kv_cache_bytes: u64,
    /// The size of the weights and the KV cache together.
    pub total_bytes: u64,
}

/// The main facts about a model. A field is `None` if the file does not give its value.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The value of `general.name`.
    pub name: Option<String>,
    /// The value of `general.architecture`.
    pub architecture: Option<String>,
    /// The quantization type that `general.file_type` declares, such as `Q4_K_M`.
    pub file_type: Option<String>,
    /// The number of weights in all tensors.
    pub parameters: u64,
    /// The number of weights that one token uses, if this is a mixture-of-experts model.
    pub active_parameters: Option<u64>,
    /// The size of all tensor data.
    pub tensor_bytes: u64,
    /// The average number of bits that a weight takes, including the scales of its block.
    pub bits_per_weight: f64,
    /// How much of the model each tensor type holds, largest first.
    pub types: Vec<TypeShare>,
    /// What the file takes and gives, if it is a projector.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub projector: Option<ProjectorSummary>,
    /// How the model makes one vector of a text, if it is an embedding model or a reranker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pooling: Option<Pooling>,
    /// How many of the layers are for multi-token prediction.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mtp_layers: Option<usize>,
    /// The number of layers.
    pub layers: Option<usize>,
    /// The context length, in tokens, that the model was trained for.
    pub context_length: Option<usize>,
    /// The kind of tokenizer, such as `gpt2`.
    pub tokenizer: Option<String>,
    /// The name of the pre-tokenizer, which splits text before BPE is applied.
    pub pre_tokenizer: Option<String>,
    /// The number of tokens in the vocabulary.
    pub vocabulary_size: Option<usize>,
    /// The text of each special token, by the key that holds its id, such as `tokenizer.ggml.eos_token_id`.
    pub special_tokens: BTreeMap<String, String>,
    /// Whether the model has a chat template.
    pub has_chat_template: bool,
    /// The memory needed to run the model. It is known only for the architectures that ggmill runs.
    pub memory: Option<Memory>,
    /// Whether any tensor has an interleaved type, such as `Q4_0_4_8`.
    pub repacked: bool,
    /// The number of the model's files that could be read.
    pub shards: usize,
    /// One message for each file that is missing, unreadable or truncated. It is empty if the model is complete.
    pub incomplete: Vec<String>,
}

impl Summary {
    /// Summarizes a model. `context` is the context length for the memory estimate, as in `InspectOptions::context`.
    pub(super) fn new(headers: &ModelHeaders, context: Option<usize>) -> Self {
        let metadata = &headers.first().metadata;
        let string = |key: &str| metadata.optional::<String>(key).ok().flatten();
        let file_type_id = metadata.optional(FileType::KEY).ok().flatten();
        let types = type_shares(headers.tensors());
        let (parameters, tensor_bytes) = TypeShare::totals(&types);
        Self {
            name: string("general.name"),
            architecture: string("general.architecture"),
            file_type: file_type_id.and_then(FileType::name_of),
            parameters,
            active_parameters: active_parameters(headers, parameters),
            tensor_bytes,
            bits_per_weight: 8.0 * tensor_bytes as f64 / parameters.max(1) as f64,
            types,
            projector: ProjectorSummary::new(headers),
            pooling: Pooling::of(metadata),
            mtp_layers: hyperparameter(metadata, "nextn_predict_layers"),
            layers: hyperparameter(metadata, "block_count"),
            context_length: hyperparameter(metadata, "context_length"),
            tokenizer: string("tokenizer.ggml.model"),
            pre_tokenizer: string("tokenizer.ggml.pre"),
            vocabulary_size: metadata.tokens().map(|tokens| tokens.len()),
            special_tokens: special_tokens(metadata),
            has_chat_template: metadata.get(ChatTemplate::KEY).is_some(),
            memory: estimate_memory(metadata, tensor_bytes, context),
            repacked: headers.tensors().any(|tensor| tensor.ty.is_interleaved()),
            shards: headers.shards.len(),
            incomplete: headers.shard_errors.clone(),
        }
    }
}

/// Reads the integer key `<architecture>.<key>`, such as `llama.block_count`.
fn hyperparameter(metadata: &Metadata, key: &str) -> Option<usize> {
    Keys::new(metadata).ok()?.optional(key).ok()?
}

/// Adds up the weights and the bytes of `tensors` for each tensor type.
fn type_shares<'a>(tensors: impl Iterator<Item = &'a TensorInfo>) -> Vec<TypeShare> {
    TypeShare::tally(tensors.map(|tensor| (tensor.ty, tensor.shape.iter().product(), tensor.byte_len)))
}

/// Counts the weights that one token uses in a mixture-of-experts model that has `parameters` weights in all: those
/// outside the routed experts, and those of as many experts as the router selects. Returns `None` for a dense model.
fn active_parameters(headers: &ModelHeaders, parameters: u64) -> Option<u64> {
    let metadata = &headers.first().metadata;
    let expert_count = hyperparameter(metadata, "expert_count")? as u64;
    let used_count = hyperparameter(metadata, "expert_used_count")? as u64;
    if used_count == 0 || used_count > expert_count {
        return None;
    }
    let expert_tensors = headers.tensors().filter(|tensor| tensor.name.contains("_exps."));
    let (expert_parameters, _bytes) = TypeShare::totals(&type_shares(expert_tensors));
    Some(parameters - expert_parameters + expert_parameters / expert_count * used_count)
}

/// Estimates the memory for running the model. Returns `None` if ggmill cannot read the model's hyperparameters.
fn estimate_memory(metadata: &Metadata, tensor_bytes: u64, context: Option<usize>) -> Option<Memory> {
    let hyperparameters = Hyperparameters::read(metadata).ok()?;
    let context = hyperparameters.context_for(context);
    let kv_cache_bytes = Session::bytes(&hyperparameters, context);
    Some(Memory {
        context,
        kv_cache_bytes,
        total_bytes: tensor_bytes.saturating_add(kv_cache_bytes),
    })
}

/// Maps each `tokenizer.*_token_id` key to the text of its token. Ids that are not in the vocabulary are skipped.
fn special_tokens(metadata: &Metadata) -> BTreeMap<String, String> {
    let mut texts = BTreeMap::new();
    let Some(tokens) = metadata.tokens() else {
        return texts;
    };
    for (key, value) in metadata.iter() {
        if key.starts_with("tokenizer.")
            && key.ends_with("_token_id")
            && let Some(id) = value.as_integer()
            && let Ok(id) = usize::try_from(id)
            && let Some(token) = tokens.iter().nth(id)
        {
            texts.insert(key.to_owned(), token.to_string());
        }
    }
    texts
}
