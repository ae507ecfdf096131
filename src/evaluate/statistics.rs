//! Aggregates the scores of single tokens into the figures that a validation reports: perplexity, its ratio to the base
//! model's, KL divergence and top-1 agreement. Each mean comes with its standard error.

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use super::Score;

/// With fewer examples than this, the spread between them is too poorly known, and error bars fall back on single tokens.
const MIN_EXAMPLES: usize = 8;

/// The scores of one model on one text, or on several.
#[derive(Default)]
pub(super) struct TextScores {
    /// The score of each token, one example (a chunk or a conversation) after another.
    pub scores: Vec<Score>,
    /// The number of those scores that belong to each example. None is 0.
    pub example_lens: Vec<usize>,
}

impl TextScores {
    /// Concatenates the scores on several texts.
    pub fn join(texts: &[Self]) -> Self {
        let mut all = Self::default();
        for text in texts {
            all.scores.extend(&text.scores);
            all.example_lens.extend(&text.example_lens);
        }
        all
    }

    /// Returns the perplexity, which is the exponential of the mean negative log-likelihood.
    pub fn perplexity(&self) -> Estimate {
        Estimate::mean_by_example(self.scores.iter().map(|score| score.nll), &self.example_lens).exp()
    }

    /// Returns the perplexity with llama-perplexity's standard error, which takes all tokens to be independent.
    pub fn perplexity_by_token(&self) -> Estimate {
        Estimate::mean_of(self.scores.iter().map(|score| score.nll)).exp()
    }
}

/// A measured value with its standard error.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Estimate {
    /// The measured value.
    pub value: f64,
    /// The standard error of the value. It takes chunks or conversations to be independent if there are at least eight, and
    /// tokens if not.
    pub standard_error: f64,
}

impl Estimate {
    /// Returns the mean of `samples`, with the standard error that follows from their unbiased sample variance.
    pub(crate) fn mean_of(samples: impl Iterator<Item = f64> + Clone) -> Self {
        let count = samples.clone().count() as f64;
        let value = samples.clone().sum::<f64>() / count;
        let variance = samples.map(|sample| (sample - value).powi(2)).sum::<f64>() / (count - 1.0).max(1.0);
        Self {
            value,
            standard_error: (variance / count).sqrt(),
        }
    }

    /// Returns the mean over tokens of `samples`, which come in runs of `example_lens`. The tokens of one example are
    /// correlated, so the standard error is the cluster-robust one: with G examples, N tokens and an example's sum of
    /// deviations from the mean D, its square is `G / (G − 1) · Σ D² / N²`.
    pub(super) fn mean_by_example(mut samples: impl Iterator<Item = f64> + Clone, example_lens: &[usize]) -> Self {
        let mut mean = Self::mean_of(samples.clone());
        if example_lens.len() < MIN_EXAMPLES {
            return mean;
        }
        let mut squares = 0.0;
        for &len in example_lens {
            let deviation: f64 = samples.by_ref().take(len).map(|sample| sample - mean.value).sum();
            squares += deviation * deviation;
        }
        let examples = example_lens.len() as f64;
        let tokens = example_lens.iter().sum::<usize>() as f64;
        mean.standard_error = (examples / (examples - 1.0) * squares).sqrt() / tokens;
        mean
    }

    /// Returns the exponential of the estimate. The error is propagated to first order.
    fn exp(self) -> Self {
        Self {
            value: self.value.exp(),
            standard_error: self.value.exp() * self.standard_error,
        }
    }
}

/// Serializes an estimate as two JSON members, `NAME` and `NAME_error`. Serde's `serialize_with` cannot pass a name, so
/// each name has its own wrapper below.
fn serialize_estimate<S: Serializer>(name: &str, estimate: &Estimate, serializer: S) -> Result<S::Ok, S::Error> {
    let mut members = serializer.serialize_map(Some(2))?;
    members.serialize_entry(name, &estimate.value)?;
    members.serialize_entry(&format!("{name}_error"), &estimate.standard_error)?;
    members.end()
}

pub(super) fn as_perplexity<S: Serializer>(estimate: &Estimate, serializer: S) -> Result<S::Ok, S::Error> {
    serialize_estimate("perplexity", estimate, serializer)
}

