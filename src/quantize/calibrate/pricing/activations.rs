//! Prices the rounding of a matrix's input.
//!
//! On a CPU, llama.cpp rounds the input of a quantized matrix to 8 bits, in blocks as long as the weights' own: 32 numbers
//! (Q8_0) or 256 (Q8_K). One huge activation makes the steps of its whole block coarse. In some models, that does as much
//! harm as the rounding of the weights, and then the matrices that suffer most are better off in a type with short blocks.
//!
//! An error δ in a token's input adds `½·(d·δ)²` to the divergence, where d is the input's gradient.

use ggmill_kernels::Isa;

use crate::gguf::TensorType;
use crate::ops::{Pool, Rows};

const SHORT_BLOCK_LEN: usize = 32;
const LONG_BLOCK_LEN: usize = 256;
/// The largest magnitude of a rounded activation.
const MAX_LEVEL: f32 = 127.0;

/// The expected `Σₜ (dₜ·δₜ)²` of one tensor, for each length of block.
#[derive(Default)]
pub(super) struct ActivationDamage {
    short_blocks: f64,
    long_blocks: f64,
}

impl ActivationDamage {
    /// Adds some tokens' `inputs`, with their `gradients`, which count times the tokens' `factors`.
    pub fn add(&mut self, pool: &Pool, inputs: &Rows, gradients: &Rows, factors: &[f32]) {
        let damages = pool.map(inputs.rows().zip(gradients.rows()), |(x, d)| token_damage(x, d));
        for ([short, long], factor) in damages.into_iter().zip(factors) {
            self.short_blocks += f64::from(factor * factor * short);
            self.long_blocks += f64::from(factor * factor * long);
        }
    }

    /// Returns the divergence that the weights' type `ty` brings about, if the damage is that of `tokens` tokens.
    pub fn price(&self, ty: TensorType, tokens: usize) -> f64 {
        let damage = match ty.layout().block_len {
            1 => 0.0,
            LONG_BLOCK_LEN => self.long_blocks,
            _ => self.short_blocks,
        };
        damage / (2.0 * tokens as f64)
    }
}

/// Returns the expected `(d·δ)²` of one token's `input`, in short blocks and in long ones.
fn token_damage(input: &[f32], gradient: &[f32]) -> [f32; 2] {
    let isa = Isa::best();
    let mut damages = [0.0; 2];
    for (long_block, gradient) in input.chunks(LONG_BLOCK_LEN).zip(gradient.chunks(LONG_BLOCK_LEN)) {
        let long_peak = isa.largest_magnitude(long_block);
        for (x, d) in long_block.chunks(SHORT_BLOCK_LEN).zip(gradient.chunks(SHORT_BLOCK_LEN)) {
            let short_peak = isa.largest_magnitude(x);
            // A number that is far smaller than the step becomes zero, so its error is only the number itself.
            let typical_square = (isa.dot(x, x) - short_peak * short_peak).max(0.0) / x.len() as f32;
            let sensitivity = isa.dot(d, d);
            for (damage, peak) in damages.iter_mut().zip([short_peak, long_peak]) {
                *damage += sensitivity * typical_square.min((peak / MAX_LEVEL).powi(2) / 12.0);
            }
        }
    }
    damages
}

#[cfg(test)]
mod tests {
    use super::super::super::reference::noise;
    use super::*;

    #[test]
    fn the_price_is_half_the_mean_square_of_what_really_rounding_the_inputs_changes() {
        const TOKENS: usize = 2000;
        let mut random = fastrand::Rng::with_seed(0);
        let (mut inputs, gradients) = (noise(&mut random, TOKENS, 512), noise(&mut random, TOKENS, 512));
        for row in inputs.rows_mut() {
            row[70] = 8.0 + random.f32();
        }
        let mut damage = ActivationDamage::default();
        damage.add(&Pool::new(1), &inputs, &gradients, &[1.0; TOKENS]);

        for (ty, block_len) in [(TensorType::IQ4_NL, 32), (TensorType::IQ4_XS, 256)] {
            let mut total = 0.0;
            for (input, gradient) in inputs.rows().zip(gradients.rows()) {
                let mut change = 0.0;
                for (x, d) in input.chunks(block_len).zip(gradient.chunks(block_len)) {
                    let step = x.iter().fold(0.0, |peak: f32, x| peak.max(x.abs())) / 127.0;
                    for (x, d) in x.iter().zip(d) {
                        change += d * ((x / step).round() * step - x);
                    }
                }
                total += f64::from(change * change);
            }
            let ratio = damage.price(ty, TOKENS) / (total / (2.0 * TOKENS as f64));
            assert!((ratio - 1.0).abs() < 0.1, "{ty}: {ratio}");
        }
        assert_eq!(damage.price(TensorType::F16, TOKENS), 0.0);
    }
}
