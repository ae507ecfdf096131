//! Fills in the `general.*` metadata of a converted checkpoint from its model card.
//!
//! The card is README.md, whose YAML front matter gives the model's name, licence, base models, tags and languages. A
//! card that cannot be read causes a note and not an error, since the model works without it.

use std::path::Path;

use serde::Deserialize;
use serde::de::{self, Deserializer, SeqAccess, Visitor};

use crate::common::error::{Error, Result};
use crate::common::progress::Progress;
use crate::common::text;
use crate::gguf::{Metadata, Value, ValueType};
use crate::source::folder::Folder;
use crate::source::hub::HubName;

/// The limit on the size of the front matter, and on the total size of any list in it.
const MAX_FRONT_MATTER_BYTES: usize = 256 << 10;

/// The members of the front matter that GGUF has keys for.
#[derive(Default, Deserialize)]
struct Card {
    model_name: Option<String>,
    license: Option<StringList>,
    license_name: Option<String>,
    license_link: Option<String>,
    base_model: Option<StringList>,
    tags: Option<StringList>,
    language: Option<StringList>,
}

/// Sets the `general.*` keys from the model card in `folder`. `general.name` is set even if there is no card.
pub(super) fn write_metadata(folder: &Folder, metadata: &mut Metadata, progress: &dyn Progress) {
    let card = match read_card(folder) {
        Ok(card) => card,
        Err(error) => {
            progress.note(&format!("the model card is left out of the metadata: {error}"));
            Card::default()
        }
    };
    let name = card.model_name.unwrap_or_else(|| name_from_path(&folder.given_path));
    metadata.set("general.name", name);

    let license = card.license.unwrap_or_default().0.join(",");
    if !license.is_empty() {
        metadata.set("general.license", license);
    }
    if let Some(license_name) = card.license_name {
        metadata.set("general.license.name", license_name);
    }
    if let Some(license_link) = card.license_link {
        metadata.set("general.license.link", license_link);
    }
    write_base_models(&card.base_model.unwrap_or_default().0, metadata);
    if let Some(StringList(tags)) = card.tags {
        metadata.set("general.tags", Value::array(ValueType::String, tags));
    }
    if let Some(StringList(languages)) = card.language {
        metadata.set("general.languages", Value::array(ValueType::String, languages));
    }
}

/// Sets the `general.base_model.*` keys. A base of the form `owner/name` is taken for a repository on the Hub.
fn write_base_models(base_models: &[String], metadata: &mut Metadata) {
    if base_models.is_empty() {
        return;
    }
    metadata.set("general.base_model.count", base_models.len() as u32);
    for (index, base) in base_models.iter().enumerate() {
        let key = |field| format!("general.base_model.{index}.{field}");
        metadata.set(key("name"), base.rsplit('/').next().unwrap_or(base));
        if let Some((owner, name)) = base.split_once('/')
            && !name.contains('/')
        {
            metadata.set(key("organization"), owner);
            metadata.set(key("repo_url"), format!("https://huggingface.co/{base}"));
        }
    }
}

/// Parses the front matter of README.md. If there is no such file, or it has no front matter, the card is empty.
fn read_card(folder: &Folder) -> Result<Card> {
    let Some(path) = folder.small_file("README.md")? else {
        return Ok(Card::default());
    };
    let readme = text::read(&path)?;
    let Some((front_matter, _)) = readme.strip_prefix("---\n").and_then(|rest| rest.split_once("\n---")) else {
        return Ok(Card::default());
    };
    if front_matter.len() > MAX_FRONT_MATTER_BYTES {
        return Err(Error::file(&path, too_large_message()));
    }
    serde_yaml_ng::from_str(front_matter).map_err(|error| Error::file(&path, error.to_string()))
}

/// Derives a model's name from the path or Hub name that it was opened by. This is the name of the folder, or that of
/// the repository for a Hub name or a snapshot in the Hub's cache.
pub(in crate::source) fn name_from_path(given_path: &Path) -> String {
    if let Some(name) = HubName::from_path(given_path) {
        return name.model_name().into();
    }
    let path = given_path.canonicalize().unwrap_or_else(|_| given_path.into());
    let components: Vec<_> = path.iter().map(|component| component.to_string_lossy()).collect();
    match &components[..] {
        // A snapshot's path ends in `models--OWNER--NAME/snapshots/COMMIT`.
        [.., repository, parent, _commit] if parent == "snapshots" => {
            repository.rsplit("--").next().unwrap_or_default().into()
        }
        [.., folder_name] => folder_name.to_string(),
        [] => "model".into(),
    }
}

fn too_large_message() -> String {
    format!(
        "its header is larger than the limit of {}",
        text::size(MAX_FRONT_MATTER_BYTES as u64)
    )
}

/// A YAML value that is a list of strings or a single string.
///
/// It has a deserializer of its own to bound its total size, since YAML's aliases let a small file repeat a long string
/// very many times.
#[derive(Default)]
struct StringList(Vec<String>);

impl<'de> Deserialize<'de> for StringList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(StringListVisitor)
    }
}

struct StringListVisitor;

impl<'de> Visitor<'de> for StringListVisitor {
    type Value = StringList;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a string or a list of strings")
    }

    fn visit_str<E>(self, item: &str) -> Result<StringList, E> {
        Ok(StringList(vec![item.into()]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<StringList, A::Error> {
        let mut items = Vec::new();
        let mut total_bytes = 0;
        while let Some(item) = sequence.next_element::<String>()? {
            total_bytes += item.len();
            if total_bytes > MAX_FRONT_MATTER_BYTES {
                return Err(de::Error::custom(too_large_message()));
            }
            items.push(item);
        }
        Ok(StringList(items))
    }
}
