//! The files that describe a tokenizer, and the settings that they spread among themselves.

use serde_json::Value as Json;

use crate::arch::Config;
use crate::common::error::{Error, Result};
use crate::source::folder::Folder;

pub(super) const SETTINGS: &str = "tokenizer_config.json";
const VOCABULARIES: [&str; 3] = ["tokenizer.json", "tokenizer.model", "vocab.json"];

/// The folders of any adapters, and then that of the base if it is a checkpoint.
pub(in crate::source) struct Files<'a> {
    pub folders: &'a [&'a Folder<'a>],
    pub config: &'a Config,
}

impl<'a> Files<'a> {
    /// The first folder that has any of `names`.
    pub(super) fn with_any(&self, names: &[&str]) -> Option<&'a Folder<'a>> {
        self.folders
            .iter()
            .copied()
            .find(|folder| names.iter().any(|name| folder.has(name)))
    }

    pub fn has_vocabulary(&self) -> bool {
        self.with_any(&VOCABULARIES).is_some()
    }

    pub(super) fn vocabulary_folder(&self) -> Result<&'a Folder<'a>> {
        let path = self
            .folders
            .last()
            .map_or("the adapter".as_ref(), |folder| &*folder.given);
        self.with_any(&VOCABULARIES)
            .ok_or_else(|| Error::file(path, "it has no tokenizer.json, tokenizer.model or vocab.json"))
    }

    pub(super) fn json<T: serde::de::DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.with_any(&[name]).map_or(Ok(None), |folder| folder.json(name))
    }

    /// tokenizer_config.json. As in transformers, the older files count only if it has no list of added tokens.
    pub(super) fn settings(&self) -> Result<Json> {
        let Some(folder) = self.with_any(&[&[SETTINGS][..], &VOCABULARIES].concat()) else {
            return Ok(Json::Null);
        };
        let mut settings: serde_json::Map<String, Json> = self.json(SETTINGS)?.unwrap_or_default();
        if !settings.contains_key("added_tokens_decoder") {
            settings.extend(
                folder
                    .json::<serde_json::Map<_, _>>("special_tokens_map.json")?
                    .unwrap_or_default(),
            );
            let listed: std::collections::BTreeMap<String, u32> = folder.json("added_tokens.json")?.unwrap_or_default();
            let listed = listed
                .into_iter()
                .map(|(text, id)| (id.to_string(), serde_json::json!({"content": text})));
            settings.insert("added_tokens_decoder".into(), listed.collect());
        }
        Ok(settings.into())
    }

    /// The template that has no name, as "default", and any others.
    pub(super) fn chat_templates(&self) -> Result<Vec<(String, String)>> {
        const NAMED: &str = "additional_chat_templates/";
        for folder in self.folders {
            let mut templates = Vec::from_iter(
                folder
                    .text("chat_template.jinja")?
                    .map(|text| ("default".to_owned(), text)),
            );
            for file in folder.names_in(NAMED) {
                if let Some(name) = file[NAMED.len()..].strip_suffix(".jinja") {
                    templates.extend(folder.text(&file)?.map(|text| (name.to_owned(), text)));
                }
            }
            if templates.is_empty() {
                let holder: Option<Json> = folder
                    .json("chat_template.json")?
                    .map_or_else(|| folder.json(SETTINGS), |own| Ok(Some(own)))?;
                templates = templates_in(&holder.unwrap_or_default()["chat_template"]);
            }
            if !templates.is_empty() {
                return Ok(templates);
            }
        }
        Ok(Vec::new())
    }
}

fn templates_in(setting: &Json) -> Vec<(String, String)> {
    let entry = |name: Option<&str>, template: &Json| Some((name?.to_owned(), template.as_str()?.to_owned()));
    match setting {
        Json::Array(list) => list
            .iter()
            .filter_map(|named| entry(named["name"].as_str(), &named["template"]))
            .collect(),
        Json::Object(map) => map
            .iter()
            .filter_map(|(name, template)| entry(Some(name), template))
            .collect(),
        only => entry(Some("default"), only).into_iter().collect(),
    }
}

/// A token in the settings is its text, or an object with that as `content`.
pub(super) fn token_text(token: &Json) -> Option<&str> {
    token
        .as_str()
        .or(token["content"].as_str())
        .filter(|text| !text.is_empty())
}
