//! Where a chat template comes from that takes the place of a model's own.

use std::path::PathBuf;

use super::ChatTemplate;
use super::formats::FORMATS;
use crate::common::error::{Error, Result};

/// A chat template to use in place of the model's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TemplateSource {
    /// A Jinja file, or a JSON file such as `tokenizer_config.json`.
    File(PathBuf),
    /// One of [`TemplateSource::built_in_names`]. These know no tools, thoughts or default system message.
    BuiltIn(String),
}

impl TemplateSource {
    /// The names of the built-in templates, such as `chatml`.
    pub fn built_in_names() -> Vec<&'static str> {
        FORMATS.iter().map(|format| format.name).collect()
    }

    /// The template's Jinja text.
    pub(crate) fn read(&self) -> Result<String> {
        match self {
            Self::File(path) => ChatTemplate::read(path),
            Self::BuiltIn(name) => match FORMATS.iter().find(|format| format.name == name) {
                Some(format) => Ok(format.source()),
                None => Err(Error::Request(format!(
                    "there is no built-in template {name:?}; there are {}",
                    Self::built_in_names().join(", ")
                ))),
            },
        }
    }
}
