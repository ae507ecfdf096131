//! How likely a token was, and which were likeliest.

use crate::ops::Softmax;
use crate::tokenizer::Token;

/// Natural logarithms of the model's own probabilities, before any sampling.
#[cfg_attr(not(feature = "server"), allow(dead_code))]
pub(crate) struct Logprobs {
    pub chosen: (f32, Token),
    pub likeliest: Vec<(f32, Token)>,
}

impl Logprobs {
    pub(super) fn of(logits: &[f32], chosen: Token, alternatives: usize) -> Self {
        let log_total = Softmax::of(logits).offset;
        let normalized = |(logit, token): (f32, Token)| (logit - log_total, token);
        let likeliest = likeliest(logits, alternatives, f32::NEG_INFINITY);
        Self {
            chosen: normalized((logits[chosen as usize], chosen)),
            // Collecting in place would keep the list's spare room for as long as the response.
            likeliest: likeliest.iter().copied().map(normalized).collect(),
        }
    }
}

/// The `most` greatest logits that reach `floor`, with their tokens, greatest first.
pub(super) fn likeliest(logits: &[f32], most: usize, mut floor: f32) -> Vec<(f32, Token)> {
    let likelier_first = |a: &(f32, Token), b: &(f32, Token)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
    let mut list = Vec::new();
    if most == 0 {
        return list;
    }
    for (&logit, token) in logits.iter().zip(0..) {
        if logit >= floor {
            list.push((logit, token));
            // Weeding out now and then raises the floor, so that most tokens cost one comparison.
            if list.len() == most.saturating_mul(4) {
                floor = list.select_nth_unstable_by(most - 1, likelier_first).1.0;
                list.truncate(most);
            }
        }
    }
    list.sort_unstable_by(likelier_first);
    list.truncate(most);
    list
}
