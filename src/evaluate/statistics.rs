//! From the scores of single tokens to figures with error bars.

use super::Score;

/// A measured figure.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Estimate {
    /// The figure.
    pub value: f64,
    /// Its standard error, taking the tokens as independent.
    pub standard_error: f64,
}

impl Estimate {
    pub(crate) fn mean_of(samples: impl Iterator<Item = f64> + Clone) -> Self {
        let count = samples.clone().count() as f64;
        let value = samples.clone().sum::<f64>() / count;
        let variance = samples.map(|sample| (sample - value).powi(2)).sum::<f64>() / (count - 1.0).max(1.0);
        Self {
            value,
            standard_error: (variance / count).sqrt(),
        }
    }

    fn exp(self) -> Self {
        Self {
            value: self.value.exp(),
            standard_error: self.value.exp() * self.standard_error,
        }
    }
}

/// How one model compares with the base.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Comparison {
    /// The model's own perplexity.
    pub perplexity: Estimate,
    /// That over the base's.
    pub perplexity_ratio: Estimate,
    /// The mean KL divergence of its predictions from the base's, in nats.
    pub kld_mean: Estimate,
    /// The divergence that 99% of tokens stay below.
    pub kld_p99: f64,
    /// The share of tokens, from 0 to 1, where both find the same token likeliest.
    pub top1_agreement: Estimate,
}

/// The result of [`validate`](super::validate).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The perplexity of the base.
    pub perplexity: Estimate,
    /// One for each model, in order.
    pub models: Vec<Comparison>,
    /// How many tokens were scored.
    pub tokens: usize,
    /// In how many chunks.
    pub chunks: usize,
}

fn perplexity(scores: &[Score]) -> Estimate {
    Estimate::mean_of(scores.iter().map(|score| score.surprise)).exp()
}

/// Interpolates between the neighbours in sorted order.
fn percentile(mut samples: Vec<f64>, fraction: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    let at = fraction * (samples.len() - 1) as f64;
    samples[at.floor() as usize] * (1.0 - at.fract()) + samples[at.ceil() as usize] * at.fract()
}

impl Report {
    /// `scores` has a list for the base, then one for each model.
    pub(crate) fn new(scores: &[Vec<Score>], chunks: usize) -> Self {
        let base = &scores[0];
        let compare = |scores: &Vec<Score>| Comparison {
            perplexity: perplexity(scores),
            // Pairing the tokens cancels what both models find hard.
            perplexity_ratio: Estimate::mean_of(
                scores.iter().zip(base).map(|(own, base)| own.surprise - base.surprise),
            )
            .exp(),
            kld_mean: Estimate::mean_of(scores.iter().map(|score| score.divergence)),
            kld_p99: percentile(scores.iter().map(|score| score.divergence).collect(), 0.99),
            top1_agreement: Estimate::mean_of(scores.iter().map(|score| f64::from(u8::from(score.same_top)))),
        };
        Self {
            perplexity: perplexity(base),
            models: scores[1..].iter().map(compare).collect(),
            tokens: base.len(),
            chunks,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::Prediction;
    use super::*;

    #[test]
    fn a_mean_has_the_textbook_standard_error() {
        let mean = Estimate::mean_of([2.0, 4.0, 4.0, 6.0].into_iter());
        assert_eq!(mean.value, 4.0);
        assert!((mean.standard_error - (8.0f64 / 3.0 / 4.0).sqrt()).abs() < 1e-12);
    }

    #[test]
    fn a_percentile_interpolates() {
        assert!((percentile(vec![30.0, 10.0, 20.0], 0.99) - 29.8).abs() < 1e-9);
    }

    #[test]
    fn divergence_and_surprise_follow_their_definitions() {
        let p = [0.5f32, 0.3, 0.2];
        let q = [0.1f32, 0.6, 0.3];
        let base = p.map(|p| p.ln() + 3.0);
        let other = q.map(|q| q.ln() - 7.0);
        let score = Prediction::new(&other).score(1, &Prediction::new(&base));
        let expected: f32 = p.iter().zip(q).map(|(p, q)| p * (p / q).ln()).sum();
        assert!((score.divergence - f64::from(expected)).abs() < 1e-5);
        assert!((score.surprise + 0.6f64.ln()).abs() < 1e-5);
        assert!(!score.same_top);
    }
}
