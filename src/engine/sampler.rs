//! Samples the next token from a row of logits.
//!
//! The steps have llama.cpp's meanings and order: penalties, top-k, top-p, min-p, and then temperature. The decoder
//! calls this once for each token of a reply, after it has applied any logit biases and grammar.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use ggmill_kernels::Isa;

use super::logprobs::top_logits;
use crate::gguf::Metadata;
use crate::ops::Softmax;
use crate::tokenizer::Token;

/// The logit of a token that must not be sampled. It is finite, so that an infinite logit always means a broken model.
pub(crate) const BANNED: f32 = -1e30;

/// The highest temperature that is applied. Above it, a banned token would have a chance, and all other tokens are
/// equally likely long before it.
const MAX_TEMPERATURE: f32 = 1e20;

/// The number of tokens in each bucket of the two-level draw in [`Sampler::draw`].
const BUCKET_LEN: usize = 256;

/// Tells whether any token is not banned. A bias or a penalty may have moved a banned logit a little.
pub(super) fn has_allowed_token(logits: &[f32]) -> bool {
    Isa::best().max(logits, BANNED) > BANNED / 2.0
}

/// The parameters of sampling.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sampling {
    /// The divisor of the logits. A temperature of 0 or less means greedy decoding.
    pub temperature: f32,
    /// Keeps only this many of the likeliest tokens. A value of 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest of the likeliest tokens whose probabilities add up to this. A value of 1 keeps all.
    pub top_p: f32,
    /// Keeps the tokens whose probability is at least this fraction of the likeliest token's. A value of 0 keeps all.
    pub min_p: f32,
    /// Divides the logit of each recent token if that is positive, and multiplies it otherwise.
    pub repeat_penalty: f32,
    /// The amount that is subtracted once from the logit of each recent token.
    pub presence_penalty: f32,
    /// The amount that is subtracted from a recent token's logit for each time that it occurred.
    pub frequency_penalty: f32,
    /// The number of latest tokens that count as recent for the three penalties.
    pub repeat_last_n: usize,
}

impl Sampling {
    /// The valid values of `temperature`.
    pub const TEMPERATURES: RangeInclusive<f32> = 0.0..=f32::MAX;
    /// The valid values of `top_p` and `min_p`.
    pub const PROBABILITIES: RangeInclusive<f32> = 0.0..=1.0;
    /// The valid values of `repeat_penalty`.
    pub const REPEAT_PENALTIES: RangeInclusive<f32> = 0.01..=100.0;
    /// The valid values of `presence_penalty` and `frequency_penalty`.
    pub const PENALTIES: RangeInclusive<f32> = -100.0..=100.0;

    /// The parameters that sample from the model's own distribution, unchanged.
    pub const UNFILTERED: Self = Self {
        temperature: 1.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        repeat_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        repeat_last_n: 0,
    };

    /// Returns the parameters that the model's makers recommend in the `general.sampling.*` keys. A key that is
    /// missing, of the wrong type or out of range gives llama.cpp's default.
    pub fn recommended(metadata: &Metadata) -> Self {
        let key = |name: &str| format!("general.sampling.{name}");
        let float = |name, valid: RangeInclusive<f32>, default: f32| match metadata.optional(&key(name)) {
            Ok(Some(value)) if valid.contains(&value) => value,
            _ => default,
        };
        let count = |name, default: usize| match metadata.optional(&key(name)) {
            Ok(Some(value)) => value,
            _ => default,
        };
        Self {
            temperature: float("temp", Self::TEMPERATURES, 0.8),
            top_k: count("top_k", 40),
            top_p: float("top_p", Self::PROBABILITIES, 0.95),
            min_p: float("min_p", Self::PROBABILITIES, 0.05),
            repeat_penalty: float("penalty_repeat", Self::REPEAT_PENALTIES, 1.0),
            repeat_last_n: count("penalty_last_n", 64),
            ..Self::UNFILTERED
        }
    }

    /// Applies the repeat, presence and frequency penalties to the logits of the recent tokens in `history`.
    fn apply_penalties(self, logits: &mut [f32], history: &[Token]) {
        let mut counts = BTreeMap::new();
        for &token in history.iter().rev().take(self.repeat_last_n) {
            *counts.entry(token).or_insert(0.0) += 1.0;
        }
        for (token, count) in counts {
            let logit = &mut logits[token as usize];
            if *logit > 0.0 {
                *logit /= self.repeat_penalty;
            } else {
                *logit *= self.repeat_penalty;
            }
            *logit -= self.presence_penalty + count * self.frequency_penalty;
        }
    }

    /// Tells whether every token is a candidate, in which case the logits need no sorting.
    fn keeps_all_tokens(self) -> bool {
        self.temperature > 0.0 && self.top_k == 0 && self.top_p >= 1.0 && self.min_p <= 0.0
    }

