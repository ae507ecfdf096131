//! Which layers see only a sliding window.

use super::{Config, Keys, NewKeys};
use crate::gguf::{Value, ValueType};

const PATTERN: &str = "attention.sliding_window_pattern";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Windows {
    None,
    /// The file says it of each layer.
    Listed,
    /// All but the last of every so many layers, unless the file gives another number.
    Periodic(usize),
}

impl Windows {
    /// For each layer, whether it slides.
    pub(super) fn read(self, keys: &Keys) -> Result<Vec<bool>, String> {
        let layers = 0..keys.layer_count()?;
        match self {
            Self::Listed => keys.required_per_layer(PATTERN),
            Self::Periodic(usual) if keys.optional("attention.sliding_window")?.unwrap_or(0usize) > 0 => {
                // llama.cpp passes over a list here.
                let period = keys.optional(PATTERN).ok().flatten().unwrap_or(usual);
                Ok(layers.map(|index| !(index + 1).is_multiple_of(period)).collect())
            }
            _ => Ok(layers.map(|_| false).collect()),
        }
    }
}

impl Config {
    /// For each entry of `layer_types`, whether it is `kind` and not full attention.
    pub(super) fn layers_of_kind(&self, kind: &str) -> Result<Option<Vec<bool>>, String> {
        let is_of_kind = |found: String| match found.as_str() {
            "full_attention" => Ok(false),
            found if found == kind => Ok(true),
            other => Err(format!("layer_types holds the unknown kind {other:?}")),
        };
        let kinds = self.optional::<Vec<String>>("layer_types")?;
        kinds
            .map(|kinds| kinds.into_iter().map(is_of_kind).collect())
            .transpose()
    }

    /// Every how many layers one has full attention, the others being of `kind`. `usual` stands if `layer_types` allows.
    pub(super) fn period(&self, kind: &str, usual: u32) -> Result<u32, String> {
        let Some(layers) = self.layers_of_kind(kind)? else {
            return Ok(usual);
        };
        let first_run = layers.iter().take_while(|&&is_of_kind| is_of_kind).count() as u32;
        let fits = |&period: &u32| {
            (1u32..)
                .zip(&layers)
                .all(|(number, &is_of_kind)| is_of_kind != number.is_multiple_of(period))
        };
        let period = [usual, first_run + 1].into_iter().find(fits);
        period.ok_or_else(|| "layer_types does not repeat regularly, which GGUF cannot express for this family".into())
    }

    /// For a family whose windows are [`Windows::Listed`].
    pub(super) fn write_windows(&self, keys: &mut NewKeys) -> Result<(), String> {
        let pattern = self
            .layers_of_kind("sliding_attention")?
            .ok_or("layer_types is missing")?;
        keys.set("attention.sliding_window", self.required::<u32>("sliding_window")?);
        keys.set(PATTERN, Value::array(ValueType::Bool, pattern));
        keys.set_if_some(
            "rope.freq_base_swa",
            self.rope("sliding_attention")?.optional::<f32>("rope_theta")?,
        );
        Ok(())
    }

    /// For a family whose sliding window llama.cpp does not apply: within the window, the model is the same without it.
    pub fn limit_context_to_window(&self, keys: &mut NewKeys) -> Result<(), String> {
        let context: u32 = self.required("max_position_embeddings")?;
        if let Some(window) = self
            .optional::<u32>("sliding_window")?
            .filter(|&window| window < context)
        {
            keys.metadata
                .replace(format!("{}.context_length", keys.architecture), window);
            keys.notes.push(format!(
                "GGUF cannot express sliding_window for this family, so the context length is set to the window's {window} \
                 tokens instead of {context}; on longer texts the model differs from the original"
            ));
        }
        Ok(())
    }
}
