//! Reads a Hugging Face checkpoint's config.json as transformers does, and converts it to GGUF metadata keys.
//!
//! The converter in `source/checkpoint` calls [`Config::for_text`], [`Config::family`], [`Config::with_defaults`] and
//! [`Config::write_keys`], in that order. A setting that GGUF cannot express is refused by name, so that no file is
//! written that silently computes something else. The settings for RoPE and for sliding windows are converted in
//! `rope_config.rs` and `sliding_window.rs`.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};

use super::{Activation, Family, KeyWriter, SlidingLayers};

/// The transformers classes that may wrap a text model of any family, and so do not identify one.
const WRAPPER_CLASSES: [&str; 5] = [
    "PeftModelForCausalLM",
    "Idefics3ForConditionalGeneration",
    "SmolVLMForConditionalGeneration",
    "Mistral3ForConditionalGeneration",
    "Lfm2VlForConditionalGeneration",
];

/// The settings that belong to a multimodal checkpoint as a whole. Its `text_config` may repeat them as null, which
/// must not override the top-level value.
const TOP_LEVEL_SETTINGS: [&str; 7] = [
    "architectures",
    "model_type",
    "quantization_config",
    "suppress_tokens",
    "tie_word_embeddings",
    "transformers_version",
    "transformers_weights",
];

/// The settings that cannot be turned off, so that a null can only ask for the family's default.
const NULL_MEANS_DEFAULT: [&str; 3] = ["rope_parameters", "rope_theta", "rms_norm_eps"];

/// The settings that every config must have, each with the GGUF key that it becomes.
const REQUIRED_SIZES: [(&str, &str); 4] = [
    ("num_hidden_layers", "block_count"),
    ("max_position_embeddings", "context_length"),
    ("hidden_size", "embedding_length"),
    ("num_attention_heads", "attention.head_count"),
];

/// The settings that a config may have, under any of the names that the families use, with the GGUF key for each.
const OPTIONAL_SIZES: [(&[&str], &str); 5] = [
    (&["intermediate_size"], "feed_forward_length"),
    (&["num_key_value_heads"], "attention.head_count_kv"),
    (&["num_local_experts", "num_experts", "moe_num_experts"], "expert_count"),
    (&["num_experts_per_tok", "top_k_experts", "moe_k"], "expert_used_count"),
    (&["moe_intermediate_size"], "expert_feed_forward_length"),
];

/// One JSON object of settings: a whole config file, or an object within it, such as `rope_scaling`.
///
/// A null reads as `None`, but unlike a missing setting it does not get the family's default.
#[derive(Clone, Default, serde::Deserialize)]
pub(crate) struct Config(Map<String, Json>);

impl From<Map<String, Json>> for Config {
    fn from(settings: Map<String, Json>) -> Self {
        Self(settings)
    }
}

// Access to single settings.
impl Config {
    /// Reads a setting that may be missing or null. A value of the wrong type is an error.
    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, String> {
        let Some(value) = self.0.get(key) else {
            return Ok(None);
        };
        // Deserializing such a number as an f32 would silently make it infinite.
        let is_too_large = match value {
            Json::Array(items) => items.iter().any(overflows_f32),
            single => overflows_f32(single),
        };
        if is_too_large {
            return Err(format!("{key} is infinite or too large"));
        }
        serde_json::from_value(value.clone()).map_err(|error| format!("{key}: {error}"))
    }

    /// Reads a setting that must be present and not null.
    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T, String> {
        self.optional(key)?.ok_or_else(|| format!("{key} is missing"))
    }

    /// Reads a boolean setting that transformers tests for truth, so that a null means false.
    pub fn switch(&self, key: &str) -> Result<Option<bool>, String> {
        if self.is_null(key) {
            return Ok(Some(false));
        }
        self.optional(key)
    }

    /// Whether a boolean setting is present and true.
    pub(super) fn is_true(&self, key: &str) -> Result<bool, String> {
        Ok(self.optional(key)?.unwrap_or(false))
    }

    /// Whether a setting is present, with null as its value.
    fn is_null(&self, key: &str) -> bool {
        self.0.get(key).is_some_and(Json::is_null)
    }

