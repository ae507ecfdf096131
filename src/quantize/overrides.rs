//! Explicit rules from the user: a type for the tensors that match a pattern, and a value for a key.

use std::str::FromStr;

use regex::Regex;

use crate::common::setting::Setting;
use crate::gguf::TensorType;
use crate::gguf::Value;

pub(crate) fn writable_type(name: &str) -> Result<TensorType, String> {
    let is_writable = |ty: &TensorType| ty.encoder().is_some();
    let found = name.parse().ok().filter(is_writable);
    found.ok_or_else(|| {
        let ours: Vec<_> = TensorType::KNOWN
            .iter()
            .filter(|ty| is_writable(ty))
            .map(TensorType::to_string)
            .collect();
        format!(
            "ggmill cannot write tensors of type {name:?}; the types that it writes are {}",
            ours.join(", ")
        )
    })
}

/// `PATTERN=TYPE`
#[derive(Clone, Debug)]
pub(crate) struct TypeRule {
    pub pattern: Regex,
    pub ty: TensorType,
    text: String,
}

impl std::fmt::Display for TypeRule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", Setting::TensorType, self.text)
    }
}

impl FromStr for TypeRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (pattern, ty) = text
            .rsplit_once('=')
            .filter(|(pattern, _)| !pattern.is_empty())
            .ok_or("expected PATTERN=TYPE")?;
        let pattern = regex::RegexBuilder::new(pattern)
            .case_insensitive(true)
            .build()
            .map_err(|error| error.to_string())?;
        Ok(Self {
            pattern,
            ty: writable_type(ty)?,
            text: text.into(),
        })
    }
}

/// `KEY=TYPE:VALUE`
#[derive(Clone, Debug)]
pub(crate) struct KeyOverride {
    pub key: String,
    pub value: Value,
}

impl FromStr for KeyOverride {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let form = "expected KEY=TYPE:VALUE, where TYPE is int, float, bool or str";
        let (key, typed) = text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or(form)?;
        let (ty, value) = typed.split_once(':').ok_or(form)?;
        let parsed = match ty {
            "int" => value
                .parse()
                .map(Value::U32)
                .or_else(|_| value.parse().map(Value::I32))
                .ok(),
            "float" => value.parse().map(Value::F32).ok(),
            "bool" => value.parse().map(Value::Bool).ok(),
            "str" => Some(value.into()),
            _ => return Err(form.into()),
        };
        Ok(Self {
            key: key.into(),
            value: parsed.ok_or_else(|| format!("{value:?} is not a 32-bit {ty}"))?,
        })
    }
}
