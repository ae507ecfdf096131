//! The public option that overrides a model's chat template, either with a file or with a built-in template.
//!
//! Generation and the server use the override for one run, and `edit` stores it in the GGUF.

use std::path::PathBuf;

use super::ChatTemplate;
use super::built_in::BUILT_IN_TEMPLATES;
use crate::common::error::{Error, Result};

/// A chat template to use in place of the model's own.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TemplateSource {
    /// The template is read from a Jinja file, or from a JSON file such as `tokenizer_config.json`.
    File(PathBuf),
    /// The template is the built-in one with this name, which must be among [`TemplateSource::built_in_names`].
    /// Built-in templates have no support for tools or reasoning, and no default system message.
    BuiltIn(String),
}

impl TemplateSource {
    /// Returns the names of the built-in templates, such as `chatml`.
    pub fn built_in_names() -> Vec<&'static str> {
        BUILT_IN_TEMPLATES.iter().map(|template| template.name).collect()
    }

    /// Returns the template's Jinja source.
    pub(crate) fn read(&self) -> Result<String> {
        match self {
            Self::File(path) => ChatTemplate::read_source(path),
            Self::BuiltIn(name) => match BUILT_IN_TEMPLATES.iter().find(|template| template.name == name) {
                Some(template) => Ok(template.to_jinja()),
                None => Err(Error::Request(format!(
                    "there is no built-in template {name:?}; there are {}",
                    Self::built_in_names().join(", ")
                ))),
            },
        }
    }
}
