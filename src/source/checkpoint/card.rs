//! The model's name, licence and base model, from the header of its card.

use std::path::Path;

use serde::Deserialize;

use super::OneOrMany;
use crate::common::error::Result;
use crate::common::progress::Progress;
use crate::common::text;
use crate::gguf::{Metadata, Value, ValueType};
use crate::source::folder::Folder;

#[derive(Default, Deserialize)]
struct Card {
    model_name: Option<String>,
    license: Option<OneOrMany<String>>,
    license_name: Option<String>,
    license_link: Option<String>,
    base_model: Option<OneOrMany<String>>,
    tags: Option<OneOrMany<String>>,
    language: Option<OneOrMany<String>>,
}

fn read(folder: &Folder) -> Result<Card> {
    let Some(path) = folder.find("README.md")? else {
        return Ok(Card::default());
    };
    let readme = text::read(&path)?;
    let Some((header, _)) = readme.strip_prefix("---\n").and_then(|rest| rest.split_once("\n---")) else {
        return Ok(Card::default());
    };
    serde_yaml_ng::from_str(header).map_err(|error| crate::Error::file(&path, error.to_string()))
}

/// The name of the folder, or of the repository if the folder is a snapshot in the Hub's cache.
pub(in crate::source) fn name_from_path(given: &Path) -> String {
    if let Some(name) = crate::source::hub::Name::in_path(given) {
        return name.model().into();
    }
    let path = given.canonicalize().unwrap_or_else(|_| given.into());
    let names: Vec<_> = path.iter().rev().take(3).map(|part| part.to_string_lossy()).collect();
    match &names[..] {
        [_, snapshots, repository] if snapshots == "snapshots" => {
            repository.rsplit("--").next().unwrap_or_default().into()
        }
        _ => names.first().map_or("model", |name| name).into(),
    }
}

pub(super) fn describe(folder: &Folder, metadata: &mut Metadata, progress: &dyn Progress) {
    let card = read(folder).unwrap_or_else(|error| {
        progress.note(&format!("the model card is left out of the metadata: {error}"));
        Card::default()
    });
    metadata.set(
        "general.name",
        card.model_name.unwrap_or_else(|| name_from_path(&folder.given)),
    );
    let license = Some(OneOrMany::list(card.license).join(",")).filter(|license| !license.is_empty());
    for (key, text) in [
        ("license", license),
        ("license.name", card.license_name),
        ("license.link", card.license_link),
    ] {
        if let Some(text) = text {
            metadata.set(format!("general.{key}"), text);
        }
    }
    let bases = OneOrMany::list(card.base_model);
    if !bases.is_empty() {
        metadata.set("general.base_model.count", bases.len() as u32);
    }
    for (index, base) in bases.iter().enumerate() {
        let key = |field| format!("general.base_model.{index}.{field}");
        metadata.set(key("name"), base.rsplit('/').next().unwrap_or(base));
        if let [owner, _] = base.split('/').collect::<Vec<_>>()[..] {
            metadata.set(key("organization"), owner);
            metadata.set(key("repo_url"), format!("https://huggingface.co/{base}"));
        }
    }
    for (key, list) in [("general.tags", card.tags), ("general.languages", card.language)] {
        if list.is_some() {
            metadata.set(key, Value::array(ValueType::String, OneOrMany::list(list)));
        }
    }
}
