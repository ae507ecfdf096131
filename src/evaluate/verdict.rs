//! Decides whether a model passes a validation, and words the verdict on it, from its figures and from the differences
//! between its tokenizer and the base model's.

use super::advice::CLOSE_KLD;
use super::options::Options;
use super::report::{Failure, TextComparison};
use super::statistics::Figures;
use super::tokenizers::Difference;

/// The wording of how a model compares with the base.
pub(super) struct Verdict {
    /// A few words for a table or a plot, such as "very close".
    pub short: String,
    /// The rest of a sentence that begins with the model's name, such as "is very close to the base".
    pub predicate: String,
}

/// Describes a mean KL divergence in a short and in a long form. The boundaries are a rule of thumb.
fn describe_divergence(kld_mean: f64) -> (&'static str, &'static str) {
    match kld_mean {
        0.0 => ("identical", "identical to the base"),
        ..0.005 => ("practically the same", "practically the same as the base"),
        ..0.03 => ("very close", "very close to the base"),
        ..CLOSE_KLD => ("close", "close to the base; fine for most uses"),
        ..0.3 => ("noticeably worse", "noticeably worse than the base, but usable"),
        ..1.0 => ("much worse", "much worse than the base"),
        _ => ("broken", "broken: it no longer behaves like the base"),
    }
}

/// Returns whether a model with these `differences` fails because of its token ids, whatever its predictions are.
pub(super) fn fails_on_token_ids(differences: &[Difference], options: &Options) -> bool {
    !options.allow_tokenizer_mismatch && differences.iter().any(|difference| difference.changes_ids)
}

/// Words the verdict on a model, from its mean KL divergence and the `differences` of its tokenizer.
pub(super) fn verdict(figures: &Figures, differences: &[Difference], options: &Options) -> Verdict {
    let (short, long) = describe_divergence(figures.kld_mean.value);
    if differences.is_empty() {
        return Verdict {
            short: short.into(),
            predicate: format!("is {long}"),
        };
    }

    let mut parts: Vec<String> = differences
        .iter()
        .map(|difference| difference.part.to_string())
        .collect();
    parts.dedup();
    let parts = parts.join(" and ");
    let details: Vec<&str> = differences.iter().map(|difference| &*difference.detail).collect();
    let details = details.join("; ");
    if fails_on_token_ids(differences, options) {
        return Verdict {
            short: format!("mismatched: another {parts}"),
            predicate: format!("will not behave like the base, since it has another {parts}: {details}"),
        };
    }
    // A model with any difference is not called identical, even if its predictions are.
    let closeness = if figures.kld_mean.value == 0.0 {
        "the same"
    } else {
        short
    };
    Verdict {
        short: format!("{closeness} in its weights, but another {parts}"),
        predicate: format!("is {closeness} in its weights, but has another {parts}: {details}"),
    }
}

/// Lists the reasons why a model does not pass. Each threshold must hold on each text by itself.
pub(super) fn failures(texts: &[TextComparison], differences: &[Difference], options: &Options) -> Vec<Failure> {
    let mut failures = Vec::new();
    if fails_on_token_ids(differences, options) {
        for difference in differences.iter().filter(|difference| difference.changes_ids) {
            failures.push(Failure::TokenIds { part: difference.part });
        }
    }
    for text in texts {
        let text_name = if texts.len() > 1 { Some(&text.name) } else { None };
        let kld = text.figures.kld_mean.value;
        if let Some(limit) = options.max_kld
            && kld > limit
        {
            failures.push(Failure::Kld {
                value: kld,
                limit,
                text: text_name.cloned(),
            });
        }
        let ratio = text.figures.perplexity_ratio.value;
        if let Some(limit) = options.max_ppl_ratio
            && ratio > limit
        {
            failures.push(Failure::PerplexityRatio {
                value: ratio,
                limit,
                text: text_name.cloned(),
            });
        }
    }
    failures
}