    /// Reads the first of `keys` that has a value. This serves settings that go by several names.
    pub fn first_present<T: DeserializeOwned>(&self, keys: &[&str]) -> Result<Option<T>, String> {
        for key in keys {
            if let Some(value) = self.optional(key)? {
                return Ok(Some(value));
            }
        }
        Ok(None)
    }

    /// Returns the object under `key`, or an empty one if the setting is missing or null.
    pub fn child(&self, key: &str) -> Result<Self, String> {
        Ok(self.optional(key)?.unwrap_or_default())
    }

    /// Iterates over all settings, in the order of the file.
    pub fn entries(&self) -> impl Iterator<Item = (&String, &Json)> {
        self.0.iter()
    }

    /// Refuses any value of `key` other than `supported`. A missing setting is taken to have that value.
    pub fn ensure_value(&self, key: &str, supported: impl Into<Json>) -> Result<(), String> {
        let supported = supported.into();
        // A null otherwise counts as missing, but it turns a boolean setting off.
        let found = if supported == true && self.is_null(key) {
            Some(Json::Null)
        } else {
            self.optional::<Json>(key)?
        };
        let Some(found) = found else {
            return Ok(());
        };
        // As JSON values, 1 and 1.0 are not equal.
        let is_same_number = supported.is_number() && found.as_f64() == supported.as_f64();
        if found == supported || is_same_number {
            return Ok(());
        }
        Err(format!(
            "{key} is {found}, but GGUF can express only {supported} for this family"
        ))
    }

    pub(super) fn set(&mut self, key: &str, value: Json) {
        self.0.insert(key.into(), value);
    }

    pub(super) fn set_if_missing_or_null(&mut self, key: &str, value: Json) {
        if self.0.get(key).is_none_or(Json::is_null) {
            self.set(key, value);
        }
    }

    /// Returns the width of an attention head: `head_dim`, or else the hidden size divided among the heads.
    pub fn head_dim(&self) -> Result<u32, String> {
        match self.optional("head_dim")? {
            Some(head_dim) => Ok(head_dim),
            None => self.hidden_size_per_head(),
        }
    }

    /// Returns `hidden_size / num_attention_heads`.
    pub(super) fn hidden_size_per_head(&self) -> Result<u32, String> {
        let hidden_size: u32 = self.required("hidden_size")?;
        let heads: u32 = self.required("num_attention_heads")?;
        if heads == 0 {
            return Err("num_attention_heads is 0".into());
        }
        Ok(hidden_size / heads)
    }
}

// The steps of conversion.
impl Config {
    /// Returns the settings of the text model. A multimodal checkpoint keeps them under `text_config`, whose entries
    /// are laid over the top-level ones.
    pub fn for_text(mut self) -> Result<Self, String> {
        let mut text_config = self.child("text_config")?;
        // Versions of transformers differ in which of the two places they read this from, and they fill in the other
        // with a default. So the embeddings are tied if either place says so.
        if self.is_true("tie_word_embeddings")? {
            text_config.0.remove("tie_word_embeddings");
        }
        for (key, value) in text_config.0 {
            let is_top_level = TOP_LEVEL_SETTINGS.contains(&key.as_str()) || key.ends_with("_token_id");
            if is_top_level && value.is_null() {
                continue;
            }
            self.0.insert(key, value);
        }
        Ok(self)
    }

