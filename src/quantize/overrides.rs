//! Parses the user's overrides for quantizing, in the syntax of llama-quantize's `--tensor-type` and `--override-kv`.
//!
//! A [`TypeRule`] sets the type of the tensors whose names match a pattern, and a [`KeyOverride`] sets a metadata
//! value.

use std::str::FromStr;

use regex::{Regex, RegexBuilder};

use crate::chat::checks;
use crate::common::diagnostic::{Diagnostic, diagnostic};
use crate::common::error::{Error, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::gguf::{TensorType, Value};
use crate::source::Source;

/// Parses the name of a tensor type that ggmill can write. For any other name, the error lists those types.
pub fn writable_type(name: &str) -> Result<TensorType> {
    if let Ok(ty) = name.parse::<TensorType>()
        && ty.encoder().is_some()
    {
        return Ok(ty);
    }
    let writable = TensorType::KNOWN.iter().filter(|ty| ty.encoder().is_some());
    let names: Vec<String> = writable.map(TensorType::to_string).collect();
    Err(Error::Request(format!(
        "ggmill cannot write tensors of type {name:?}; the types that it writes are {}",
        names.join(", ")
    )))
}

/// A type for the tensors whose names match a regular expression. It parses from `PATTERN=TYPE`, such as
/// `ffn_down=Q6_K`.
#[derive(Clone, Debug)]
pub struct TypeRule {
    /// The pattern, which may match anywhere in a tensor's name, and ignores case.
    pub(crate) pattern: Regex,
    pub(crate) ty: TensorType,
    /// The rule as the user wrote it.
    pub(crate) as_given: String,
}

impl TypeRule {
    /// Returns the name of the rule in messages and reports, which is the option followed by the user's text.
    pub(crate) fn name(&self) -> Diagnostic {
        diagnostic![Setting::TensorType, format!(" {}", self.as_given)]
    }
}

impl FromStr for TypeRule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (pattern, type_name) = match text.rsplit_once('=') {
            Some((pattern, type_name)) if !pattern.is_empty() => (pattern, type_name),
            _ => return Err(Error::Request("expected PATTERN=TYPE".into())),
        };
        let pattern = RegexBuilder::new(pattern)
            .case_insensitive(true)
            .build()
            .map_err(|error| Error::Request(error.to_string()))?;
        Ok(Self {
            pattern,
            ty: writable_type(type_name)?,
            as_given: text.into(),
        })
    }
}

/// A value for a metadata key. It parses from llama-quantize's `KEY=TYPE:VALUE`, where TYPE is int, float, bool or str.
#[derive(Clone, Debug)]
pub struct KeyOverride {
    pub(crate) key: String,
    pub(crate) value: Value,
}

impl FromStr for KeyOverride {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let malformed = || Error::Request("expected KEY=TYPE:VALUE, where TYPE is int, float, bool or str".into());
        let (key, typed_value) = text.split_once('=').ok_or_else(malformed)?;
        if key.is_empty() {
            return Err(malformed());
        }
        let (type_name, value_text) = typed_value.split_once(':').ok_or_else(malformed)?;
        let parsed = match type_name {
            "int" => parse_integer(value_text),
            "float" => value_text.parse().map(Value::F32).ok(),
            "bool" => value_text.parse().map(Value::Bool).ok(),
            "str" => Some(value_text.into()),
            _ => return Err(malformed()),
        };
        let Some(value) = parsed else {
            return Err(Error::Request(format!("{value_text:?} is not a 32-bit {type_name}")));
        };
        Ok(Self { key: key.into(), value })
    }
}

/// Parses an integer as a U32 value, or as an I32 value if it is negative.
fn parse_integer(text: &str) -> Option<Value> {
    if let Ok(unsigned) = text.parse() {
        return Some(Value::U32(unsigned));
    }
    text.parse().map(Value::I32).ok()
}

/// Refuses overrides that would break the tokenizer or the chat template of `source`, unless `force` is set.
pub(super) fn check_tokenizer_survives(
    source: &Source,
    overrides: &[KeyOverride],
    force: bool,
    progress: &dyn Progress,
) -> Result<()> {
    if !overrides.iter().any(|entry| entry.key.starts_with("tokenizer.")) {
        return Ok(());
    }
    let mut changed = source.metadata.clone();
    for entry in overrides {
        changed.set(&entry.key, entry.value.clone());
    }
    checks::check_change(&source.path, &source.metadata, &changed, force, progress)
}
