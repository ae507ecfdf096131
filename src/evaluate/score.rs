//! Scores one model's prediction of one token.

use crate::ops::Softmax;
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
    softmax: Softmax,
    top: Option<usize>,
}

impl<'a> Prediction<'a> {
    pub fn new(logits: &'a [f32]) -> Self {
        let softmax = Softmax::of(logits);
        let top = logits.iter().position(|&logit| logit == softmax.top);
        Self { logits, softmax, top }
    }

    pub fn score(&self, target: Token, base: &Self) -> Score {
        let mut gaps = [0.0; 1024];
        let parts = base
            .logits
            .chunks(gaps.len())
            .zip(self.logits.chunks(gaps.len()))
            .zip(base.softmax.odds.chunks(gaps.len()));
        let weighted_gaps = parts.map(|((base_logits, logits), odds)| {
            for ((gap, base_logit), logit) in gaps.iter_mut().zip(base_logits).zip(logits) {
                let expected = base_logit - base.softmax.offset;
                *gap = if expected > LOG_PROBABILITY_FLOOR {
                    expected - (logit - self.softmax.offset)
                } else {
                    0.0
                };
            }
            f64::from(Isa::best().dot(odds, &gaps[..odds.len()]))
        });
        Score {
            surprise: f64::from(self.softmax.offset - self.logits[target as usize]),
            divergence: weighted_gaps.fold(0.0, |sum, part| sum + part) / base.softmax.mass,
            same_top: self.top == base.top,
        }
    }
}
