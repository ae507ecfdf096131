//! Picks the next token. The steps have llama.cpp's meanings and order: penalty, top-k, top-p, min-p, temperature.

use crate::gguf::Metadata;
use crate::tokenizer::Token;
use ggmill_kernels::Isa;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sampling {
    /// 0 or less always takes the likeliest token.
    pub temperature: f32,
    /// 0 keeps all.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub repeat_penalty: f32,
    /// How many of the latest tokens the penalty looks at.
    pub repeat_last_n: usize,
}

impl Sampling {
    /// Draws from the model's own distribution.
    pub const UNFILTERED: Self = Self {
        temperature: 1.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        repeat_penalty: 1.0,
        repeat_last_n: 0,
    };

    /// What the model's makers recommend, or else llama.cpp's defaults. A value that makes no sense counts as none.
    pub fn recommended(metadata: &Metadata) -> Self {
        let key = |name: &str| format!("general.sampling.{name}");
        let number = |name, range: std::ops::RangeInclusive<f32>| {
            metadata
                .optional(&key(name))
                .ok()
                .flatten()
                .filter(|number| range.contains(number))
        };
        let count = |name| metadata.optional(&key(name)).ok().flatten();
        Self {
            temperature: number("temp", 0.0..=f32::MAX).unwrap_or(0.8),
            top_k: count("top_k").unwrap_or(40),
            top_p: number("top_p", 0.0..=1.0).unwrap_or(0.95),
            min_p: number("min_p", 0.0..=1.0).unwrap_or(0.05),
            repeat_penalty: number("penalty_repeat", 0.01..=100.0).unwrap_or(1.0),
            repeat_last_n: count("penalty_last_n").unwrap_or(64),
        }
    }
}

pub(crate) struct Sampler {
    settings: Sampling,
    random: fastrand::Rng,
}

impl Sampler {
    pub fn new(settings: Sampling, seed: u64) -> Self {
        Self {
            settings,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    /// Uses up `logits`. `None` if they are not numbers.
    pub fn pick(&mut self, logits: &mut [f32], history: &[Token]) -> Option<Token> {
        let settings = self.settings;
        if !Isa::best().largest_magnitude(logits).is_finite() {
            return None;
        }
        let recent = std::collections::BTreeSet::from_iter(history.iter().rev().take(settings.repeat_last_n));
        for &token in recent {
            let logit = &mut logits[token as usize];
            *logit = if *logit > 0.0 {
                *logit / settings.repeat_penalty
            } else {
                *logit * settings.repeat_penalty
            };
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
        let coolness = 1.0 / self.settings.temperature.max(f32::MIN_POSITIVE);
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
        let most = if self.temperature <= 0.0 {
            1
        } else {
            if self.top_k == 0 {
                logits.len()
            } else {
                self.top_k.min(logits.len())
            }
        };
        let likelier_first = |a: &(f32, Token), b: &(f32, Token)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        let mut list = Vec::new();
        let mut floor = f32::NEG_INFINITY;
        for (&logit, token) in logits.iter().zip(0..) {
            if logit >= floor {
                list.push((logit, token));
                // Weeding out now and then raises the floor, so that most tokens cost one comparison.
                if list.len() == 4 * most {
                    floor = list.select_nth_unstable_by(most - 1, likelier_first).1.0;
                    list.truncate(most);
                }
            }
        }
        list.sort_unstable_by(likelier_first);
        list.truncate(most);

        let odds: Vec<f64> = list
            .iter()
            .map(|(logit, _)| f64::from(logit - list[0].0).exp())
            .collect();
        let mut before = 0.0;
        let enough = f64::from(self.top_p) * odds.iter().sum::<f64>();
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
        let mut sampler = Sampler::new(settings, 7);
        let mut counts = [0.0; 4];
        for _ in 0..20_000 {
            counts[sampler.pick(&mut PROBABILITIES.map(f32::ln), history).unwrap() as usize] += 1.0 / 20_000.0;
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
    }

    #[test]
    fn logits_that_are_not_numbers_give_no_token() {
        assert_eq!(
            Sampler::new(Sampling::UNFILTERED, 0).pick(&mut [0.0, f32::NAN], &[]),
            None
        );
    }
}
