//! Writes the metadata that goes with a vocabulary: the special tokens, the chat templates and the defaults for
//! sampling.
//!
//! These come from tokenizer_config.json, generation_config.json and config.json. `vocabulary` calls [`write()`] once
//! the tokens themselves are in the metadata. The ids of the special tokens are worked out in `special_tokens`.

use serde_json::Value as Json;

use super::MODEL_CONFIG;
use super::special_tokens::{self, AddsBosEos, TokenIdSources};
use super::tokenizer_files::{
    DEFAULT_TEMPLATE_NAME, GENERATION_CONFIG, NamedTemplate, TokenizerFiles, read_chat_templates,
};
use crate::arch::Config;
use crate::chat::ChatTemplate;
use crate::common::error::{InFile, Result};
use crate::common::progress::Progress;
use crate::gguf::{Metadata, Value, ValueType};
use crate::tokenizer::{SUPPRESS_TOKENS_KEY, Token, Tokenizer, phi3};

/// The sampling settings that are floats, each with its name in generation_config.json and its key in GGUF.
const FLOAT_SAMPLING_SETTINGS: [(&str, &str); 4] = [
    ("top_p", "general.sampling.top_p"),
    ("min_p", "general.sampling.min_p"),
    ("temperature", "general.sampling.temp"),
    ("repetition_penalty", "general.sampling.penalty_repeat"),
];

/// Writes all these settings to `metadata`, and returns the tokenizer that it then describes, with the end tokens for
/// which GGUF has no key left.
///
/// `settings` is the content of tokenizer_config.json, and `adds_bos_eos` is what the tokenizer itself does, if that is
/// known. If the base model is a GGUF, its templates and sampling defaults stay unless `files` have their own.
pub(super) fn write(
    files: &TokenizerFiles,
    settings: &Json,
    adds_bos_eos: Option<AddsBosEos>,
    metadata: &mut Metadata,
    progress: &dyn Progress,
) -> Result<(Tokenizer, Vec<Token>)> {
    // This folder is only what error messages name.
    let folder = match files.first_folder_with(&[GENERATION_CONFIG]) {
        Some(folder) => folder,
        None => files.vocabulary_folder().unwrap_or(files.folders[0]),
    };
    let generation_config: Option<Config> = files.read_json(GENERATION_CONFIG)?;
    if let Some(generation_config) = &generation_config {
        remove_keys_with_prefix(metadata, "general.sampling.");
        metadata.remove(SUPPRESS_TOKENS_KEY);
        write_suppress_tokens(generation_config, metadata).in_file(&folder.path(GENERATION_CONFIG))?;
    } else {
        // transformers looks in config.json only if there is no generation_config.json.
        write_suppress_tokens(files.config, metadata).in_file(&folder.path(MODEL_CONFIG))?;
    }
    let generation_config = generation_config.unwrap_or_default();

    special_tokens::remove_ids(metadata);
    special_tokens::write_add_bos_eos(files.config, settings, adds_bos_eos, metadata, progress);
    write_chat_templates(read_chat_templates(files.folders)?, metadata);
    write_sampling_defaults(&generation_config, metadata).in_file(&folder.path(GENERATION_CONFIG))?;

    let mut tokenizer = Tokenizer::new(metadata).in_file(&folder.given_path)?;
    if let Some(name) = phi3::rename_if_mistaken_for_phi3(metadata, &tokenizer.vocabulary) {
        progress.note(&format!(
            "the model is named {name:?}, since llama.cpp would otherwise look for Phi-3's tokens, and fail"
        ));
    }
    let sources = TokenIdSources {
        appended_token: adds_bos_eos.and_then(|adds| adds.eos_id),
        tokenizer_config: settings,
        model_config: files.config,
        generation_config: &generation_config,
        folder,
    };
    let lost_end_tokens = special_tokens::write_ids(&sources, &mut tokenizer, metadata, progress)?;
    Ok((tokenizer, lost_end_tokens))
}

fn remove_keys_with_prefix(metadata: &mut Metadata, prefix: &str) {
    let keys: Vec<String> = metadata
        .iter()
        .filter(|(key, _)| key.starts_with(prefix))
        .map(|(key, _)| key.to_owned())
        .collect();
    for key in keys {
        metadata.remove(&key);
    }
}

/// Copies `suppress_tokens` from `config`. llama.cpp takes the ids only as I32, and those outside the vocabulary are
/// dropped, since they mean nothing.
fn write_suppress_tokens(config: &Config, metadata: &mut Metadata) -> Result<(), String> {
    let mut ids: Vec<i32> = config.optional("suppress_tokens")?.unwrap_or_default();
    let vocabulary_size = metadata.tokens().map_or(0, |tokens| tokens.len());
    ids.retain(|&id| usize::try_from(id).is_ok_and(|id| id < vocabulary_size));
    if !ids.is_empty() {
        metadata.set(SUPPRESS_TOKENS_KEY, Value::array(ValueType::I32, ids));
    }
    Ok(())
}

/// Replaces all chat templates in `metadata` by `templates`, unless that is empty. The default one goes in
/// `tokenizer.chat_template`, and each other in `tokenizer.chat_template.NAME`.
fn write_chat_templates(templates: Vec<NamedTemplate>, metadata: &mut Metadata) {
    if templates.is_empty() {
        return;
    }
    remove_keys_with_prefix(metadata, ChatTemplate::KEY);
    let mut other_names = Vec::new();
    for NamedTemplate { name, text } in templates {
        if name == DEFAULT_TEMPLATE_NAME {
            metadata.set(ChatTemplate::KEY, text);
        } else {
            let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
            metadata.set(format!("{}.{name}", ChatTemplate::KEY), text);
            other_names.push(name);
        }
    }
    if !other_names.is_empty() {
        metadata.set("tokenizer.chat_templates", Value::array(ValueType::String, other_names));
    }
}

/// Copies the sampling settings of generation_config.json to the `general.sampling.*` keys.
fn write_sampling_defaults(generation_config: &Config, metadata: &mut Metadata) -> Result<(), String> {
    // Some files write `top_k` as a float, such as 50.0.
    if let Some(top_k) = generation_config.optional::<f64>("top_k")? {
        metadata.set("general.sampling.top_k", top_k as i32);
    }
    for (setting, key) in FLOAT_SAMPLING_SETTINGS {
        if let Some(value) = generation_config.optional::<f32>(setting)? {
            metadata.set(key, value);
        }
    }
    Ok(())
}
