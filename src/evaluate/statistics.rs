//! From the scores of single tokens to figures with error bars.

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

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

/// In JSON, an estimate is two members: `NAME` and `NAME_error`.
fn as_members<S: Serializer>(name: &str, estimate: &Estimate, serializer: S) -> Result<S::Ok, S::Error> {
    let mut members = serializer.serialize_map(Some(2))?;
    members.serialize_entry(name, &estimate.value)?;
    members.serialize_entry(&format!("{name}_error"), &estimate.standard_error)?;
    members.end()
}

pub(super) fn as_perplexity<S: Serializer>(estimate: &Estimate, serializer: S) -> Result<S::Ok, S::Error> {
    as_members("perplexity", estimate, serializer)
}

fn as_ratio<S: Serializer>(estimate: &Estimate, serializer: S) -> Result<S::Ok, S::Error> {
    as_members("perplexity_ratio", estimate, serializer)
}

fn as_kld<S: Serializer>(estimate: &Estimate, serializer: S) -> Result<S::Ok, S::Error> {
    as_members("kld_mean", estimate, serializer)
}

fn as_agreement<S: Serializer>(estimate: &Estimate, serializer: S) -> Result<S::Ok, S::Error> {
    as_members("top1_agreement", estimate, serializer)
}

/// How far a model's predictions are from the base's.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Figures {
    /// The model's perplexity over the base's.
    #[serde(flatten, serialize_with = "as_ratio")]
    pub perplexity_ratio: Estimate,
    /// The mean KL divergence of its predictions from the base's, in nats.
    #[serde(flatten, serialize_with = "as_kld")]
    pub kld_mean: Estimate,
    /// The share of tokens, from 0 to 1, where both find the same token likeliest.
    #[serde(flatten, serialize_with = "as_agreement")]
    pub top1_agreement: Estimate,
    /// The divergence that 99% of tokens stay below.
    pub kld_p99: f64,
}

pub(super) fn perplexity(scores: &[Score]) -> Estimate {
    Estimate::mean_of(scores.iter().map(|score| score.surprise)).exp()
}

/// Interpolates between the neighbours in sorted order.
fn percentile(mut samples: Vec<f64>, fraction: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    let at = fraction * (samples.len() - 1) as f64;
    samples[at.floor() as usize] * (1.0 - at.fract()) + samples[at.ceil() as usize] * at.fract()
}

impl Figures {
    /// `own` and `base` are the two models' scores for the same tokens.
    pub(super) fn new(own: &[Score], base: &[Score]) -> Self {
        // Pairing the tokens cancels what both models find hard.
        let log_ratios = own.iter().zip(base).map(|(own, base)| own.surprise - base.surprise);
        Self {
            perplexity_ratio: Estimate::mean_of(log_ratios).exp(),
            kld_mean: Estimate::mean_of(own.iter().map(|score| score.divergence)),
            top1_agreement: Estimate::mean_of(own.iter().map(|score| f64::from(u8::from(score.same_top)))),
            kld_p99: percentile(own.iter().map(|score| score.divergence).collect(), 0.99),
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
