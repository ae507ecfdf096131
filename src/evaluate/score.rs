//! Scores a model's logits for one token, against the token that actually follows and against the base model's logits.
//!
//! The definitions are those of `llama-perplexity --kl-divergence`. `scorer.rs` computes a [`Score`] for each token of
//! a text, and `statistics.rs` averages those into perplexity, mean KL divergence and top-1 agreement.

use ggmill_kernels::Isa;

use crate::ops::Softmax;
use crate::tokenizer::Token;

/// As in llama-perplexity, a token adds to the KL divergence only if its logprob under the base model is above this.
const MIN_BASE_LOGPROB: f32 = -16.0;
/// The KL divergence is summed in F32 over this many tokens of the vocabulary at a time, and those sums are added in
/// F64.
const SUM_CHUNK_LEN: usize = 1024;

/// The measures of one model's prediction at one position of a text.
#[derive(Clone, Copy)]
pub(crate) struct Score {
    /// The negative log-likelihood of the token that actually follows, in nats.
    pub nll: f64,
    /// The KL divergence `KL(base || model)` between the two next-token distributions, in nats.
    pub divergence: f64,
    /// Whether the model and the base agree on the most likely token.
    pub same_top_token: bool,
}

impl Score {
    /// Returns false if the score holds NaN or infinity, which means that the logits did.
    pub fn is_finite(self) -> bool {
        (self.nll + self.divergence).is_finite()
    }
}

/// One model's distribution over the next token, at one position of a text.
pub(crate) struct Prediction<'a> {
    /// The logit of each token of the vocabulary.
    logits: &'a [f32],
    softmax: Softmax,
    /// The id of the most likely token. It can be `None` only if the logits are not finite.
    top_token: Option<usize>,
}

impl<'a> Prediction<'a> {
    pub fn new(logits: &'a [f32]) -> Self {
        let softmax = Softmax::of(logits);
        let top_token = logits.iter().position(|&logit| logit == softmax.max_logit);
        Self {
            logits,
            softmax,
            top_token,
        }
    }

    /// Scores this prediction, given the `target` token that actually follows and the `base` model's prediction.
    pub fn score(&self, target: Token, base: &Self) -> Score {
        Score {
            nll: f64::from(self.softmax.log_sum_exp - self.logits[target as usize]),
            divergence: self.kl_divergence_from(base),
            same_top_token: self.top_token == base.top_token,
        }
    }

    /// Returns the sum over the vocabulary of `p * (ln p - ln q)`, where `p` is a token's probability under `base` and
    /// `q` is its probability under this prediction.
    pub fn kl_divergence_from(&self, base: &Self) -> f64 {
        let mut log_ratios = [0.0; SUM_CHUNK_LEN];
        let mut sum = 0.0;
        let logit_chunks = base.logits.chunks(SUM_CHUNK_LEN).zip(self.logits.chunks(SUM_CHUNK_LEN));
        // These weights are the base's probabilities before normalization, which is applied once at the end.
        let weight_chunks = base.softmax.exponentials.chunks(SUM_CHUNK_LEN);
        for ((base_logits, logits), weights) in logit_chunks.zip(weight_chunks) {
            for ((log_ratio, base_logit), logit) in log_ratios.iter_mut().zip(base_logits).zip(logits) {
                let base_logprob = base_logit - base.softmax.log_sum_exp;
                *log_ratio = if base_logprob > MIN_BASE_LOGPROB {
                    base_logprob - (logit - self.softmax.log_sum_exp)
                } else {
                    0.0
                };
            }
            sum += f64::from(Isa::best().dot(weights, &log_ratios[..weights.len()]));
        }
        sum / base.softmax.sum
    }
}
