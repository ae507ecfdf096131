//! A checkpoint's config.json, and the GGUF keys that every family takes from it.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};

use super::{Activation, Family, NewKeys, Windows};

/// Classes that may hold a text model of any family.
const WRAPPERS: [&str; 3] = [
    "PeftModelForCausalLM",
    "Mistral3ForConditionalGeneration",
    "Lfm2VlForConditionalGeneration",
];

/// Settings that the whole of a multimodal checkpoint has, and that its `text_config` may list as null beside them.
const OF_THE_WHOLE: [&str; 7] = [
    "architectures",
    "model_type",
    "quantization_config",
    "suppress_tokens",
    "tie_word_embeddings",
    "transformers_version",
    "transformers_weights",
];

/// Settings that cannot be turned off, so that a null can only ask for the family's default.
const NEVER_OFF: [&str; 3] = ["rope_parameters", "rope_theta", "rms_norm_eps"];

/// One JSON object of settings. A null reads as `None`, but unlike a missing key it does not get the family's default.
#[derive(Clone, Default, serde::Deserialize)]
pub(crate) struct Config(Map<String, Json>);

impl From<Map<String, Json>> for Config {
    fn from(settings: Map<String, Json>) -> Self {
        Self(settings)
    }
}

impl Config {
    /// The settings of the text model, which a multimodal checkpoint keeps under `text_config`.
    pub fn for_text(mut self) -> Result<Self, String> {
        let mut text = self.child("text_config")?;
        // Versions of transformers differ in which of the two they heed, and fill in the other with a default.
        if self.optional("tie_word_embeddings")? == Some(true) {
            text.0.remove("tie_word_embeddings");
        }
        for (key, value) in text.0 {
            let is_of_the_whole = OF_THE_WHOLE.contains(&key.as_str()) || key.ends_with("_token_id");
            if !(value.is_null() && is_of_the_whole) {
                self.0.insert(key, value);
            }
        }
        Ok(self)
    }

    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, String> {
        self.0.get(key).map_or(Ok(None), |value| {
            // As an f32, it would silently become infinite.
            let mut numbers = value
                .as_array()
                .into_iter()
                .flatten()
                .chain([value])
                .filter_map(Json::as_f64);
            if numbers.any(|number| number.abs() > f32::MAX.into()) {
                return Err(format!("{key} is infinite or too large"));
            }
            serde_json::from_value(value.clone()).map_err(|error| format!("{key}: {error}"))
        })
    }

    /// A setting that transformers tests for truth, so that a null turns it off.
    pub fn switch(&self, key: &str) -> Result<Option<bool>, String> {
        if self.0.get(key).is_some_and(Json::is_null) {
            return Ok(Some(false));
        }
        self.optional(key)
    }

    pub fn entries(&self) -> impl Iterator<Item = (&String, &Json)> {
        self.0.iter()
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T, String> {
        self.optional(key)?.ok_or_else(|| format!("{key} is missing"))
    }

    /// The first of `keys` that is there.
    pub fn any_of<T: DeserializeOwned>(&self, keys: &[&str]) -> Result<Option<T>, String> {
        keys.iter().find_map(|key| self.optional(key).transpose()).transpose()
    }

    /// The object under `key`, or an empty one.
    pub fn child(&self, key: &str) -> Result<Self, String> {
        Ok(self.optional(key)?.unwrap_or_default())
    }

    /// Refuses any value of `key` but `only`, which is also what its absence means.
    pub fn insist(&self, key: &str, only: impl Into<Json>) -> Result<(), String> {
        let only = only.into();
        let found = match self.0.get(key) {
            // A null turns a switch off.
            Some(Json::Null) if only == true => Some(Json::Null),
            _ => self.optional::<Json>(key)?,
        };
        match found {
            // 1 and 1.0 are the same number.
            Some(other) if other != only && (!only.is_number() || other.as_f64() != only.as_f64()) => Err(format!(
                "{key} is {other}, but GGUF can express only {only} for this family"
            )),
            _ => Ok(()),
        }
    }

    /// transformers goes by `model_type`, and llama.cpp by `architectures`.
    pub fn family(&self) -> Result<&'static Family, String> {
        let classes: Vec<String> = self.optional("architectures")?.unwrap_or_default();
        let by_type = self
            .required::<String>("model_type")
            .and_then(|model_type| Family::of_model_type(&model_type));
        let Some(class) = classes.first().filter(|class| !WRAPPERS.contains(&class.as_str())) else {
            return by_type;
        };
        match (Family::of_class(class)?, by_type) {
            (by_class, Ok(by_type)) if by_class.name != by_type.name => Err(format!(
                "architectures names a {} model, but model_type a {} one; correct one of them",
                by_class.name, by_type.name
            )),
            (by_class, _) => Ok(by_class),
        }
    }