    /// Returns the logits and tokens that pass top-k, top-p and min-p, likeliest first. There is always at least one,
    /// and in greedy decoding exactly one.
    fn candidates(self, logits: &[f32]) -> Vec<(f32, Token)> {
        if self.temperature <= 0.0 {
            return top_logits(logits, 1, f32::NEG_INFINITY);
        }
        if self.top_k > 0 {
            let candidates = top_logits(logits, self.top_k, f32::NEG_INFINITY);
            // `None` makes top-p a fraction of the candidates' probability.
            return self.apply_top_p_and_min_p(candidates, None);
        }

        // Without top-k, avoid sorting the whole vocabulary. All the tokens below `negligible_probability` together
        // could not make up what top-p leaves out, and min-p has a threshold of its own, here with a margin for
        // rounding.
        let negligible_probability = (1.0 - self.top_p).max(0.0) / (2 * logits.len()) as f32;
        let Softmax {
            log_sum_exp, max_logit, ..
        } = Softmax::of(logits);
        let top_p_threshold = log_sum_exp + negligible_probability.ln();
        let min_p_threshold = max_logit + self.min_p.ln() - 1.0;
        let min_logit = top_p_threshold.max(min_p_threshold).min(max_logit);
        self.apply_top_p_and_min_p(top_logits(logits, usize::MAX, min_logit), Some(log_sum_exp))
    }

    /// Shortens `candidates`, which are sorted likeliest first, to those that pass top-p and min-p, or else to the
    /// first.
    ///
    /// Top-p is a fraction of the whole vocabulary's probability if `log_sum_exp` of all logits is given, and otherwise
    /// of the probability of the candidates.
    fn apply_top_p_and_min_p(self, mut candidates: Vec<(f32, Token)>, log_sum_exp: Option<f32>) -> Vec<(f32, Token)> {
        // A weight is a probability divided by that of the likeliest token.
        let max_logit = candidates[0].0;
        let weight_of = |logit: f32| f64::from(logit - max_logit).exp();
        let weights: Vec<f64> = candidates.iter().map(|&(logit, _)| weight_of(logit)).collect();
        let total_weight = match log_sum_exp {
            Some(log_sum_exp) => weight_of(log_sum_exp),
            None => weights.iter().sum(),
        };
        let top_p_weight = f64::from(self.top_p) * total_weight;

        let mut kept = 0;
        let mut kept_weight = 0.0;
        while kept < weights.len() && kept_weight < top_p_weight && weights[kept] >= f64::from(self.min_p) {
            kept_weight += weights[kept];
            kept += 1;
        }
        candidates.truncate(kept.max(1));
        candidates
    }
}

/// The parameters of sampling, with the random number generator of one sequence.
pub(crate) struct Sampler {
    settings: Sampling,
    random: fastrand::Rng,
}

impl Sampler {
    /// Creates a sampler. Without a `seed`, it takes a random one.
    pub fn new(settings: Sampling, seed: Option<u64>) -> Self {
        let random = match seed {
            Some(seed) => fastrand::Rng::with_seed(seed),
            None => fastrand::Rng::new(),
        };
        Self { settings, random }
    }

    /// Samples a token from `logits`, which are overwritten. `history` is the sequence so far, for the penalties, and
    /// the tokens in `suppressed` are never sampled. Returns `None` if a logit is not finite, or if no token is left.
    pub fn sample(&mut self, logits: &mut [f32], history: &[Token], suppressed: &[Token]) -> Option<Token> {
        if !Isa::best().largest_magnitude(logits).is_finite() {
            return None;
        }
        for &token in suppressed {
            logits[token as usize] = BANNED;
        }
        if !suppressed.is_empty() && !has_allowed_token(logits) {
            return None;
        }
        self.settings.apply_penalties(logits, history);
        if self.settings.keeps_all_tokens() {
            return Some(self.draw(logits) as Token);
        }
        let (mut candidate_logits, tokens): (Vec<f32>, Vec<Token>) =
            self.settings.candidates(logits).into_iter().unzip();
        if tokens.len() == 1 {
            return Some(tokens[0]);
        }
        Some(tokens[self.draw(&mut candidate_logits)])
    }

    /// Draws an index from `softmax(logits / temperature)`. The logits are overwritten.
    fn draw(&mut self, logits: &mut [f32]) -> usize {
        let isa = Isa::best();
        let inverse_temperature = 1.0 / self.settings.temperature.clamp(f32::MIN_POSITIVE, MAX_TEMPERATURE);
        let max_logit = isa.max(logits, f32::MIN);
        for logit in logits.iter_mut() {
            *logit = (*logit - max_logit) * inverse_temperature;
        }
        // Draw a bucket by its total weight, and then a token within it, so that no scalar loop runs over the whole
        // vocabulary. `exponentiate` turns the logits into weights in place.
        let bucket_weights: Vec<f32> = logits
            .chunks_mut(BUCKET_LEN)
            .map(|bucket| isa.exponentiate(bucket, 0.0))
            .collect();
        let start = self.draw_weighted(&bucket_weights) * BUCKET_LEN;
        let end = logits.len().min(start + BUCKET_LEN);
        start + self.draw_weighted(&logits[start..end])
    }

