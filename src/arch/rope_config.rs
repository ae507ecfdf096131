//! Converts the RoPE (rotary position embedding) settings of a config.json to GGUF keys.
//!
//! transformers has two layouts for them. The older one has `rope_theta` at the top level and the scaling under
//! `rope_scaling`. The newer one has both under `rope_parameters`, which may hold a separate object for each type of
//! layer. [`Config::rope_settings`] gathers either layout into one object, and [`Config::write_rope_scaling`] converts
//! it. Scaling that llama.cpp would not reproduce is refused, with the name of the setting.
//!
//! YaRN is from Peng et al., arXiv 2309.00071. Its formulas are in `rope.rs`.

use serde_json::Value as Json;

use super::rope::DEFAULT_ROPE_BASE;
use super::{Config, Family, KeyWriter, SlidingLayers, Yarn};

impl Config {
    /// Gathers the RoPE settings of one type of layer, `full_attention` or `sliding_attention`, into one object.
    pub fn rope_settings(&self, layer_type: &str) -> Result<Self, String> {
        // As in transformers, the older `rope_scaling` wins: people add it to a config by hand to extend the context.
        let mut rope = self.child("rope_scaling")?;
        if rope.entries().next().is_none() {
            rope = self.child("rope_parameters")?;
        }

        let is_per_layer_type = rope.optional::<Json>("full_attention")?.is_some();
        if is_per_layer_type {
            rope = rope.child(layer_type)?;
            if let Some(base) = self.optional("rope_theta")?
                && layer_type == "full_attention"
            {
                rope.set_if_missing_or_null("rope_theta", base);
            }
            return Ok(rope);
        }

        // What is still missing comes from `rope_parameters`, or else from the top level.
        let parameters = self.child("rope_parameters")?;
        let parameters = parameters.optional::<Self>(layer_type)?.unwrap_or(parameters);
        // For this one setting, transformers prefers the top-level value.
        if let Some(context) = self.optional("original_max_position_embeddings")? {
            rope.set("original_max_position_embeddings", context);
        }
        for key in [
            "rope_theta",
            "partial_rotary_factor",
            "original_max_position_embeddings",
        ] {
            let from_parameters = parameters.optional(key)?;
            let from_top_level = self.optional(key)?;
            if let Some(value) = from_parameters.or(from_top_level) {
                rope.set_if_missing_or_null(key, value);
            }
        }
        Ok(rope)
    }

    /// Returns the type of scaling, such as `linear` or `yarn`. `self` must come from [`Self::rope_settings`].
    pub fn rope_type(&self) -> Result<String, String> {
        let rope_type = self.first_present(&["rope_type", "type"])?;
        Ok(rope_type.unwrap_or_else(|| "default".into()))
    }

    /// Returns how many of a head's `head_dim` dimensions are rotated. `self` must come from [`Self::rope_settings`].
    pub fn rotary_dims(&self, head_dim: u32) -> Result<u32, String> {
        let rotated_share: f64 = self.optional("partial_rotary_factor")?.unwrap_or(1.0);
        Ok((f64::from(head_dim) * rotated_share) as u32)
    }

    /// Writes the `rope.scaling.*` keys. It must run after the family's `convert`, which may have expressed the scaling
    /// as a tensor of divisors already.
    pub(super) fn write_rope_scaling(&self, family: &Family, keys: &mut KeyWriter) -> Result<(), String> {
        let rope = self.rope_settings("full_attention")?;
        if !family.partial_rope {
            rope.ensure_value("partial_rotary_factor", 1)?;
        }
        let rope_type = rope.rope_type()?;
        let sliding_rope = self.rope_settings("sliding_attention")?;
        let has_divisors = !keys.rope_tensors.is_empty();

        // GGUF's scaling keys apply to all layers, and its divisors only to the full-attention layers.
        if family.sliding_layers == SlidingLayers::Listed {
            if has_divisors {
                sliding_rope.ensure_value("rope_type", "default")?;
            } else if type_and_factor(&sliding_rope)? != type_and_factor(&rope)? {
                return Err(
                    "rope_parameters scales sliding and full layers differently, which GGUF cannot express".into(),
                );
            }
        }
        if has_divisors {
            return Ok(());
        }

        match rope_type.as_str() {
            "default" => {}
            "dynamic" => keys.notes.push(
                "GGUF cannot express dynamic RoPE scaling; the model is the same up to max_position_embeddings, but not \
                 beyond"
                    .into(),
            ),
            "linear" => {
                keys.set("rope.scaling.factor", rope.required::<f32>("factor")?);
                keys.set("rope.scaling.type", rope_type);
            }
            "yarn" => write_yarn(self, &rope, family, keys)?,
            other => {
                return Err(format!(
                    "RoPE scaling of type {other:?} cannot be expressed for this family"
                ));
            }
        }
        Ok(())
    }
}

