//! How models compare with their original, as `validate` and `quantize --validate` report it.

mod markdown;
mod plot;

use std::collections::HashSet;

use serde_json::json;

use super::Outcome;
use super::format::{printable, row, table};
use super::options::non_negative;
use crate::common::error::Result;
use crate::common::progress::Progress;
use crate::common::text;
use crate::evaluate::{self, Comparison, Estimate, Report};
use crate::source::Source;

#[derive(clap::Args)]
pub(super) struct Gates {
    /// Exit with 3 if the mean KL divergence is above this
    #[arg(long, value_name = "X", value_parser = non_negative::<f64>)]
    max_kld: Option<f64>,
    /// Exit with 3 if the perplexity, over the base's, is above this
    #[arg(long, value_name = "X", value_parser = non_negative::<f64>)]
    max_ppl_ratio: Option<f64>,
}

impl Gates {
    fn failures(&self, result: &Comparison) -> Vec<String> {
        let gates = [
            ("mean KL divergence", result.kld_mean.value, "--max-kld", self.max_kld),
            (
                "perplexity ratio",
                result.perplexity_ratio.value,
                "--max-ppl-ratio",
                self.max_ppl_ratio,
            ),
        ];
        let failure = |(what, value, flag, limit): (_, f64, _, Option<f64>)| {
            limit
                .filter(|&limit| value > limit)
                .map(|limit| format!("its {what} of {value:.5} is above {flag} {limit}"))
        };
        gates.into_iter().filter_map(failure).collect()
    }
}

/// A report, with the models that it is about.
pub(super) struct Judged<'a> {
    base: &'a Source,
    models: &'a [Source],
    report: Report,
    gates: &'a Gates,
    context: usize,
    /// What to call the text that was scored.
    text_name: String,
}

/// The mean divergence in plain words. The bands are a rule of thumb.
fn verdict(result: &Comparison) -> &'static str {
    match result.kld_mean.value {
        0.0 => "identical to the base",
        ..0.005 => "practically the same as the base",
        ..0.03 => "very close to the base",
        ..0.1 => "close to the base; fine for most uses",
        ..0.3 => "noticeably worse than the base, but usable",
        ..1.0 => "much worse than the base",
        _ => "broken: it no longer behaves like the base",
    }
}

fn with_error(estimate: Estimate, decimals: usize) -> String {
    format!("{:.decimals$} ± {:.decimals$}", estimate.value, estimate.standard_error)
}

impl<'a> Judged<'a> {
    pub fn new(
        base: &'a Source,
        models: &'a [Source],
        options: &evaluate::Options,
        text_name: Option<String>,
        gates: &'a Gates,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let report = evaluate::validate(base, &Vec::from_iter(models), options, progress)?;
        let text_name = text_name.unwrap_or_else(|| "ggmill's built-in text".into());
        Ok(Self {
            base,
            models,
            report,
            gates,
            context: options.context,
            text_name,
        })
    }

    fn results(&self) -> impl Iterator<Item = (&Source, &Comparison)> {
        self.models.iter().zip(&self.report.models)
    }

    /// For each model.
    pub fn passed(&self) -> Vec<bool> {
        self.report
            .models
            .iter()
            .map(|result| self.gates.failures(result).is_empty())
            .collect()
    }

    pub fn outcome(&self) -> Outcome {
        Outcome::passed_if(self.failures().next().is_none())
    }

    /// The base's path, then each model's, as they were given.
    fn paths(&self) -> Vec<String> {
        [self.base]
            .into_iter()
            .chain(self.models)
            .map(|source| source.path.display().to_string())
            .collect()
    }

