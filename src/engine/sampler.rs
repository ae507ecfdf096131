//! Picks the next token. The steps have llama.cpp's meanings and order: penalties, top-k, top-p, min-p, temperature.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::logprobs;
use crate::gguf::Metadata;
use crate::ops::Softmax;
use crate::tokenizer::Token;
use ggmill_kernels::Isa;

/// The logit of a token that must not be picked. It is finite, since only a broken model gives one that is not.
pub(crate) const BANNED: f32 = -1e30;

/// Any hotter, and a banned token would have a chance. All others are equally likely long before this.
const MAX_TEMPERATURE: f32 = 1e20;

/// Whether any token is not banned.
pub(super) fn is_any_left(logits: &[f32]) -> bool {
    Isa::best().max(logits, BANNED) > BANNED / 2.0
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sampling {
    /// 0 or less always takes the likeliest token.
    pub temperature: f32,
    /// 0 keeps all.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub repeat_penalty: f32,
    /// Taken from the logit of each recent token.
    pub presence_penalty: f32,
    /// Taken from it for each time that it came.
    pub frequency_penalty: f32,
    /// How many of the latest tokens the penalties look at.
    pub repeat_last_n: usize,
}

impl Sampling {
    pub const TEMPERATURES: RangeInclusive<f32> = 0.0..=f32::MAX;
    /// For `top_p` and `min_p`.
    pub const SHARES: RangeInclusive<f32> = 0.0..=1.0;
    pub const REPEAT_PENALTIES: RangeInclusive<f32> = 0.01..=100.0;
    /// For presence and for frequency.
    pub const PENALTIES: RangeInclusive<f32> = -100.0..=100.0;

    /// Draws from the model's own distribution.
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

    /// What the model's makers recommend, or else llama.cpp's defaults. A value that makes no sense counts as none.
    pub fn recommended(metadata: &Metadata) -> Self {
        let key = |name: &str| format!("general.sampling.{name}");
        let number = |name, range: RangeInclusive<f32>| {
            metadata
                .optional(&key(name))
                .ok()
                .flatten()
                .filter(|number| range.contains(number))
        };
        let count = |name| metadata.optional(&key(name)).ok().flatten();
        Self {
            temperature: number("temp", Self::TEMPERATURES).unwrap_or(0.8),
            top_k: count("top_k").unwrap_or(40),
            top_p: number("top_p", Self::SHARES).unwrap_or(0.95),
            min_p: number("min_p", Self::SHARES).unwrap_or(0.05),
            repeat_penalty: number("penalty_repeat", Self::REPEAT_PENALTIES).unwrap_or(1.0),
            repeat_last_n: count("penalty_last_n").unwrap_or(64),
            ..Self::UNFILTERED
        }
    }
}

pub(crate) struct Sampler {
    settings: Sampling,
    random: fastrand::Rng,
}

impl Sampler {
    /// Without a seed, it takes a random one.
    pub fn new(settings: Sampling, seed: Option<u64>) -> Self {
        Self {
            settings,
            random: seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed),
        }
    }

    /// Uses up `logits`, and never picks one of `suppressed`. `None` if they are not numbers, or no token is left.
    pub fn pick(&mut self, logits: &mut [f32], history: &[Token], suppressed: &[Token]) -> Option<Token> {
        let settings = self.settings;
        if !Isa::best().largest_magnitude(logits).is_finite() {
            return None;
        }
        for &token in suppressed {
            logits[token as usize] = BANNED;
        }
        if !suppressed.is_empty() && !is_any_left(logits) {
            return None;
        }
        let mut recent = BTreeMap::new();
        for &token in history.iter().rev().take(settings.repeat_last_n) {
            *recent.entry(token).or_insert(0.0) += 1.0;
        }
        for (token, times) in recent {
            let logit = &mut logits[token as usize];
            *logit = if *logit > 0.0 {
                *logit / settings.repeat_penalty
            } else {
                *logit * settings.repeat_penalty
            };
            *logit -= settings.presence_penalty + times * settings.frequency_penalty;
        }
        if settings.temperature > 0.0 && settings.top_k == 0 && settings.top_p >= 1.0 && settings.min_p <= 0.0 {
            return Some(self.draw(logits) as Token);
        }
        let (mut logits, tokens): (Vec<f32>, Vec<Token>) = settings.shortlist(logits).into_iter().unzip();
        Some(tokens[if tokens.len() > 1 { self.draw(&mut logits) } else { 0 }])
    }

    fn draw(&mut self, logits: &mut [f32]) -> usize {
        const RUN: usize = 256;
        let isa = Isa::best();
        let coolness = 1.0 / self.settings.temperature.clamp(f32::MIN_POSITIVE, MAX_TEMPERATURE);
        let top = isa.max(logits, f32::MIN);
        logits.iter_mut().for_each(|logit| *logit = (*logit - top) * coolness);
        // First a run of tokens by its total, then a token within it, so that no long sum is done one by one.
        let totals: Vec<f32> = logits.chunks_mut(RUN).map(|run| isa.exponentiate(run, 0.0)).collect();
        let run = self.by_weight(&totals) * RUN;
        run + self.by_weight(&logits[run..logits.len().min(run + RUN)])
    }

    fn by_weight(&mut self, weights: &[f32]) -> usize {
        let mut left = self.random.f64() * weights.iter().map(|&weight| f64::from(weight)).sum::<f64>();
        let reached = weights.iter().position(|&weight| {
            left -= f64::from(weight);
            left < 0.0
        });
        reached.unwrap_or(0)
    }
}

