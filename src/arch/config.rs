//! A checkpoint's config.json, and the GGUF keys that every family takes from it.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};

use super::{Activation, Family, NewKeys};
use crate::gguf::{Value, ValueType};

/// One JSON object of settings. A null counts as absent.
#[derive(Clone, Default, serde::Deserialize)]
pub(crate) struct Config(Map<String, Json>);

impl Config {
    /// The settings of the text model, which a multimodal checkpoint keeps under `text_config`.
    pub fn for_text(mut self) -> Result<Self, String> {
        let text = self.child("text_config")?;
        self.0.extend(text.0.into_iter().filter(|(_, value)| !value.is_null()));
        Ok(self)
    }

    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, String> {
        self.0.get(key).map_or(Ok(None), |value| {
            serde_json::from_value(value.clone()).map_err(|error| format!("{key}: {error}"))
        })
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
        match self.optional::<Json>(key)? {
            Some(other) if other != only => Err(format!(
                "{key} is {other}, but GGUF can express only {only} for this family"
            )),
            _ => Ok(()),
        }
    }

    pub fn family(&self) -> Result<&'static Family, String> {
        let classes: Vec<String> = self.required("architectures")?;
        Family::of_class(classes.first().map_or("", String::as_str))
    }

    pub fn head_dim(&self) -> Result<u32, String> {
        if let Some(head_dim) = self.optional("head_dim")? {
            return Ok(head_dim);
        }
        let width: u32 = self.required("hidden_size")?;
        width
            .checked_div(self.required("num_attention_heads")?)
            .ok_or_else(|| "num_attention_heads is 0".into())
    }

    /// The RoPE settings of one kind of layer: `full_attention` or `sliding_attention`.
    pub fn rope(&self, kind: &str) -> Result<Self, String> {
        let mut rope: Self = self.any_of(&["rope_parameters", "rope_scaling"])?.unwrap_or_default();
        if rope.0.contains_key("full_attention") {
            return rope.child(kind);
        }
        for key in [
            "rope_theta",
            "partial_rotary_factor",
            "original_max_position_embeddings",
        ] {
            if let (None, Some(value)) = (rope.optional::<Json>(key)?, self.optional(key)?) {
                rope.0.insert(key.into(), value);
            }
        }
        Ok(rope)
    }

    /// Of RoPE settings: their type.
    pub fn rope_type(&self) -> Result<String, String> {
        Ok(self.any_of(&["rope_type", "type"])?.unwrap_or_else(|| "default".into()))
    }

    /// Of RoPE settings: how many of a head's dimensions turn.
    pub fn rotated(&self, head_dim: u32) -> Result<u32, String> {
        Ok((f64::from(head_dim) * self.optional("partial_rotary_factor")?.unwrap_or(1.0)) as u32)
    }

    /// The family's hyperparameters as GGUF keys.
    pub fn write_keys(&self, family: &Family, keys: &mut NewKeys) -> Result<(), String> {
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
        if family.activation == Activation::Silu {
            self.insist("hidden_act", "silu")?;
        }
        if family.windowed {
            self.write_window(keys)?;
        }
        let rope = self.rope("full_attention")?;
        keys.set_if_some("rope.freq_base", rope.optional::<f32>("rope_theta")?);
        (family.convert)(self, keys)?;
        // A family that knows another type of scaling has by now expressed it as divisors.
        if keys.rope_divisors.is_none() {
            rope.write_scaling(keys)
        } else {
            Ok(())
        }
    }

    fn write_window(&self, keys: &mut NewKeys) -> Result<(), String> {
        let slides = |kind: String| match kind.as_str() {
            "sliding_attention" => Ok(true),
            "full_attention" => Ok(false),
            other => Err(format!("layer_types holds the unknown kind {other:?}")),
        };
        let pattern = self
            .required::<Vec<String>>("layer_types")?
            .into_iter()
            .map(slides)
            .collect::<Result<Vec<_>, _>>()?;
        keys.set("attention.sliding_window", self.required::<u32>("sliding_window")?);
        keys.set(
            "attention.sliding_window_pattern",
            Value::array(ValueType::Bool, pattern),
        );
        keys.set_if_some(
            "rope.freq_base_swa",
            self.rope("sliding_attention")?.optional::<f32>("rope_theta")?,
        );
        Ok(())
    }

    fn write_scaling(&self, keys: &mut NewKeys) -> Result<(), String> {
        let kind = self.rope_type()?;
        match kind.as_str() {
            // Dynamic scaling changes nothing within the context that the model was trained for.
            "default" | "dynamic" => return Ok(()),
            "linear" => {}
            "yarn" => {
                let original = self.optional::<u32>("original_max_position_embeddings")?;
                keys.set_if_some("rope.scaling.original_context_length", original);
            }
            other => {
                return Err(format!(
                    "RoPE scaling of type {other:?} cannot be expressed for this family"
                ));
            }
        }
        keys.set("rope.scaling.factor", self.required::<f32>("factor")?);
        keys.set("rope.scaling.type", kind);
        Ok(())
    }
}
