//! Decides which layers use sliding-window attention (SWA), and which use full attention.
//!
//! [`SlidingLayers`] reads the answer from GGUF metadata when a model is opened. The methods on [`Config`] serve
//! conversion: they read config.json's `layer_types`, which names the type of each layer, and write the matching keys.

use super::{Config, KeyWriter, Keys};
use crate::gguf::{Value, ValueType};

/// The key that holds either a flag for each layer, or the period of the full-attention layers.
const PATTERN_KEY: &str = "attention.sliding_window_pattern";

/// How a family's GGUF files say which layers have a sliding window.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SlidingLayers {
    /// No layer has a sliding window.
    None,
    /// The file holds a flag for each layer.
    Listed,
    /// In each group of this many layers, the last has full attention and the others have a sliding window. The file
    /// may give another period.
    Periodic(usize),
}

impl SlidingLayers {
    /// Returns a flag for each layer, which is true if the layer has a sliding window.
    pub(super) fn read(self, keys: &Keys) -> Result<Vec<bool>, String> {
        let layer_count = keys.layer_count()?;
        match self {
            Self::None => Ok(vec![false; layer_count]),
            Self::Listed => keys.required_per_layer(PATTERN_KEY),
            Self::Periodic(default_period) => {
                if keys.optional::<usize>("attention.sliding_window")?.unwrap_or(0) == 0 {
                    return Ok(vec![false; layer_count]);
                }
                // For these families llama.cpp ignores a pattern that is a list, so a wrong type is not an error.
                let period = match keys.optional(PATTERN_KEY) {
                    Ok(Some(period)) => period,
                    Ok(None) | Err(_) => default_period,
                };
                Ok((1..=layer_count).map(|number| !number.is_multiple_of(period)).collect())
            }
        }
    }
}

impl Config {
    /// Returns a flag for each entry of `layer_types`, which is true for `layer_type` and false for `full_attention`.
    /// Any other entry is an error. The result is `None` if the config has no `layer_types`.
    pub(super) fn layers_of_type(&self, layer_type: &str) -> Result<Option<Vec<bool>>, String> {
        let Some(entries) = self.optional::<Vec<String>>("layer_types")? else {
            return Ok(None);
        };
        let mut flags = Vec::new();
        for entry in entries {
            if entry == "full_attention" {
                flags.push(false);
            } else if entry == layer_type {
                flags.push(true);
            } else {
                return Err(format!("layer_types holds the unknown kind {entry:?}"));
            }
        }
        Ok(Some(flags))
    }

    /// Finds the period `n` such that every `n`th layer has full attention, and all others are of `other_type`.
    /// `default_period` is preferred if it fits `layer_types`, or if the config has no such list.
    pub(super) fn full_attention_period(&self, other_type: &str, default_period: u32) -> Result<u32, String> {
        let Some(is_other_type) = self.layers_of_type(other_type)? else {
            return Ok(default_period);
        };
        let layers_before_first_full = is_other_type.iter().take_while(|&&is_other| is_other).count() as u32;
        for period in [default_period, layers_before_first_full + 1] {
            let mut numbered_layers = (1u32..).zip(&is_other_type);
            if numbered_layers.all(|(number, &is_other)| is_other != number.is_multiple_of(period)) {
                return Ok(period);
            }
        }
        Err("layer_types does not repeat regularly, which GGUF cannot express for this family".into())
    }

    /// Writes the window size, the flag of each layer and the sliding layers' RoPE base, for a family that uses
    /// [`SlidingLayers::Listed`].
    pub(super) fn write_listed_sliding_layers(&self, keys: &mut KeyWriter) -> Result<(), String> {
        let Some(is_sliding) = self.layers_of_type("sliding_attention")? else {
            return Err("layer_types is missing".into());
        };
        keys.set("attention.sliding_window", self.required::<u32>("sliding_window")?);
        keys.set(PATTERN_KEY, Value::array(ValueType::Bool, is_sliding));
        let sliding_rope = self.rope_settings("sliding_attention")?;
        keys.set_if_some("rope.freq_base_swa", sliding_rope.optional::<f32>("rope_theta")?);
        Ok(())
    }

    /// Lowers the context length to the size of the sliding window, for a family whose window llama.cpp does not apply.
    /// Up to that length, the model gives the same results with full attention.
    pub fn limit_context_to_window(&self, keys: &mut KeyWriter) -> Result<(), String> {
        let context: u32 = self.required("max_position_embeddings")?;
        if let Some(window) = self.optional::<u32>("sliding_window")?
            && window < context
        {
            keys.replace("context_length", window);
            keys.notes.push(format!(
                "GGUF cannot express sliding_window for this family, so the context length is set to the window's {window} \
                 tokens instead of {context}; on longer texts the model differs from the original"
            ));
        }
        Ok(())
    }
}