    /// Identifies the model's family. transformers goes by `model_type` and llama.cpp by `architectures`, so a config
    /// in which the two name different families is refused.
    pub fn family(&self) -> Result<&'static Family, String> {
        let classes: Vec<String> = self.optional("architectures")?.unwrap_or_default();
        let by_model_type = self
            .required::<String>("model_type")
            .and_then(|model_type| Family::of_model_type(&model_type));
        let by_class = match classes.first() {
            Some(class) if !WRAPPER_CLASSES.contains(&class.as_str()) => Family::of_class(class)?,
            _ => return by_model_type,
        };
        if let Ok(by_model_type) = by_model_type
            && by_model_type.name != by_class.name
            && by_class.defaults_for(&self.required::<String>("model_type")?).is_none()
        {
            return Err(format!(
                "architectures names a {} model, but model_type a {} one; correct one of them",
                by_class.name, by_model_type.name
            ));
        }
        Ok(by_class)
    }

    /// Fills in the settings that the config leaves out, with the defaults that transformers would use. A null does not
    /// count as left out, except in [`NULL_MEANS_DEFAULT`]. An unknown `model_type` gets the family's first defaults.
    pub fn with_defaults(self, family: &Family) -> Result<Self, String> {
        let model_type: Option<String> = self.optional("model_type")?;
        let Some(&(_, first_defaults)) = family.defaults.first() else {
            return Ok(self);
        };
        let defaults = match model_type {
            Some(model_type) => family.defaults_for(&model_type).unwrap_or(first_defaults),
            None => first_defaults,
        };
        Ok(self.with_default_settings(defaults))
    }

    /// Fills in the settings that the config leaves out from `defaults`, which is a JSON object.
    pub(super) fn with_default_settings(mut self, defaults: &str) -> Self {
        let defaults: Map<String, Json> = serde_json::from_str(defaults).expect("the defaults are valid");
        for (key, value) in defaults {
            if NULL_MEANS_DEFAULT.contains(&key.as_str()) {
                self.set_if_missing_or_null(&key, value);
            } else {
                self.0.entry(key).or_insert(value);
            }
        }
        self
    }

    /// Writes the model's hyperparameters as GGUF keys: the common ones, then the family's own, then RoPE scaling.
    pub fn write_keys(&self, family: &Family, keys: &mut KeyWriter) -> Result<(), String> {
        self.write_common_keys(keys)?;
        if family.is_causal {
            self.ensure_value("is_causal", true)?;
        }
        self.note_unknown_model_type(family, keys)?;
        // "swish" is another name for SiLU.
        if family.activation == Activation::Silu && self.optional::<String>("hidden_act")?.as_deref() != Some("swish") {
            self.ensure_value("hidden_act", "silu")?;
        }
        if family.sliding_layers == SlidingLayers::Listed {
            self.write_listed_sliding_layers(keys)?;
        }
        let rope = self.rope_settings("full_attention")?;
        keys.set_if_some("rope.freq_base", rope.optional::<f32>("rope_theta")?);
        (family.convert)(self, keys)?;
        self.write_rope_scaling(family, keys)
    }

    /// Writes the sizes and the RMSNorm epsilon, which every family converts in the same way.
    fn write_common_keys(&self, keys: &mut KeyWriter) -> Result<(), String> {
        KeyWriter::check_len("num_hidden_layers", self.required("num_hidden_layers")?)?;
        for (setting, key) in REQUIRED_SIZES {
            keys.set(key, self.required::<u32>(setting)?);
        }
        for (setting_names, key) in OPTIONAL_SIZES {
            keys.set_if_some(key, self.first_present::<u32>(setting_names)?);
        }
        let epsilon: f32 = self.optional("rms_norm_eps")?.unwrap_or(1e-6);
        keys.set("attention.layer_norm_rms_epsilon", epsilon);
        let head_dim = self.head_dim()?;
        keys.set("attention.key_length", head_dim);
        keys.set("attention.value_length", head_dim);
        Ok(())
    }

    /// Warns the user if the family was chosen by `architectures` alone, against a `model_type` that no family has.
    /// A family with no `defaults` lists no model types, so there is nothing to compare with.
    fn note_unknown_model_type(&self, family: &Family, keys: &mut KeyWriter) -> Result<(), String> {
        let Some(model_type) = self.optional::<String>("model_type")? else {
            return Ok(());
        };
        if model_type != family.name && !family.defaults.is_empty() && Family::of_model_type(&model_type).is_err() {
            keys.notes.push(format!(
                "it is converted as {}, as architectures says; if model_type {model_type:.40} is another kind of model, \
                 the file is wrong",
                family.name
            ));
        }
        Ok(())
    }
}

/// Whether `value` is a number beyond the range of an `f32`.
fn overflows_f32(value: &Json) -> bool {
    value.as_f64().is_some_and(|number| number.abs() > f64::from(f32::MAX))
}