    /// The same without their folders, for what is to be published; unless only the folders tell them apart.
    fn short_names(&self) -> Vec<String> {
        let shorten = |source: &Source| {
            // A path that does not exist is a Hub name.
            let name = source.path.file_name().filter(|_| source.path.exists());
            name.unwrap_or(source.path.as_os_str()).display().to_string()
        };
        let names = Vec::from_iter([self.base].into_iter().chain(self.models).map(shorten));
        let distinct = |names: &[String]| HashSet::<_>::from_iter(names).len();
        if distinct(&names) == distinct(&self.paths()) {
            names
        } else {
            self.paths()
        }
    }

    /// A header, the base, then the models.
    fn rows(&self, names: &[String]) -> Vec<Vec<String>> {
        let start = |name: &String, source: &Source, perplexity| {
            let size = text::size(source.file_bytes());
            let bits = format!("{:.2}", source.bits_per_weight());
            row![name, size, bits, with_error(perplexity, 3)]
        };
        let mut rows = vec![row![
            "Model",
            "Size",
            "Bits",
            "Perplexity",
            "Ratio",
            "Mean KLD",
            "99% KLD",
            "Same top token"
        ]];
        rows.push(
            [
                start(&names[0], self.base, self.report.perplexity),
                row!["base", "", "", ""],
            ]
            .concat(),
        );
        for ((model, result), name) in self.results().zip(&names[1..]) {
            let agreement = format!(
                "{:.1} ± {:.1}%",
                100.0 * result.top1_agreement.value,
                100.0 * result.top1_agreement.standard_error
            );
            let rest = row![
                with_error(result.perplexity_ratio, 3),
                with_error(result.kld_mean, 4),
                format!("{:.3}", result.kld_p99),
                agreement
            ];
            rows.push([start(name, model, result.perplexity), rest].concat());
        }
        rows
    }

    /// `marks` says how the errors are shown, such as "± is".
    fn method(&self, marks: &str) -> String {
        let tokens = self.report.tokens;
        let chunks = text::count(self.report.chunks, "chunk");
        format!(
            "Scored {tokens} tokens of {}, in {chunks} of {}; {marks} one standard error.",
            self.text_name, self.context
        )
    }

    /// A line for each gate that a model did not pass.
    pub fn failures(&self) -> impl Iterator<Item = String> {
        self.results().flat_map(|(model, result)| {
            let line = |failure| printable(&format!("FAILED: {}: {failure}", model.path.display()));
            self.gates.failures(result).into_iter().map(line)
        })
    }

    pub fn text(&self) -> String {
        let mut lines = vec![
            table("lrrrrrrr", self.rows(&self.paths())),
            String::new(),
            printable(&self.method("± is")),
        ];
        let verdicts = self
            .results()
            .map(|(model, result)| format!("{} is {}.", model.path.display(), verdict(result)));
        lines.extend(verdicts.map(|line| printable(&line)).chain(self.failures()));
        lines.join("\n")
    }

    pub fn json(&self) -> serde_json::Value {
        let describe = |source: &Source, perplexity: Estimate| {
            json!({
                "path": source.path.to_string_lossy(), "bytes": source.file_bytes(), "bits_per_weight": source.bits_per_weight(),
                "perplexity": perplexity.value, "perplexity_error": perplexity.standard_error,
            })
        };
        let models = self.results().map(|(model, result)| {
            let mut entry = describe(model, result.perplexity);
            for (name, estimate) in [
                ("perplexity_ratio", result.perplexity_ratio),
                ("kld_mean", result.kld_mean),
                ("top1_agreement", result.top1_agreement),
            ] {
                entry[name] = json!(estimate.value);
                entry[format!("{name}_error")] = json!(estimate.standard_error);
            }
            entry["kld_p99"] = json!(result.kld_p99);
            entry["passed"] = json!(self.gates.failures(result).is_empty());
            entry
        });
        let Report {
            perplexity,
            tokens,
            chunks,
            ..
        } = self.report;
        json!({"base": describe(self.base, perplexity), "models": Vec::from_iter(models), "tokens": tokens, "chunks": chunks, "context": self.context})
    }
}
