//! The changes that `ggmill edit` makes to GGUF metadata: setting a key, removing one, and copying a tokenizer.
//!
//! New values arrive as text from the command line, but GGUF values are typed, and llama.cpp rejects a key of the wrong
//! type. So most of this file decides which type a value gets. An existing key keeps its type and its position.

use serde_json::Value as Json;

use crate::common::diagnostic::diagnostic;
use crate::common::error::{Problem, Refusal};
use crate::common::setting::Setting;
use crate::common::text::unquoted;
use crate::gguf::{Metadata, Value, ValueType};
use crate::tokenizer::Kind;

/// Refuses the `split.*` keys, because changing them would make the shards of a model disagree.
fn check_editable(key: &str) -> Result<(), String> {
    if key.starts_with("split.") {
        Err(format!("{key} is set by `ggmill split` and `ggmill merge` only"))
    } else {
        Ok(())
    }
}

/// Returns the type of a well-known key whose value could be mistaken for another type. A version of `1.10` must be a
/// string, for example, and a RoPE scaling factor of `4` must be a float.
fn standard_type(key: &str) -> Option<ValueType> {
    /// A `general.*` key whose last component is one of these holds a string.
    const STRING_NAMES: &[&str] = &[
        "author",
        "basename",
        "description",
        "finetune",
        "name",
        "organization",
        "quantized_by",
        "size_label",
        "version",
    ];
    /// A key that ends in one of these holds an F32.
    const FLOAT_SUFFIXES: &[&str] = &[
        ".attn_factor",
        ".freq_base",
        ".freq_base_swa",
        ".min_p",
        ".scale",
        ".scaling.factor",
        ".temp",
        ".top_p",
        "_attn_factor",
        "_beta_fast",
        "_beta_slow",
        "_epsilon",
        "_scale",
        "_softcapping",
    ];
    if key.starts_with("general.")
        && key
            .rsplit_once('.')
            .is_some_and(|(_, last)| STRING_NAMES.contains(&last))
    {
        return Some(ValueType::String);
    }
    if FLOAT_SUFFIXES.iter().any(|suffix| key.ends_with(suffix)) {
        return Some(ValueType::F32);
    }
    None
}

/// Infers the type of a new key from the text of its value, or of its first element if it `is_array`.
fn infer_type(text: &str, is_array: bool) -> ValueType {
    /// The first of these types that can represent the text is chosen.
    const CANDIDATES: [ValueType; 5] = [
        ValueType::Bool,
        ValueType::U32,
        ValueType::I32,
        ValueType::U64,
        ValueType::F32,
    ];
    for ty in CANDIDATES {
        match ty.parse(text) {
            None => {}
            // Words such as `inf` and `nan` parse as floats, but are taken for strings.
            Some(Value::F32(number)) if !number.is_finite() => {}
            // llama.cpp's arrays of integers are signed.
            Some(_) if is_array && ty == ValueType::U32 => return ValueType::I32,
            Some(_) => return ty,
        }
    }
    ValueType::String
}

/// Parses a JSON list into the text of each element. Returns `None` if `text` is not a JSON list.
fn parse_json_list(text: &str) -> Option<Vec<String>> {
    let items: Vec<Json> = serde_json::from_str(text).ok()?;
    Some(items.iter().map(unquoted).collect())
}

/// Separates an explicit type, such as the `u16` of `u16:7`, from the text of the value. A prefix that is not the name
/// of a type is part of the value.
fn split_type_prefix(text: &str) -> (Option<ValueType>, &str) {
    if let Some((prefix, rest)) = text.split_once(':')
        && let Some(ty) = ValueType::from_short_name(prefix)
    {
        return (Some(ty), rest);
    }
    (None, text)
}