    /// Draws an index with a probability in proportion to its weight.
    fn draw_weighted(&mut self, weights: &[f32]) -> usize {
        let total: f64 = weights.iter().map(|&weight| f64::from(weight)).sum();
        let mut remaining = self.random.f64() * total;
        for (index, &weight) in weights.iter().enumerate() {
            remaining -= f64::from(weight);
            if remaining < 0.0 {
                return index;
            }
        }
        // Rounding can leave a tiny remainder.
        0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The model's distribution over a vocabulary of four tokens.
    const PROBABILITIES: [f32; 4] = [0.1, 0.4, 0.2, 0.3];

    /// Samples many times, and checks that each token's frequency is in proportion to its entry in `weights`. A token
    /// with a weight of 0 must never be sampled.
    fn assert_distribution(settings: Sampling, history: &[Token], weights: [f32; 4]) {
        const DRAWS: usize = 20_000;
        let mut sampler = Sampler::new(settings, Some(7));
        let mut frequencies = [0.0; 4];
        for _ in 0..DRAWS {
            let token = sampler.sample(&mut PROBABILITIES.map(f32::ln), history, &[]).unwrap();
            frequencies[token as usize] += 1.0 / DRAWS as f32;
        }
        for (frequency, weight) in frequencies.into_iter().zip(weights) {
            let expected = weight / weights.iter().sum::<f32>();
            assert!(
                (frequency - expected).abs() < 0.012 && (frequency == 0.0) == (weight == 0.0),
                "{settings:?}: {frequencies:?}"
            );
        }
    }

    #[test]
    fn each_setting_gives_its_distribution() {
        let all = Sampling::UNFILTERED;
        assert_distribution(all, &[], PROBABILITIES);
        assert_distribution(
            Sampling {
                temperature: 0.5,
                ..all
            },
            &[],
            PROBABILITIES.map(|p| p * p),
        );
        assert_distribution(
            Sampling {
                temperature: 0.0,
                ..all
            },
            &[],
            [0.0, 1.0, 0.0, 0.0],
        );
        assert_distribution(Sampling { top_k: 3, ..all }, &[], [0.0, 0.4, 0.2, 0.3]);
        assert_distribution(Sampling { top_p: 0.65, ..all }, &[], [0.0, 0.4, 0.0, 0.3]);
        assert_distribution(Sampling { min_p: 0.45, ..all }, &[], [0.0, 0.4, 0.2, 0.3]);
        // Filters see the probabilities before temperature, and top-p those that top-k left.
        assert_distribution(
            Sampling {
                min_p: 0.45,
                temperature: 0.5,
                ..all
            },
            &[],
            [0.0, 0.16, 0.04, 0.09],
        );
        assert_distribution(
            Sampling {
                top_k: 2,
                top_p: 0.5,
                ..all
            },
            &[],
            [0.0, 1.0, 0.0, 0.0],
        );
        // A negative logit is multiplied by the penalty, once, and only within the window.
        assert_distribution(
            Sampling {
                repeat_penalty: 2.0,
                repeat_last_n: 2,
                ..all
            },
            &[3, 1, 1],
            [0.1, 0.16, 0.2, 0.3],
        );
        let halving = std::f32::consts::LN_2;
        assert_distribution(
            Sampling {
                presence_penalty: halving,
                frequency_penalty: halving,
                repeat_last_n: 3,
                ..all
            },
            &[3, 1, 1],
            [0.1, 0.4 / 8.0, 0.2, 0.3 / 4.0],
        );
    }

    #[test]
    fn a_suppressed_token_is_never_picked() {
        for (temperature, top_k) in [(0.0, 0), (1.0, 0), (1.0, 4), (f32::MAX, 0)] {
            let settings = Sampling {
                temperature,
                top_k,
                ..Sampling::UNFILTERED
            };
            let mut sampler = Sampler::new(settings, Some(7));
            for _ in 0..1000 {
                assert!(matches!(
                    sampler.sample(&mut [9.0, 0.0, 9.0, 0.0], &[], &[0, 2]),
                    Some(1 | 3)
                ));
            }
            assert_eq!(sampler.sample(&mut [1.0, BANNED], &[], &[0]), None);
        }
    }

    #[test]
    fn logits_that_are_not_numbers_give_no_token() {
        assert_eq!(
            Sampler::new(Sampling::UNFILTERED, None).sample(&mut [0.0, f32::NAN], &[], &[]),
            None
        );
    }
}
