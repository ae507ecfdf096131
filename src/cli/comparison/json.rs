//! The comparison as JSON.

use serde_json::{Value as Json, json};

use super::standing::Standing;
use super::{Judged, verdict};
use crate::evaluate::{Comparison, Estimate};
use crate::source::Source;

fn add(entry: &mut Json, name: &str, estimate: Estimate) {
    entry[name] = json!(estimate.value);
    entry[format!("{name}_error")] = json!(estimate.standard_error);
}

fn describe(source: &Source) -> Json {
    json!({
        "path": source.path.to_string_lossy(),
        "bytes": source.file_bytes(),
        "bits_per_weight": source.bits_per_weight(),
        "type": source.file_type(),
        "calibrated": source.is_calibrated(),
    })
}

fn with_figures(mut entry: Json, result: &Comparison) -> Json {
    add(&mut entry, "perplexity", result.perplexity);
    add(&mut entry, "perplexity_ratio", result.perplexity_ratio);
    add(&mut entry, "kld_mean", result.kld_mean);
    add(&mut entry, "top1_agreement", result.top1_agreement);
    entry["kld_p99"] = json!(result.kld_p99);
    entry["verdict"] = json!(verdict(result).0);
    entry
}

impl Judged<'_> {
    pub fn json(&self) -> Json {
        let models = self.results().enumerate().map(|(index, (model, result))| {
            let mut entry = with_figures(describe(model), result);
            entry["passed"] = json!(self.failures_of(index).is_empty());
            let (beaten_by, tied_with) = match self.standing(index) {
                Standing::BeatenBy(other) => (Some(other), None),
                Standing::TiedWith(other) => (None, Some(other)),
                Standing::Unbeaten => (None, None),
            };
            for (name, other) in [("beaten_by", beaten_by), ("tied_with", tied_with)] {
                entry[name] = json!(other.map(|other| self.models[other].path.to_string_lossy()));
            }
            let on_each = self.texts.iter();
            entry["texts"] = on_each
                .map(|(name, report)| {
                    with_figures(json!({"name": name, "tokens": report.tokens}), &report.models[index])
                })
                .collect();
            entry
        });
        let mut base = describe(self.base);
        add(&mut base, "perplexity", self.report.perplexity);
        json!({
            "base": base,
            "models": Vec::from_iter(models),
            "tokens": self.report.tokens,
            "chunks": self.report.chunks,
            "context": self.context,
        })
    }
}
