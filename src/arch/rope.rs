//! How a layer encodes positions.

use super::Keys;

/// Which two dimensions of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RopePairs {
    Adjacent,
    Halves,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Rope {
    /// How many of a head's dimensions turn.
    pub dims: usize,
    pub base: f32,
    /// Positions are divided by this.
    pub factor: f32,
    pub yarn: Option<Yarn>,
    /// Multiplies the cosines and sines, beyond what YaRN does by itself.
    pub attention_factor: f32,
    /// Whether the `rope_freqs` tensor, if there is one, divides the angles.
    pub uses_divisors: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Yarn {
    pub original_context: usize,
    /// The turns within that context at which pairs begin to be slowed, and at which they are in full.
    pub betas: [f32; 2],
}

impl Yarn {
    pub const USUAL_BETAS: [f32; 2] = [32.0, 1.0];

    /// What YaRN multiplies the cosines and sines by.
    pub fn magnitude(factor: f32, weight: f32) -> f32 {
        if factor > 1.0 {
            1.0 + 0.1 * weight * factor.ln()
        } else {
            1.0
        }
    }

    /// The first pair that is slowed at all, and the first that is slowed in full.
    pub fn ramp(self, dims: usize, base: f32, truncates: bool) -> [f32; 2] {
        let pair_that_turns = |times: f32| {
            dims as f32 * (self.original_context as f32 / (std::f32::consts::TAU * times)).ln() / (2.0 * base.ln())
        };
        let [low, high] = self.betas.map(pair_that_turns);
        let [low, high] = if truncates {
            [low.floor(), high.ceil()]
        } else {
            [low, high]
        };
        [low.max(0.0), high.min(dims as f32 - 1.0)]
    }

    /// What a pair's angle is multiplied by.
    pub fn scaling([low, high]: [f32; 2], factor: f32, pair: usize) -> f32 {
        let slowed = ((pair as f32 - low) / (high - low).max(0.001)).clamp(0.0, 1.0);
        1.0 - slowed + slowed / factor
    }
}

impl Rope {
    pub(super) fn read(keys: &Keys, head_dim: usize, original_context: usize) -> Result<Self, String> {
        let factor = || keys.positive_or("rope.scaling.factor", 1.0);
        let (factor, yarn) = match keys.optional::<String>("rope.scaling.type")?.as_deref() {
            Some("none") => (1.0, None),
            None | Some("linear") => (factor()?, None),
            Some("yarn") => {
                let original_context = keys.plausible("rope.scaling.original_context_length", original_context)?;
                let betas = Yarn::USUAL_BETAS;
                (
                    factor()?,
                    Some(Yarn {
                        original_context,
                        betas,
                    }),
                )
            }
            Some(other) => return Err(format!("RoPE scaling of type {other:?} is not supported")),
        };
        Ok(Self {
            dims: keys.size_or("rope.dimension_count", head_dim)?,
            base: keys.positive_or("rope.freq_base", 1e4)?,
            factor,
            yarn,
            attention_factor: keys.positive_or("rope.scaling.attn_factor", 1.0)?,
            uses_divisors: true,
        })
    }
}
