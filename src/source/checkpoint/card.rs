//! The model's name, licence and base model, from the header of its card.

use std::path::Path;

use serde::Deserialize;
use serde::de::{self, Deserializer, SeqAccess, Visitor};

use crate::common::error::{Error, Result};
use crate::common::progress::Progress;
use crate::common::text;
use crate::gguf::{Metadata, Value, ValueType};
use crate::source::folder::Folder;

const MAX_HEADER: usize = 256 << 10;

/// A list of strings, or a single one. Aliases let YAML repeat a long string without end, so the total is bounded.
#[derive(Default)]
struct Strings(Vec<String>);

impl<'de> Deserialize<'de> for Strings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Strings {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a string or a list of strings")
    }

    fn visit_str<E>(self, only: &str) -> Result<Self, E> {
        Ok(Self(vec![only.into()]))
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        let mut bytes = 0;
        while let Some(item) = items.next_element::<String>()? {
            bytes += item.len();
            if bytes > MAX_HEADER {
                return Err(de::Error::custom(too_large()));
            }
            self.0.push(item);
        }
        Ok(self)
    }
}

fn too_large() -> String {
    format!(
        "its header is larger than the limit of {}",
        text::size(MAX_HEADER as u64)
    )
}

#[derive(Default, Deserialize)]
struct Card {
    model_name: Option<String>,
    license: Option<Strings>,
    license_name: Option<String>,
    license_link: Option<String>,
    base_model: Option<Strings>,
    tags: Option<Strings>,
    language: Option<Strings>,
}

fn read(folder: &Folder) -> Result<Card> {
    let Some(path) = folder.find("README.md")? else {
        return Ok(Card::default());
    };
    let readme = text::read(&path)?;
    let Some((header, _)) = readme.strip_prefix("---\n").and_then(|rest| rest.split_once("\n---")) else {
        return Ok(Card::default());
    };
    if header.len() > MAX_HEADER {
        return Err(Error::file(&path, too_large()));
    }
    serde_yaml_ng::from_str(header).map_err(|error| Error::file(&path, error.to_string()))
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
    let license = Some(card.license.unwrap_or_default().0.join(",")).filter(|license| !license.is_empty());
    for (key, text) in [
        ("license", license),
        ("license.name", card.license_name),
        ("license.link", card.license_link),
    ] {
        if let Some(text) = text {
            metadata.set(format!("general.{key}"), text);
        }
    }
    let bases = card.base_model.unwrap_or_default().0;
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
        if let Some(Strings(list)) = list {
            metadata.set(key, Value::array(ValueType::String, list));
        }
    }
}