/// Sets `key` to the value in `text`, which may start with a type, as in `u16:7`. An array is written as a JSON list.
///
/// An existing key keeps its type, and an explicit type that differs from it is an error. A new key gets the explicit
/// type, or else the standard type for its name, or else a type that is inferred from the value.
pub(crate) fn set(metadata: &mut Metadata, key: &str, text: &str) -> Result<(), Problem> {
    check_editable(key)?;
    let (explicit_type, text) = split_type_prefix(text);
    // For an array, `known_type` is the type of its elements.
    let (known_type, is_array) = match metadata.get(key) {
        Some(Value::Array(array)) => (Some(array.element), true),
        Some(value) => (Some(value.value_type()), false),
        None => {
            let ty = explicit_type.or_else(|| standard_type(key));
            (ty, ty != Some(ValueType::String) && parse_json_list(text).is_some())
        }
    };
    let items = if is_array {
        parse_json_list(text).ok_or_else(|| format!("{key} is an array, so its value must be a JSON list"))?
    } else {
        vec![text.into()]
    };
    let ty = match known_type {
        Some(ty) => ty,
        None => infer_type(items.first().map_or("", String::as_str), is_array),
    };
    if explicit_type.is_some_and(|explicit_type| explicit_type != ty) {
        let message = diagnostic![
            format!("{key} is a {}; to change its type, give ", ty.name()),
            Setting::RemoveKey,
            format!(" {key} as well")
        ];
        return Err(Problem::Refused(Refusal::InvalidOptions, message));
    }

    let mut values = Vec::new();
    for item in &items {
        let value = ty
            .parse(item)
            .ok_or_else(|| format!("{key} is a {}, which {item:?} is not", ty.name()))?;
        values.push(value);
    }
    let value = if is_array {
        Value::array(ty, values)
    } else {
        values.remove(0)
    };
    metadata.replace(key, value);
    Ok(())
}

/// Removes `key`. It is an error if the key does not exist.
pub(crate) fn remove(metadata: &mut Metadata, key: &str) -> Result<(), String> {
    check_editable(key)?;
    if metadata.remove(key).is_none() {
        return Err(format!("it has no key {key} to remove"));
    }
    Ok(())
}

/// Replaces all `tokenizer.*` keys by those of `original`. Keys that both have keep their positions.
pub(crate) fn copy_tokenizer(metadata: &mut Metadata, original: &Metadata) -> Result<(), String> {
    const PREFIX: &str = "tokenizer.";
    check_same_vocabulary(metadata, original)?;
    let before = metadata.clone();
    for (key, _) in before.iter() {
        if key.starts_with(PREFIX) && original.get(key).is_none() {
            metadata.remove(key);
        }
    }
    for (key, value) in original.iter() {
        if key.starts_with(PREFIX) {
            metadata.replace(key, value.clone());
        }
    }
    Ok(())
}

/// Checks that two vocabularies have the same size, and the same text for each of the original's normal tokens. Other
/// tokens may differ, because converters name padding tokens differently, and fine-tunes rename special tokens.
fn check_same_vocabulary(metadata: &Metadata, original: &Metadata) -> Result<(), String> {
    const TOKENS_KEY: &str = "tokenizer.ggml.tokens";
    let tokens: Vec<String> = metadata.required(TOKENS_KEY)?;
    let original_tokens: Vec<String> = original.required(TOKENS_KEY)?;
    if tokens.len() != original_tokens.len() {
        return Err(format!(
            "it has {} tokens, and the original has {}",
            tokens.len(),
            original_tokens.len()
        ));
    }
    let token_types: Vec<u32> = original.optional("tokenizer.ggml.token_type")?.unwrap_or_default();
    for (id, (token, original_token)) in tokens.iter().zip(&original_tokens).enumerate() {
        let is_normal = token_types
            .get(id)
            .is_none_or(|&token_type| Kind::from_id(token_type) == Kind::Normal);
        if is_normal && token != original_token {
            return Err(format!(
                "token {id} is {token:?} here, and {original_token:?} in the original"
            ));
        }
    }
    Ok(())
}
