//! A Hugging Face checkpoint, seen as the GGUF that it converts to.

mod card;
pub(super) mod fp8;
mod names;
mod probe;
mod roles;
mod sentencepiece;
mod tokenizer_json;
mod vocabulary;
mod weights;

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Source, Tensor};
use crate::arch::{Config, Hyperparameters, NewKeys};
use crate::common::error::{Error, InFile, Result};
use crate::common::progress::Progress;
use crate::common::text;
use crate::gguf::Metadata;

/// Far above real files: the largest tokenizers have about 35 MB.
const MAX_TEXT_FILE: u64 = 256 << 20;

const TEXT_FILES: &[&str] = &[
    "README.md",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
];

/// Whether conversion may read a file of this name.
pub(super) fn reads(name: &str) -> bool {
    TEXT_FILES.contains(&name) || (name.starts_with("model") && name.ends_with(".safetensors") && !name.contains('/'))
}

/// A checkpoint's files write a list of one as the item itself.
#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    fn list(items: Option<Self>) -> Vec<T> {
        match items {
            None => Vec::new(),
            Some(Self::One(item)) => vec![item],
            Some(Self::Many(items)) => items,
        }
    }
}

#[derive(Clone, Copy)]
struct Folder<'a>(&'a Path);

impl Folder<'_> {
    fn path(self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// The path of one of [`TEXT_FILES`], if it is there.
    fn find(self, name: &str) -> Result<Option<PathBuf>> {
        debug_assert!(reads(name));
        let path = self.path(name);
        match path.metadata() {
            Ok(file) if file.len() > MAX_TEXT_FILE => Err(Error::file(
                &path,
                format!("larger than the limit of {}", text::size(MAX_TEXT_FILE)),
            )),
            found => Ok(found.is_ok().then_some(path)),
        }
    }

    fn json<T: DeserializeOwned>(self, name: &str) -> Result<Option<T>> {
        self.find(name)?.map(|path| text::read_json(&path)).transpose()
    }
}

/// `given` is the folder or Hub name as the caller wrote it.
pub(super) fn open(
    folder: &Path,
    given: &Path,
    pre_tokenizer: Option<&str>,
    progress: &dyn Progress,
) -> Result<Source> {
    let folder = Folder(folder);
    let config_path = folder.path("config.json");
    let config: Config = folder
        .json("config.json")?
        .ok_or_else(|| Error::file(given, "not a checkpoint: it has no config.json"))?;
    let config = config.for_text().in_file(&config_path)?;
    let family = config.family().in_file(&config_path)?;
    let scale_block = fp8::scale_block(&config).in_file(&config_path)?;

    let mut metadata = Metadata::default();
    metadata.set("general.architecture", family.name);
    metadata.set("general.type", "model");
    card::describe(folder, given, &mut metadata, progress)?;
    let mut keys = NewKeys {
        metadata: &mut metadata,
        architecture: family.name,
        rope_divisors: None,
    };
    config.write_keys(family, &mut keys).in_file(&config_path)?;
    let rope_divisors = keys.rope_divisors;

    let (stored, mut files) = weights::read(folder, scale_block)?;
    let mut mapped = names::map(family, stored)?;
    let rows = mapped.embedding_rows().in_file(given)?;
    vocabulary::write(folder, &config, rows, pre_tokenizer, &mut metadata, progress)?;
    let hyperparameters = Hyperparameters::read(&metadata).in_file(&config_path)?;

    let tied = config.optional("tie_word_embeddings").in_file(&config_path)?;
    mapped.reconcile_output(tied, progress).in_file(given)?;
    let mut tensors = mapped.into_tensors(&hyperparameters)?;
    if let Some(divisors) = rope_divisors {
        tensors.insert(
            0,
            Tensor::from_values("rope_freqs.weight", &[divisors.len()], &divisors, config_path.into()),
        );
    }
    files.extend(
        TEXT_FILES
            .iter()
            .map(|name| folder.path(name))
            .filter(|path| path.exists()),
    );

    let source = Source {
        is_checkpoint: true,
        ..Source::new(given, metadata, tensors, files)?
    };
    match &hyperparameters.tensor_faults(source.shapes())[..] {
        [] => Ok(source),
        faults => Err(Error::file(given, text::some_of(faults))),
    }
}
