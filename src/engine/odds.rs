//! How likely a token was, and which were likeliest.

use ggmill_kernels::Isa;

use crate::tokenizer::Token;

/// Natural logarithms of the model's own probabilities, before any sampling.
#[cfg_attr(not(feature = "server"), allow(dead_code))]
pub(crate) struct Odds {
    pub chosen: (f32, Token),
    pub likeliest: Vec<(f32, Token)>,
}

impl Odds {
    pub(super) fn of(logits: &[f32], chosen: Token, alternatives: usize) -> Self {
        let log_total = log_sum_exp(logits);
        let normalized = |(logit, token): (f32, Token)| (logit - log_total, token);
        let likeliest = likeliest(logits, alternatives, f32::NEG_INFINITY);
        Self {
            chosen: normalized((logits[chosen as usize], chosen)),
            likeliest: likeliest.into_iter().map(normalized).collect(),
        }
    }
}

pub(super) fn log_sum_exp(logits: &[f32]) -> f32 {
    let isa = Isa::best();
    let top = isa.max(logits, f32::MIN);
    let mut buffer = [0.0; 1024];
    let totals = logits.chunks(buffer.len()).map(|run| {
        let copy = &mut buffer[..run.len()];
        copy.copy_from_slice(run);
        f64::from(isa.exponentiate(copy, top))
    });
    top + totals.sum::<f64>().ln() as f32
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
