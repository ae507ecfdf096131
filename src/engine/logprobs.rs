//! The logprobs that the server reports for a token, and the top-k selection that they share with the sampler.

use std::cmp::Ordering;

use crate::ops::Softmax;
use crate::tokenizer::Token;

/// [`top_logits`] prunes its candidates whenever it has this many times as many as it was asked for.
const PRUNE_FACTOR: usize = 4;

/// The logprobs at one position. They are the natural logarithms of the model's own probabilities, before any bias,
/// penalty, filter or temperature.
#[cfg_attr(not(feature = "server"), allow(dead_code))]
pub(crate) struct Logprobs {
    /// The logprob and the id of the token that was sampled there, or that the prompt has there.
    pub chosen: (f32, Token),
    /// The logprobs and ids of the likeliest tokens, likeliest first.
    pub likeliest: Vec<(f32, Token)>,
}

impl Logprobs {
    /// Computes the logprobs of `chosen`, and of the `top_count` likeliest tokens, from one row of logits.
    pub(super) fn from_logits(logits: &[f32], chosen: Token, top_count: usize) -> Self {
        let log_sum_exp = Softmax::of(logits).log_sum_exp;
        let top = top_logits(logits, top_count, f32::NEG_INFINITY);
        Self {
            chosen: (logits[chosen as usize] - log_sum_exp, chosen),
            // `into_iter` would collect in place, and so keep the list's spare capacity for as long as the response.
            likeliest: top.iter().map(|&(logit, token)| (logit - log_sum_exp, token)).collect(),
        }
    }
}

/// Orders pairs of a logit and its token by descending logit. A tie goes to the lower token.
fn by_descending_logit(a: &(f32, Token), b: &(f32, Token)) -> Ordering {
    b.0.total_cmp(&a.0).then(a.1.cmp(&b.1))
}

/// Returns the `k` greatest logits that are at least `min_logit`, each with its token, greatest first.
pub(super) fn top_logits(logits: &[f32], k: usize, mut min_logit: f32) -> Vec<(f32, Token)> {
    let mut candidates = Vec::new();
    if k == 0 {
        return candidates;
    }
    for (&logit, token) in logits.iter().zip(0..) {
        if logit >= min_logit {
            candidates.push((logit, token));
            // Pruning to the best k from time to time raises the threshold, so that most tokens cost one comparison.
            if candidates.len() == k.saturating_mul(PRUNE_FACTOR) {
                let (_, &mut (kth_logit, _), _) = candidates.select_nth_unstable_by(k - 1, by_descending_logit);
                min_logit = kth_logit;
                candidates.truncate(k);
            }
        }
    }
    candidates.sort_unstable_by(by_descending_logit);
    candidates.truncate(k);
    candidates
}
