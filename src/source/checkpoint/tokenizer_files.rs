//! Finds the files that describe a model's tokenizer, and reads its settings and chat templates from them.
//!
//! transformers has spread these over different files in different versions, and an adapter's folder may override its
//! base model's. The rest of the conversion asks [`TokenizerFiles`], and need not know which folder or file an answer
//! is from.

use std::collections::BTreeMap;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json, json};

use crate::arch::Config;
use crate::common::error::{Error, Result};
use crate::source::folder::Folder;

pub(super) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(super) const GENERATION_CONFIG: &str = "generation_config.json";
pub(super) const TOKENIZER_JSON: &str = "tokenizer.json";
pub(super) const SENTENCEPIECE_MODEL: &str = "tokenizer.model";
pub(super) const VOCAB_JSON: &str = "vocab.json";
/// The files that each hold a whole vocabulary.
const VOCABULARY_FILES: [&str; 3] = [TOKENIZER_JSON, SENTENCEPIECE_MODEL, VOCAB_JSON];

/// The subfolder that has a file `NAME.jinja` for each chat template but the default one.
const NAMED_TEMPLATES_FOLDER: &str = "additional_chat_templates/";
/// The name that transformers gives a model's main chat template.
pub(super) const DEFAULT_TEMPLATE_NAME: &str = "default";

/// One of a model's chat templates.
pub(super) struct NamedTemplate {
    /// [`DEFAULT_TEMPLATE_NAME`], or a name such as "tool_use".
    pub name: String,
    /// The template's Jinja source.
    pub text: String,
}

/// The places in which to look for a model's tokenizer.
pub(in crate::source) struct TokenizerFiles<'a> {
    /// The folders in order of precedence: those of any PEFT adapters, and then the base model's if it is a checkpoint.
    pub folders: &'a [&'a Folder<'a>],
    /// The base model's config.json, or a stand-in with its special token ids if it is a GGUF.
    pub config: &'a Config,
}

impl<'a> TokenizerFiles<'a> {
    /// Returns the first folder that has any of the files `names`.
    pub(super) fn first_folder_with(&self, names: &[&str]) -> Option<&'a Folder<'a>> {
        self.folders
            .iter()
            .copied()
            .find(|folder| names.iter().any(|name| folder.has(name)))
    }

    pub fn has_vocabulary(&self) -> bool {
        self.first_folder_with(&VOCABULARY_FILES).is_some()
    }

    /// Returns the first folder that has a vocabulary. It is an error if none has.
    pub(super) fn vocabulary_folder(&self) -> Result<&'a Folder<'a>> {
        if let Some(folder) = self.first_folder_with(&VOCABULARY_FILES) {
            return Ok(folder);
        }
        let path = match self.folders.last() {
            Some(folder) => &folder.given_path,
            None => Path::new("the adapter"),
        };
        Err(Error::file(
            path,
            "it has no tokenizer.json, tokenizer.model or vocab.json",
        ))
    }

    /// Parses the JSON file `name` from the first folder that has it.
    pub(super) fn read_json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        match self.first_folder_with(&[name]) {
            Some(folder) => folder.read_json(name),
            None => Ok(None),
        }
    }

    /// Reads the tokenizer's settings, in the form of tokenizer_config.json.
    ///
    /// As in transformers, the older special_tokens_map.json and added_tokens.json are merged in only if that file has
    /// no `added_tokens_decoder`.
    pub(super) fn read_settings(&self) -> Result<Json> {
        let tokenizer_files = [TOKENIZER_CONFIG, TOKENIZER_JSON, SENTENCEPIECE_MODEL, VOCAB_JSON];
        let Some(folder) = self.first_folder_with(&tokenizer_files) else {
            return Ok(Json::Null);
        };
        let mut settings: Map<String, Json> = self.read_json(TOKENIZER_CONFIG)?.unwrap_or_default();
        if !settings.contains_key("added_tokens_decoder") {
            let special_tokens: Map<String, Json> = folder.read_json("special_tokens_map.json")?.unwrap_or_default();
            settings.extend(special_tokens);

            let added_tokens: BTreeMap<String, u32> = folder.read_json("added_tokens.json")?.unwrap_or_default();
            let decoder = added_tokens
                .into_iter()
                .map(|(text, id)| (id.to_string(), json!({"content": text})))
                .collect();
            settings.insert("added_tokens_decoder".into(), decoder);
        }
        Ok(settings.into())
    }
}

/// Reads the chat templates of the first of `folders` that has any. In a folder, `.jinja` files take precedence over
/// JSON.
pub(super) fn read_chat_templates(folders: &[&Folder]) -> Result<Vec<NamedTemplate>> {
    for folder in folders {
        let mut templates = read_jinja_templates(folder)?;
        if templates.is_empty() {
            templates = read_json_templates(folder)?;
        }
        if !templates.is_empty() {
            return Ok(templates);
        }
    }
    Ok(Vec::new())
}

/// Returns the Jinja source of the default template among those that [`read_chat_templates`] finds.
pub(in crate::source) fn default_chat_template(folders: &[&Folder]) -> Result<Option<String>> {
    let mut templates = read_chat_templates(folders)?.into_iter();
    let default = templates.find(|template| template.name == DEFAULT_TEMPLATE_NAME);
    Ok(default.map(|template| template.text))
}

/// Reads chat_template.jinja, and the templates in [`NAMED_TEMPLATES_FOLDER`].
fn read_jinja_templates(folder: &Folder) -> Result<Vec<NamedTemplate>> {
    let mut templates = Vec::new();
    if let Some(text) = folder.read_text("chat_template.jinja")? {
        let name = DEFAULT_TEMPLATE_NAME.into();
        templates.push(NamedTemplate { name, text });
    }
    for file in folder.list_files(NAMED_TEMPLATES_FOLDER) {
        if let Some(name) = file[NAMED_TEMPLATES_FOLDER.len()..].strip_suffix(".jinja")
            && let Some(text) = folder.read_text(&file)?
        {
            let name = name.into();
            templates.push(NamedTemplate { name, text });
        }
    }
    Ok(templates)
}

/// Reads the setting `chat_template` from chat_template.json, or else from tokenizer_config.json. It is one template, a
/// list of objects with a `name` and a `template`, or an object that maps names to templates.
fn read_json_templates(folder: &Folder) -> Result<Vec<NamedTemplate>> {
    let settings: Json = match folder.read_json("chat_template.json")? {
        Some(settings) => settings,
        None => folder.read_json(TOKENIZER_CONFIG)?.unwrap_or_default(),
    };
    let mut templates = Vec::new();
    let mut add_template = |name: &str, template: &Json| {
        if let Some(text) = template.as_str() {
            templates.push(NamedTemplate {
                name: name.into(),
                text: text.into(),
            });
        }
    };
    match &settings["chat_template"] {
        Json::Array(entries) => {
            for entry in entries {
                if let Some(name) = entry["name"].as_str() {
                    add_template(name, &entry["template"]);
                }
            }
        }
        Json::Object(by_name) => {
            for (name, template) in by_name {
                add_template(name, template);
            }
        }
        template => add_template(DEFAULT_TEMPLATE_NAME, template),
    }
    Ok(templates)
}

/// Returns the text of a token in the settings, where it is a string or an object with that string as its `content`. An
/// empty text counts as no token.
pub(super) fn token_text(token: &Json) -> Option<&str> {
    let text = token.as_str().or(token["content"].as_str())?;
    if text.is_empty() { None } else { Some(text) }
}