    /// Adds what transformers would for the settings that are left out. A null is not left out.
    pub fn with_defaults(mut self, family: &Family) -> Result<Self, String> {
        let model_type: Option<String> = self.optional("model_type")?;
        let own = family
            .defaults
            .iter()
            .find(|(own, _)| Some(*own) == model_type.as_deref());
        let defaults = own.or(family.defaults.first()).map_or("{}", |(_, defaults)| defaults);
        for (key, value) in serde_json::from_str::<Map<String, Json>>(defaults).expect("the defaults are valid") {
            if NEVER_OFF.contains(&key.as_str()) {
                self.fill_gap(&key, value);
            } else {
                self.0.entry(key).or_insert(value);
            }
        }
        Ok(self)
    }

    pub(super) fn set(&mut self, key: &str, value: Json) {
        self.0.insert(key.into(), value);
    }

    pub(super) fn fill_gap(&mut self, key: &str, value: Json) {
        if self.0.get(key).is_none_or(Json::is_null) {
            self.0.insert(key.into(), value);
        }
    }

    pub fn head_dim(&self) -> Result<u32, String> {
        self.optional("head_dim")?
            .map_or_else(|| self.width_for_each_head(), Ok)
    }

    pub(super) fn width_for_each_head(&self) -> Result<u32, String> {
        let width: u32 = self.required("hidden_size")?;
        width
            .checked_div(self.required("num_attention_heads")?)
            .ok_or_else(|| "num_attention_heads is 0".into())
    }

    /// The family's hyperparameters as GGUF keys.
    pub fn write_keys(&self, family: &Family, keys: &mut NewKeys) -> Result<(), String> {
        NewKeys::bounded("num_hidden_layers", self.required("num_hidden_layers")?)?;
        for (setting, key) in [
            ("num_hidden_layers", "block_count"),
            ("max_position_embeddings", "context_length"),
            ("hidden_size", "embedding_length"),
            ("num_attention_heads", "attention.head_count"),
        ] {
            keys.set(key, self.required::<u32>(setting)?);
        }
        for (settings, key) in [
            (&["intermediate_size"][..], "feed_forward_length"),
            (&["num_key_value_heads"], "attention.head_count_kv"),
            (&["num_local_experts", "num_experts", "moe_num_experts"], "expert_count"),
            (&["num_experts_per_tok", "top_k_experts", "moe_k"], "expert_used_count"),
            (&["moe_intermediate_size"], "expert_feed_forward_length"),
        ] {
            keys.set_if_some(key, self.any_of::<u32>(settings)?);
        }
        keys.set(
            "attention.layer_norm_rms_epsilon",
            self.optional("rms_norm_eps")?.unwrap_or(1e-6f32),
        );
        keys.set("attention.key_length", self.head_dim()?);
        keys.set("attention.value_length", self.head_dim()?);
        self.insist("is_causal", true)?;
        let is_unknown = |model_type: &String| {
            model_type != family.name && !family.defaults.is_empty() && Family::of_model_type(model_type).is_err()
        };
        keys.notes.extend(self.optional("model_type")?.filter(is_unknown).map(|model_type| {
            format!("it is converted as {}, as architectures says; if model_type {model_type:.40} is another kind of model, the file is wrong", family.name)
        }));
        if family.activation == Activation::Silu && self.optional::<String>("hidden_act")?.as_deref() != Some("swish") {
            self.insist("hidden_act", "silu")?;
        }
        if family.windows == Windows::Listed {
            self.write_windows(keys)?;
        }
        keys.set_if_some(
            "rope.freq_base",
            self.rope("full_attention")?.optional::<f32>("rope_theta")?,
        );
        (family.convert)(self, keys)?;
        self.write_rope_scaling(family, keys)
    }
}
