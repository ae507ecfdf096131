//! The softmax over a row of logits, for sampling, logprobs, perplexity and KL divergence.

use ggmill_kernels::Isa;

/// The number of terms that are summed in f32 before the sum is carried on in f64. Sums this short lose no precision
/// that shows.
const F32_SUM_LEN: usize = 1024;

/// The softmax of a row of logits, without the final division: the probability of token `i` is `odds[i] / mass`.
pub(crate) struct Softmax {
    /// The unnormalized probabilities, `exp(logit − top)`.
    pub exponentials: Vec<f32>,
    /// The sum of the unnormalized probabilities.
    pub sum: f64,
    /// The greatest logit.
    pub max_logit: f32,
    /// The log-sum-exp of the logits. Subtracting it from a logit gives that token's logprob.
    pub log_sum_exp: f32,
}

impl Softmax {
    pub fn of(logits: &[f32]) -> Self {
        let isa = Isa::best();
        let mut exponentials = logits.to_vec();
        let max_logit = isa.max(logits, f32::MIN);
        let sum: f64 = exponentials
            .chunks_mut(F32_SUM_LEN)
            .map(|chunk| f64::from(isa.exponentiate(chunk, max_logit)))
            .sum();
        Self {
            exponentials,
            sum,
            max_logit,
            log_sum_exp: max_logit + sum.ln() as f32,
        }
    }
}
