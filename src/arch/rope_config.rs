//! The RoPE settings of a config.json, as GGUF keys. What llama.cpp would not follow is refused by name.

use serde_json::Value as Json;

use super::{Config, Family, NewKeys, Windows, Yarn};

impl Config {
    /// The RoPE settings of one kind of layer: `full_attention` or `sliding_attention`.
    pub fn rope(&self, kind: &str) -> Result<Self, String> {
        // As in transformers, the older name wins: people add it to a config by hand to lengthen the context.
        let older = self.child("rope_scaling")?;
        let mut rope = if older.entries().next().is_some() {
            older
        } else {
            self.child("rope_parameters")?
        };
        if rope.optional::<Json>("full_attention")?.is_some() {
            rope = rope.child(kind)?;
            if let Some(base) = self.optional("rope_theta")?.filter(|_| kind == "full_attention") {
                rope.fill_gap("rope_theta", base);
            }
            return Ok(rope);
        }
        let newer = self.child("rope_parameters")?;
        let newer = newer.optional(kind)?.unwrap_or(newer);
        // For this one, transformers prefers the outer value.
        if let Some(context) = self.optional("original_max_position_embeddings")? {
            rope.set("original_max_position_embeddings", context);
        }
        for key in [
            "rope_theta",
            "partial_rotary_factor",
            "original_max_position_embeddings",
        ] {
            if let Some(value) = newer.optional(key)?.or(self.optional(key)?) {
                rope.fill_gap(key, value);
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

    /// Comes after the family's own keys, since a family may have expressed its type of scaling as divisors.
    pub(super) fn write_rope_scaling(&self, family: &Family, keys: &mut NewKeys) -> Result<(), String> {
        let rope = self.rope("full_attention")?;
        if !family.partial_rope {
            rope.insist("partial_rotary_factor", 1)?;
        }
        let kind = rope.rope_type()?;
        // GGUF has one scaling for all layers, and sliding ones go without the divisors.
        let sliding = self.rope("sliding_attention")?;
        let has_divisors = !keys.rope_tensors.is_empty();
        if family.windows == Windows::Listed && has_divisors {
            sliding.insist("rope_type", "default")?;
        } else if family.windows == Windows::Listed
            && (sliding.rope_type()?, sliding.optional::<f32>("factor")?) != (kind.clone(), rope.optional("factor")?)
        {
            return Err("rope_parameters scales sliding and full layers differently, which GGUF cannot express".into());
        }
        match kind.as_str() {
            _ if has_divisors => {}
            "default" => {}
            "dynamic" => keys.notes.push(
                "GGUF cannot express dynamic RoPE scaling; the model is the same up to max_position_embeddings, but not beyond".into(),
            ),
            "linear" => {
                keys.set("rope.scaling.factor", rope.required::<f32>("factor")?);
                keys.set("rope.scaling.type", kind);
            }
            "yarn" => self.write_yarn(&rope, family, keys)?,
            other => {
                return Err(format!(
                    "RoPE scaling of type {other:?} cannot be expressed for this family"
                ));
            }
        }
        Ok(())
    }

    fn write_yarn(&self, rope: &Self, family: &Family, keys: &mut NewKeys) -> Result<(), String> {
        let context: u32 = self.required("max_position_embeddings")?;
        let original = rope.optional::<u32>("original_max_position_embeddings")?;
        let nonzero = |key| {
            rope.optional::<f32>(key)
                .map(|value| value.filter(|&value| value != 0.0))
        };
        let usual = Yarn {
            original_context: original.unwrap_or(context) as usize,
            betas: Yarn::USUAL_BETAS,
        };
        let [fast, slow] = usual.betas;
        let yarn = Yarn {
            betas: [
                nonzero("beta_fast")?.unwrap_or(fast),
                nonzero("beta_slow")?.unwrap_or(slow),
            ],
            ..usual
        };
        let factor = rope
            .optional("factor")?
            .unwrap_or(context as f32 / yarn.original_context as f32);
        let magnitude = match (
            rope.optional("attention_factor")?,
            nonzero("mscale")?.zip(nonzero("mscale_all_dim")?),
        ) {
            (Some(given), _) => given,
            (None, Some((part, all))) => Yarn::magnitude(factor, part) / Yarn::magnitude(factor, all),
            (None, None) => Yarn::magnitude(factor, 1.0),
        };

        let dims = rope
            .rotated(NewKeys::bounded("head_dim", self.head_dim()?)?)?
            .min(self.head_dim()?) as usize;
        let base = rope.optional("rope_theta")?.unwrap_or(1e4);
        let mut ramp = yarn.ramp(dims, base, rope.switch("truncate")?.unwrap_or(true));
        if family.truncates_yarn_anyway && ramp != yarn.ramp(dims, base, true) {
            ramp = yarn.ramp(dims, base, true);
            keys.notes.push(
                "GGUF cannot express truncate = false for YaRN, so the model differs a little from the original, as every \
                 GGUF of it does"
                    .into(),
            );
        }
        // llama.cpp never reads `truncate`, and seldom the betas, but it does read `attn_factor` and the divisors.
        let as_read = if family.tunes_yarn { yarn } else { usual };
        let implied = if ramp == as_read.ramp(dims, base, true) {
            keys.set_if_some("rope.scaling.original_context_length", original);
            keys.set("rope.scaling.factor", factor);
            keys.set("rope.scaling.type", "yarn");
            let weight = nonzero("mscale_all_dim")?.filter(|_| family.tunes_yarn);
            if family.tunes_yarn {
                keys.set("rope.scaling.yarn_beta_fast", yarn.betas[0]);
                keys.set("rope.scaling.yarn_beta_slow", yarn.betas[1]);
                keys.set_if_some("rope.scaling.yarn_log_multiplier", weight);
            }
            Yarn::magnitude(factor, 1.0) / Yarn::magnitude(factor, weight.unwrap_or(0.0))
        } else if family.rope_divisors {
            keys.set_rope_divisors(
                (0..dims / 2)
                    .map(|pair| 1.0 / Yarn::scaling(ramp, factor, pair))
                    .collect(),
            );
            1.0
        } else {
            rope.insist("beta_fast", fast)?;
            rope.insist("beta_slow", slow)?;
            return rope
                .insist("truncate", true)
                .and(Err("YaRN's settings are not numbers that it can use".into()));
        };
        keys.set_if_some(
            "rope.scaling.attn_factor",
            (magnitude != implied).then_some(magnitude / implied),
        );
        Ok(())
    }
}