/// Returns the type and the factor of the scaling in `rope`, by which two types of layer are compared.
fn type_and_factor(rope: &Config) -> Result<(String, Option<f32>), String> {
    Ok((rope.rope_type()?, rope.optional("factor")?))
}

/// Reads a setting for which transformers treats 0 as missing.
fn nonzero(rope: &Config, key: &str) -> Result<Option<f32>, String> {
    Ok(rope.optional::<f32>(key)?.filter(|&value| value != 0.0))
}

/// Converts the YaRN settings in `rope`, which were gathered from `config`.
///
/// llama.cpp never reads `truncate`, and reads the betas for few families. So YaRN's keys are written only if llama.cpp
/// would derive the right ramp from them. Otherwise the frequencies are written as a tensor of divisors, if the family
/// can have one. In both cases, `attn_factor` makes up any difference in the magnitude.
fn write_yarn(config: &Config, rope: &Config, family: &Family, keys: &mut KeyWriter) -> Result<(), String> {
    let context: u32 = config.required("max_position_embeddings")?;
    let original_context = rope.optional::<u32>("original_max_position_embeddings")?;
    let default_yarn = Yarn::with_default_betas(original_context.unwrap_or(context) as usize);
    let yarn = Yarn {
        beta_fast: nonzero(rope, "beta_fast")?.unwrap_or(default_yarn.beta_fast),
        beta_slow: nonzero(rope, "beta_slow")?.unwrap_or(default_yarn.beta_slow),
        ..default_yarn
    };
    let factor = rope
        .optional("factor")?
        .unwrap_or(context as f32 / yarn.original_context as f32);
    let wanted_magnitude = yarn_magnitude_in_transformers(rope, factor)?;

    let head_dim = KeyWriter::check_len("head_dim", config.head_dim()?)?;
    let dims = rope.rotary_dims(head_dim)?.min(head_dim) as usize;
    let base = rope.optional("rope_theta")?.unwrap_or(DEFAULT_ROPE_BASE);
    let mut wanted_ramp = yarn.ramp(dims, base, rope.switch("truncate")?.unwrap_or(true));
    let truncated_ramp = yarn.ramp(dims, base, /* truncate */ true);
    if family.ignores_yarn_truncate && wanted_ramp != truncated_ramp {
        wanted_ramp = truncated_ramp;
        keys.notes.push(
            "GGUF cannot express truncate = false for YaRN, so the model differs a little from the original, as every \
             GGUF of it does"
                .into(),
        );
    }

    let yarn_in_llama_cpp = if family.has_yarn_keys { yarn } else { default_yarn };
    let magnitude_in_llama_cpp = if wanted_ramp == yarn_in_llama_cpp.ramp(dims, base, /* truncate */ true) {
        keys.set_if_some("rope.scaling.original_context_length", original_context);
        keys.set("rope.scaling.factor", factor);
        keys.set("rope.scaling.type", "yarn");
        let mut log_multiplier = None;
        if family.has_yarn_keys {
            log_multiplier = nonzero(rope, "mscale_all_dim")?;
            keys.set("rope.scaling.yarn_beta_fast", yarn.beta_fast);
            keys.set("rope.scaling.yarn_beta_slow", yarn.beta_slow);
            keys.set_if_some("rope.scaling.yarn_log_multiplier", log_multiplier);
        }
        Yarn::magnitude(factor, 1.0) / Yarn::magnitude(factor, log_multiplier.unwrap_or(0.0))
    } else if family.rope_divisors {
        let divisors = (0..dims / 2).map(|pair| 1.0 / Yarn::scaling(wanted_ramp, factor, pair));
        keys.set_rope_divisors(divisors.collect());
        1.0
    } else {
        // The ramp cannot be expressed. Name the setting that is the cause, if there is one.
        rope.ensure_value("beta_fast", default_yarn.beta_fast)?;
        rope.ensure_value("beta_slow", default_yarn.beta_slow)?;
        rope.ensure_value("truncate", true)?;
        return Err("YaRN's settings are not numbers that it can use".into());
    };

    if wanted_magnitude != magnitude_in_llama_cpp {
        keys.set("rope.scaling.attn_factor", wanted_magnitude / magnitude_in_llama_cpp);
    }
    Ok(())
}

/// Returns the factor by which transformers multiplies the cosines and sines, for YaRN with the settings in `rope`.
fn yarn_magnitude_in_transformers(rope: &Config, factor: f32) -> Result<f32, String> {
    let attention_factor = rope.optional::<f32>("attention_factor")?;
    let mscale = nonzero(rope, "mscale")?;
    let mscale_all_dim = nonzero(rope, "mscale_all_dim")?;
    if let Some(attention_factor) = attention_factor {
        Ok(attention_factor)
    } else if let (Some(mscale), Some(mscale_all_dim)) = (mscale, mscale_all_dim) {
        Ok(Yarn::magnitude(factor, mscale) / Yarn::magnitude(factor, mscale_all_dim))
    } else {
        Ok(Yarn::magnitude(factor, 1.0))
    }
}