impl Sampling {
    /// The logits and tokens that pass the filters, likeliest first. There is always one.
    fn shortlist(self, logits: &[f32]) -> Vec<(f32, Token)> {
        let (mut list, log_total) = match self.top_k {
            _ if self.temperature <= 0.0 => return logprobs::likeliest(logits, 1, f32::NEG_INFINITY),
            0 => {
                // All tokens below this share together could not make up what top-p leaves out, so they need no sorting.
                let least_share = (1.0 - self.top_p).max(0.0) / (2 * logits.len()) as f32;
                let Softmax {
                    offset: log_total, top, ..
                } = Softmax::of(logits);
                let floor = (log_total + least_share.ln()).max(top + self.min_p.ln() - 1.0).min(top);
                (logprobs::likeliest(logits, usize::MAX, floor), Some(log_total))
            }
            most => (logprobs::likeliest(logits, most, f32::NEG_INFINITY), None),
        };

        let odds: Vec<f64> = list
            .iter()
            .map(|(logit, _)| f64::from(logit - list[0].0).exp())
            .collect();
        let mut before = 0.0;
        let total = log_total.map_or_else(|| odds.iter().sum(), |log_total| f64::from(log_total - list[0].0).exp());
        let enough = f64::from(self.top_p) * total;
        let passing = odds.iter().take_while(|&&odds| {
            let needed = before < enough;
            before += odds;
            needed && odds >= self.min_p.into()
        });
        list.truncate(passing.count().max(1));
        list
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 4] = [0.1, 0.4, 0.2, 0.3];

    fn assert_shares(settings: Sampling, history: &[Token], weights: [f32; 4]) {
        let mut sampler = Sampler::new(settings, Some(7));
        let mut counts = [0.0; 4];
        for _ in 0..20_000 {
            counts[sampler.pick(&mut PROBABILITIES.map(f32::ln), history, &[]).unwrap() as usize] += 1.0 / 20_000.0;
        }
        for (count, weight) in counts.into_iter().zip(weights) {
            let expected = weight / weights.iter().sum::<f32>();
            assert!(
                (count - expected).abs() < 0.012 && (count == 0.0) == (weight == 0.0),
                "{settings:?}: {counts:?}"
            );
        }
    }

    #[test]
    fn each_setting_gives_its_distribution() {
        let all = Sampling::UNFILTERED;
        assert_shares(all, &[], PROBABILITIES);
        assert_shares(
            Sampling {
                temperature: 0.5,
                ..all
            },
            &[],
            PROBABILITIES.map(|p| p * p),
        );
        assert_shares(
            Sampling {
                temperature: 0.0,
                ..all
            },
            &[],
            [0.0, 1.0, 0.0, 0.0],
        );
        assert_shares(Sampling { top_k: 3, ..all }, &[], [0.0, 0.4, 0.2, 0.3]);
        assert_shares(Sampling { top_p: 0.65, ..all }, &[], [0.0, 0.4, 0.0, 0.3]);
        assert_shares(Sampling { min_p: 0.45, ..all }, &[], [0.0, 0.4, 0.2, 0.3]);
        // Filters see the probabilities before temperature, and top-p those that top-k left.
        assert_shares(
            Sampling {
                min_p: 0.45,
                temperature: 0.5,
                ..all
            },
            &[],
            [0.0, 0.16, 0.04, 0.09],
        );
        assert_shares(
            Sampling {
                top_k: 2,
                top_p: 0.5,
                ..all
            },
            &[],
            [0.0, 1.0, 0.0, 0.0],
        );
        // A negative logit is multiplied by the penalty, once, and only within the window.
        assert_shares(
            Sampling {
                repeat_penalty: 2.0,
                repeat_last_n: 2,
                ..all
            },
            &[3, 1, 1],
            [0.1, 0.16, 0.2, 0.3],
        );
        let halving = std::f32::consts::LN_2;
        assert_shares(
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
                    sampler.pick(&mut [9.0, 0.0, 9.0, 0.0], &[], &[0, 2]),
                    Some(1 | 3)
                ));
            }
            assert_eq!(sampler.pick(&mut [1.0, BANNED], &[], &[0]), None);
        }
    }

    #[test]
    fn logits_that_are_not_numbers_give_no_token() {
        assert_eq!(
            Sampler::new(Sampling::UNFILTERED, None).pick(&mut [0.0, f32::NAN], &[], &[]),
            None
        );
    }
}