fn as_perplexity_ratio<S: Serializer>(estimate: &Estimate, serializer: S) -> Result<S::Ok, S::Error> {
    serialize_estimate("perplexity_ratio", estimate, serializer)
}

fn as_kld_mean<S: Serializer>(estimate: &Estimate, serializer: S) -> Result<S::Ok, S::Error> {
    serialize_estimate("kld_mean", estimate, serializer)
}

fn as_top1_agreement<S: Serializer>(estimate: &Estimate, serializer: S) -> Result<S::Ok, S::Error> {
    serialize_estimate("top1_agreement", estimate, serializer)
}

/// Measures of how far a model's predictions are from those of the base model.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Figures {
    /// The model's perplexity divided by the base's.
    #[serde(flatten, serialize_with = "as_perplexity_ratio")]
    pub perplexity_ratio: Estimate,
    /// The mean over tokens of the KL divergence `KL(base || model)`, in nats.
    #[serde(flatten, serialize_with = "as_kld_mean")]
    pub kld_mean: Estimate,
    /// The fraction of positions, from 0 to 1, at which the model and the base agree on the most likely token.
    #[serde(flatten, serialize_with = "as_top1_agreement")]
    pub top1_agreement: Estimate,
    /// The 99th percentile of the tokens' KL divergences.
    pub kld_p99: f64,
}

/// Returns the percentile of `samples` at `fraction`, from 0 to 1, interpolating linearly between the two nearest ones.
fn percentile(mut samples: Vec<f64>, fraction: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    let position = fraction * (samples.len() - 1) as f64;
    let (below, above) = (samples[position.floor() as usize], samples[position.ceil() as usize]);
    below * (1.0 - position.fract()) + above * position.fract()
}

impl Figures {
    /// Computes the figures from the scores of a `model` and of the `base` on the same tokens.
    pub(super) fn new(model: &TextScores, base: &TextScores) -> Self {
        let (model, base, lens) = (&model.scores, &base.scores, &model.example_lens);
        // Taking the difference for each token cancels the difficulty that both models share, which shrinks the error.
        let log_ratios = model.iter().zip(base).map(|(model, base)| model.nll - base.nll);
        Self {
            perplexity_ratio: Estimate::mean_by_example(log_ratios, lens).exp(),
            kld_mean: Estimate::mean_by_example(model.iter().map(|score| score.divergence), lens),
            top1_agreement: Estimate::mean_by_example(model.iter().map(|score| f64::from(score.same_top_token)), lens),
            kld_p99: percentile(model.iter().map(|score| score.divergence).collect(), 0.99),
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
    fn examples_of_equal_length_give_the_standard_error_of_their_means() {
        let means = [1.0, 5.0, 2.0, 8.0, 3.0, 3.0, 9.0, 1.0];
        let tokens = means.iter().flat_map(|mean| [mean - 1.0, *mean, mean + 1.0]);
        let found = Estimate::mean_by_example(tokens.clone(), &[3; 8]);
        let expected = Estimate::mean_of(means.into_iter());
        assert!((found.value - 4.0).abs() < 1e-12 && (found.standard_error - expected.standard_error).abs() < 1e-12);
        assert_eq!(
            Estimate::mean_by_example(tokens.clone(), &[12, 12]),
            Estimate::mean_of(tokens)
        );
    }

    #[test]
    fn a_percentile_interpolates() {
        assert!((percentile(vec![30.0, 10.0, 20.0], 0.99) - 29.8).abs() < 1e-9);
    }

    #[test]
    fn divergence_and_nll_follow_their_definitions() {
        let p = [0.5f32, 0.3, 0.2];
        let q = [0.1f32, 0.6, 0.3];
        let base = p.map(|p| p.ln() + 3.0);
        let other = q.map(|q| q.ln() - 7.0);
        let score = Prediction::new(&other).score(1, &Prediction::new(&base));
        let expected: f32 = p.iter().zip(q).map(|(p, q)| p * (p / q).ln()).sum();
        assert!((score.divergence - f64::from(expected)).abs() < 1e-5);
        assert!((score.nll + 0.6f64.ln()).abs() < 1e-5);
        assert!(!score.same_top_token);
    }
}
