//! Explicit rules from the user: a type for the tensors that match a pattern, and a value for a key.

use std::str::FromStr;

use regex::{Regex, RegexBuilder};

use crate::common::diagnostic::{Diagnostic, diagnostic};
use crate::common::error::{Error, Result};
use crate::common::setting::Setting;
use crate::gguf::{TensorType, Value};

/// Parses the name of a tensor type that ggmill can write. The error lists those types.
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

/// A type for the tensors whose names match a regular expression. It parses from `PATTERN=TYPE`, such as `ffn_down=Q6_K`.
#[derive(Clone, Debug)]
pub struct TypeRule {
    pub(crate) pattern: Regex,
    pub(crate) ty: TensorType,
    as_given: String,
}

impl TypeRule {
    /// What messages and reports call the rule.
    pub(super) fn name(&self) -> Diagnostic {
        diagnostic![Setting::TensorType, format!(" {}", self.as_given)]
    }
}

impl FromStr for TypeRule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((pattern, ty)) = text.rsplit_once('=').filter(|(pattern, _)| !pattern.is_empty()) else {
            return Err(Error::Request("expected PATTERN=TYPE".into()));
        };
        let pattern = RegexBuilder::new(pattern).case_insensitive(true).build();
        Ok(Self {
            pattern: pattern.map_err(|error| Error::Request(error.to_string()))?,
            ty: writable_type(ty)?,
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
        let (key, typed) = text
            .split_once('=')
            .filter(|(key, _)| !key.is_empty())
            .ok_or_else(malformed)?;
        let (ty, value) = typed.split_once(':').ok_or_else(malformed)?;
        let parsed = match ty {
            "int" => value
                .parse()
                .map(Value::U32)
                .or_else(|_| value.parse().map(Value::I32))
                .ok(),
            "float" => value.parse().map(Value::F32).ok(),
            "bool" => value.parse().map(Value::Bool).ok(),
            "str" => Some(value.into()),
            _ => return Err(malformed()),
        };
        Ok(Self {
            key: key.into(),
            value: parsed.ok_or_else(|| Error::Request(format!("{value:?} is not a 32-bit {ty}")))?,
        })
    }
}
