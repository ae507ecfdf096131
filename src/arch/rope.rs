//! The parameters of a layer's rotary position embedding (RoPE; Su et al., "RoFormer", arXiv 2104.09864), and the
//! formulas of YaRN (Peng et al., arXiv 2309.00071), which scales it to longer contexts.
//!
//! RoPE rotates pair `i` of a head's dimensions by the angle `position * base^(-2i / dims)`. This file reads the
//! parameters from GGUF metadata. `rope_config.rs` writes them there from a config.json, and `ops/rope.rs` applies
//! them.

use std::f32::consts::TAU;

use super::Keys;

/// The frequency base of a model that gives none, as in the RoFormer paper.
pub(super) const DEFAULT_ROPE_BASE: f32 = 1e4;

/// Which two dimensions of a head are rotated together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RopePairs {
    /// Dimension `2i` is paired with `2i + 1`. llama.cpp calls this the normal type.
    Adjacent,
    /// Dimension `i` is paired with `i + dims / 2`. This is llama.cpp's NeoX type, and `rotate_half` in transformers.
    Halves,
}

/// The RoPE parameters of one attention layer.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Rope {
    /// The number of a head's dimensions that are rotated. The others pass through unchanged.
    pub dims: usize,
    /// The frequency base, which config.json calls `rope_theta`.
    pub base: f32,
    /// The factor by which the context is extended. Linear scaling divides every frequency by it, and YaRN only the
    /// low ones.
    pub factor: f32,
    /// YaRN's parameters, or `None` for linear scaling.
    pub yarn: Option<Yarn>,
    /// A factor on the cosines and sines, in addition to [`Yarn::magnitude`].
    pub attention_factor: f32,
    /// Whether the angles are divided by the `rope_freqs` tensor, if the model has one.
    pub uses_divisors: bool,
}

/// The parameters that decide which frequencies YaRN interpolates, that is, divides by the scaling factor.
///
/// The frequency of each pair is judged by the number of full rotations that it makes within the original context.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Yarn {
    /// The context length before it was extended, in tokens.
    pub original_context: usize,
    /// A pair that makes more rotations than this keeps its frequency.
    pub beta_fast: f32,
    /// A pair that makes fewer rotations than this is fully interpolated.
    pub beta_slow: f32,
}

impl Yarn {
    /// Makes the parameters with the paper's values for the two betas.
    pub fn with_default_betas(original_context: usize) -> Self {
        Self {
            original_context,
            beta_fast: 32.0,
            beta_slow: 1.0,
        }
    }

    /// Returns the factor by which YaRN multiplies the cosines and sines, when the context is extended by `factor`.
    /// `mscale` weights the logarithm, and is 1 in the paper.
    pub fn magnitude(factor: f32, mscale: f32) -> f32 {
        if factor > 1.0 {
            1.0 + 0.1 * mscale * factor.ln()
        } else {
            1.0
        }
    }

    /// Returns the pair indices `[low, high]` between which interpolation ramps up from none to full. transformers
    /// calls this the correction range. With `truncate`, it is widened to whole indices, as llama.cpp always does.
    pub fn ramp(self, dims: usize, base: f32, truncate: bool) -> [f32; 2] {
        let pair_with_rotations =
            |rotations: f32| dims as f32 * (self.original_context as f32 / (TAU * rotations)).ln() / (2.0 * base.ln());
        let mut low = pair_with_rotations(self.beta_fast);
        let mut high = pair_with_rotations(self.beta_slow);
        if truncate {
            low = low.floor();
            high = high.ceil();
        }
        [low.max(0.0), high.min(dims as f32 - 1.0)]
    }

    /// Returns the factor by which the angle of pair number `pair` is multiplied. It falls from 1 to `1 / factor`
    /// across the range `[low, high]`, which comes from [`Self::ramp`].
    pub fn scaling([low, high]: [f32; 2], factor: f32, pair: usize) -> f32 {
        let interpolated_share = ((pair as f32 - low) / (high - low).max(0.001)).clamp(0.0, 1.0);
        1.0 - interpolated_share + interpolated_share / factor
    }
}

impl Rope {
    /// Reads the RoPE parameters of a full-attention layer whose heads are `head_dim` wide.
    pub(super) fn read(keys: &Keys, head_dim: usize, original_context: usize) -> Result<Self, String> {
        let scaling_type = keys.optional::<String>("rope.scaling.type")?;
        let yarn = match scaling_type.as_deref() {
            None | Some("none" | "linear") => None,
            Some("yarn") => {
                let original_context = keys.check_size("rope.scaling.original_context_length", original_context)?;
                Some(Yarn::with_default_betas(original_context))
            }
            Some(other) => return Err(format!("RoPE scaling of type {other:?} is not supported")),
        };
        let factor = if scaling_type.as_deref() == Some("none") {
            1.0
        } else {
            keys.positive_or("rope.scaling.factor", 1.0)?
        };
        Ok(Self {
            dims: keys.size_or("rope.dimension_count", head_dim)?,
            base: keys.positive_or("rope.freq_base", DEFAULT_ROPE_BASE)?,
            factor,
            yarn,
            attention_factor: keys.positive_or("rope.scaling.attn_factor", 1.0)?,
            uses_divisors: true,
        })
    }
}
