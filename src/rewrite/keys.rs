//! Typed changes to metadata. A key that exists keeps its type and its place.

use serde_json::Value as Json;

use crate::common::diagnostic::diagnostic;
use crate::common::error::{Problem, Refusal};
use crate::common::setting::Setting;
use crate::gguf::{Metadata, Value, ValueType};
use crate::tokenizer::Kind;

/// Changing these would make the shards of a model disagree.
fn check_editable(key: &str) -> Result<(), String> {
    if key.starts_with("split.") {
        Err(format!("{key} is set by `ggmill split` and `ggmill merge` only"))
    } else {
        Ok(())
    }
}

/// The type of a well-known key whose value may look like one of another, such as a version of 1.10 or a factor of 4.
fn standard_type(key: &str) -> Option<ValueType> {
    const TEXTS: &[&str] = &[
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
    const FLOAT_ENDINGS: &[&str] = &[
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
    if key.starts_with("general.") && key.rsplit_once('.').is_some_and(|(_, last)| TEXTS.contains(&last)) {
        return Some(ValueType::String);
    }
    FLOAT_ENDINGS
        .iter()
        .any(|ending| key.ends_with(ending))
        .then_some(ValueType::F32)
}

/// The type that any other new key gets when none is named.
fn guess_type(text: &str) -> ValueType {
    let fits = |ty: &ValueType| {
        ty.parse(text)
            .is_some_and(|value| !matches!(value, Value::F32(number) if !number.is_finite()))
    };
    [
        ValueType::Bool,
        ValueType::U32,
        ValueType::I32,
        ValueType::U64,
        ValueType::F32,
    ]
    .into_iter()
    .find(fits)
    .unwrap_or(ValueType::String)
}

/// The elements of a JSON list, as text.
fn list(text: &str) -> Option<Vec<String>> {
    let items: Vec<Json> = serde_json::from_str(text).ok()?;
    Some(items.iter().map(crate::common::text::unquoted).collect())
}

/// `text` is the value, with an optional type in front, as in `u16:7`. An array is a JSON list.
pub(crate) fn set(metadata: &mut Metadata, key: &str, text: &str) -> Result<(), Problem> {
    check_editable(key)?;
    let named = text
        .split_once(':')
        .and_then(|(name, rest)| Some((ValueType::from_short_name(name)?, rest)));
    let (named, text) = named.map_or((None, text), |(ty, rest)| (Some(ty), rest));
    let wanted = named.or_else(|| standard_type(key));
    let (existing, is_array) = match metadata.get(key) {
        Some(Value::Array(array)) => (Some(array.element), true),
        Some(value) => (Some(value.value_type()), false),
        None => (None, wanted != Some(ValueType::String) && list(text).is_some()),
    };
    let items = if is_array {
        list(text).ok_or_else(|| format!("{key} is an array, so its value must be a JSON list"))?
    } else {
        vec![text.into()]
    };
    // llama.cpp's arrays of integers are signed.
    let guessed = || match guess_type(items.first().map_or("", String::as_str)) {
        ValueType::U32 if is_array => ValueType::I32,
        ty => ty,
    };
    let ty = existing.or(wanted).unwrap_or_else(guessed);
    if named.is_some_and(|named| named != ty) {
        let message = diagnostic![
            format!("{key} is a {}; to change its type, give ", ty.name()),
            Setting::RemoveKey,
            format!(" {key} as well")
        ];
        return Err(Problem::Refused(Refusal::InvalidOptions, message));
    }
    let parse = |item: &String| {
        ty.parse(item)
            .ok_or_else(|| format!("{key} is a {}, which {item:?} is not", ty.name()))
    };
    let mut values = items.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
    metadata.replace(
        key,
        if is_array {
            Value::array(ty, values)
        } else {
            values.remove(0)
        },
    );
    Ok(())
}

pub(crate) fn remove(metadata: &mut Metadata, key: &str) -> Result<(), String> {
    check_editable(key)?;
    metadata
        .remove(key)
        .map(drop)
        .ok_or_else(|| format!("it has no key {key} to remove"))
}

/// Replaces all of the tokenizer's keys by those of `original`, which must have the same plain tokens.
pub(crate) fn copy_tokenizer(metadata: &mut Metadata, original: &Metadata) -> Result<(), String> {
    const TOKENS: &str = "tokenizer.ggml.tokens";
    let own: Vec<String> = metadata.required(TOKENS)?;
    let theirs: Vec<String> = original.required(TOKENS)?;
    if own.len() != theirs.len() {
        return Err(format!(
            "it has {} tokens, and the original has {}",
            own.len(),
            theirs.len()
        ));
    }
    // Converters name padding differently, and fine-tunes rename special tokens.
    let kinds: Vec<u32> = original.optional("tokenizer.ggml.token_type")?.unwrap_or_default();
    let is_plain = |id: usize| kinds.get(id).is_none_or(|&kind| Kind::from_id(kind) == Kind::Normal);
    if let Some(id) = (0..own.len()).find(|&id| is_plain(id) && own[id] != theirs[id]) {
        return Err(format!(
            "token {id} is {:?} here, and {:?} in the original",
            own[id], theirs[id]
        ));
    }
    let is_tokenizers = |(key, _): &(&str, &Value)| key.starts_with("tokenizer.");
    let before = metadata.clone();
    for (key, _) in before
        .iter()
        .filter(is_tokenizers)
        .filter(|(key, _)| original.get(key).is_none())
    {
        metadata.remove(key);
    }
    for (key, value) in original.iter().filter(is_tokenizers) {
        metadata.replace(key, value.clone());
    }
    Ok(())
}
