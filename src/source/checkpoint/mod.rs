//! A Hugging Face checkpoint, seen as the GGUF that it converts to.

mod added_tokens;
pub(super) mod arrange;
mod card;
pub(super) mod fp8;
pub(super) mod names;
mod pickle;
mod probe;
pub(super) mod roles;
mod safetensors;
mod sentencepiece;
mod token_table;
mod tokenizer_files;
mod tokenizer_json;
pub(crate) mod torch;
pub(super) mod vocabulary;
pub(super) mod weights;
pub(super) mod zip;

use serde::Deserialize;

use super::folder::Folder;
use super::{Source, Tensor};
use crate::arch::{Config, Hyperparameters, NewKeys};
use crate::common::error::{Error, InFile, Result};
use crate::common::progress::Progress;
use crate::gguf::Metadata;
pub(super) use card::name_from_path;

const CONFIG: &str = "config.json";

/// A checkpoint's files write a list of one as the item itself.
#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    pub fn list(items: Option<Self>) -> Vec<T> {
        match items {
            None => Vec::new(),
            Some(Self::One(item)) => vec![item],
            Some(Self::Many(items)) => items,
        }
    }
}

/// Whether the folder has a model of its own, as opposed to only an adapter for one.
pub(super) fn is_whole(folder: &Folder) -> bool {
    folder.has(CONFIG) && weights::any_in(folder)
}

/// The model without its vocabulary; its config; and the tensors of an adapter that was saved among its own.
pub(super) fn read(folder: &Folder, progress: &dyn Progress) -> Result<(Source, Config, Vec<Tensor>)> {
    let config_path = folder.path(CONFIG);
    let config: Config = folder
        .json(CONFIG)?
        .ok_or_else(|| Error::file(&folder.given, "not a checkpoint: it has no config.json"))?;
    let config = config.for_text().in_file(&config_path)?;
    let family = config.family().in_file(&config_path)?;
    let config = config.with_defaults(family).in_file(&config_path)?;
    let scale_block = fp8::scale_block(&config).in_file(&config_path)?;

    let mut metadata = Metadata::default();
    metadata.set("general.architecture", family.name);
    metadata.set("general.type", "model");
    card::describe(folder, &mut metadata, progress);
    let mut keys = NewKeys {
        metadata: &mut metadata,
        architecture: family.name,
        rope_tensors: Vec::new(),
        notes: Vec::new(),
    };
    config.write_keys(family, &mut keys).in_file(&config_path)?;
    let NewKeys {
        rope_tensors, notes, ..
    } = keys;
    notes
        .iter()
        .for_each(|note| progress.note(&format!("{}: {note}", config_path.display())));
    // The size of the vocabulary is not known yet, and no tensor's layout depends on it.
    let hyperparameters = Hyperparameters::with_vocabulary(&metadata, 1).in_file(&config_path)?;

    let named: Option<String> = config.optional("transformers_weights").in_file(&config_path)?;
    let stored = weights::read(folder, named.as_deref(), scale_block, progress)?;
    let left_out = names::left_out(&stored);
    let (unmerged, stored) = stored
        .into_iter()
        .partition(|tensor| names::belongs_to_adapter(&tensor.name));
    let mut mapped = names::map(family, stored)?;
    let tied = config.optional("tie_word_embeddings").in_file(&config_path)?;
    mapped.reconcile_output(tied, progress).in_file(&folder.given)?;
    let mut tensors = mapped.into_tensors(&hyperparameters)?;
    check_biases(&config, &tensors).in_file(&config_path)?;
    check_values(&config, &hyperparameters, &tensors).in_file(&config_path)?;
    let rope_tensors = rope_tensors.iter().map(|(stem, divisors)| {
        Tensor::from_values(
            &format!("{stem}.weight"),
            &[divisors.len()],
            divisors,
            config_path.as_path().into(),
        )
    });
    tensors.splice(..0, rope_tensors);
    let source = Source {
        left_out,
        is_checkpoint: true,
        ..Source::new(&folder.given, metadata, tensors, Vec::new())?
    };
    Ok((source, config, unmerged))
}

/// transformers follows the setting, and llama.cpp the tensors.
fn check_biases(config: &Config, tensors: &[Tensor]) -> Result<(), String> {
    // Qwen2 has biases whatever the setting says.
    if config.family()?.name == "qwen2" {
        return Ok(());
    }
    for (setting, part) in [("attention_bias", ".attn_"), ("mlp_bias", ".ffn_")] {
        let bias = tensors
            .iter()
            .find(|tensor| tensor.name.contains(part) && tensor.name.ends_with(".bias"));
        if let (Some(false), Some(bias)) = (config.switch(setting)?, bias) {
            return Err(format!(
                "{setting} is false, but the weights have {}; set it to true if the biases count",
                bias.name
            ));
        }
    }
    Ok(())
}

/// The same holds for whether keys serve as values.
fn check_values(config: &Config, hyperparameters: &Hyperparameters, tensors: &[Tensor]) -> Result<(), String> {
    let keys_are_values = config.optional("attention_k_eq_v")? == Some(true);
    for (index, layer) in hyperparameters.layers.iter().enumerate() {
        let has_choice = layer
            .attention()
            .is_some_and(|own| own.window.is_none() && own.cache_layer == index);
        let name = format!("blk.{index}.attn_v.weight");
        let has_values = || tensors.iter().any(|tensor| tensor.name == name);
        if hyperparameters.family.keys_as_values && has_choice && has_values() == keys_are_values {
            let verb = if keys_are_values { "have" } else { "lack" };
            return Err(format!(
                "attention_k_eq_v is {keys_are_values}, but the weights {verb} {name}"
            ));
        }
    }
    Ok(())
}
