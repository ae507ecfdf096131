//! Scores one model's prediction of one token.

use crate::tokenizer::Token;
use ggmill_kernels::Isa;

/// llama-perplexity leaves out of the divergence what the base model finds less likely than this.
const LOG_PROBABILITY_FLOOR: f32 = -16.0;

#[derive(Clone, Copy)]
pub(crate) struct Score {
    /// The negative logarithm of the probability given to the token that came.
    pub surprise: f64,
    /// KL divergence from the base model's prediction.
    pub divergence: f64,
    pub same_top: bool,
}

impl Score {
    pub fn is_finite(self) -> bool {
        (self.surprise + self.divergence).is_finite()
    }
}

pub(crate) struct Prediction<'a> {
    logits: &'a [f32],
    /// Probabilities, times `mass`.
    odds: Vec<f32>,
    mass: f64,
    /// What turns a logit into a log-probability.
    offset: f32,
    top: Option<usize>,
}

impl<'a> Prediction<'a> {
    pub fn new(logits: &'a [f32]) -> Self {
        let isa = Isa::best();
        let mut odds = logits.to_vec();
        let max = isa.max(logits, f32::MIN);
        // Sums of f32 are kept short, so that they lose nothing that shows.
        let mass: f64 = odds
            .chunks_mut(1024)
            .map(|part| f64::from(isa.exponentiate(part, max)))
            .sum();
        let top = logits.iter().position(|&logit| logit == max);
        Self {
            logits,
            odds,
            mass,
            offset: max + mass.ln() as f32,
            top,
        }
    }

    pub fn score(&self, target: Token, base: &Self) -> Score {
        let mut gaps = [0.0; 1024];
        let parts = base
            .logits
            .chunks(gaps.len())
            .zip(self.logits.chunks(gaps.len()))
            .zip(base.odds.chunks(gaps.len()));
        let weighted_gaps = parts.map(|((base_logits, logits), odds)| {
            for ((gap, base_logit), logit) in gaps.iter_mut().zip(base_logits).zip(logits) {
                let expected = base_logit - base.offset;
                *gap = if expected > LOG_PROBABILITY_FLOOR {
                    expected - (logit - self.offset)
                } else {
                    0.0
                };
            }
            f64::from(Isa::best().dot(odds, &gaps[..odds.len()]))
        });
        Score {
            surprise: f64::from(self.offset - self.logits[target as usize]),
            divergence: weighted_gaps.fold(0.0, |sum, part| sum + part) / base.mass,
            same_top: self.top == base.top,
        }
    }
}
