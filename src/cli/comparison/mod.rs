//! How models compare with their original, as `validate` and `quantize --validate` report it.

mod json;
mod markdown;
mod plot;
mod standing;

use std::collections::HashSet;

use super::Outcome;
use super::format::{printable, row, table};
use super::options::{Named, non_negative};
use crate::common::error::Result;
use crate::common::progress::Progress;
use crate::common::text;
use crate::evaluate::{self, Comparison, Estimate, Report};
use crate::source::Source;
use standing::{Entry, Standing};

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
    /// On all texts together.
    report: Report,
    /// Each text's name, and the report on it alone.
    texts: Vec<(String, Report)>,
    gates: &'a Gates,
    context: usize,
}

/// The mean divergence in a few words, and in more. The bands are a rule of thumb.
fn verdict(result: &Comparison) -> (&'static str, &'static str) {
    match result.kld_mean.value {
        0.0 => ("identical", "identical to the base"),
        ..0.005 => ("practically the same", "practically the same as the base"),
        ..0.03 => ("very close", "very close to the base"),
        ..0.1 => ("close", "close to the base; fine for most uses"),
        ..0.3 => ("noticeably worse", "noticeably worse than the base, but usable"),
        ..1.0 => ("much worse", "much worse than the base"),
        _ => ("broken", "broken: it no longer behaves like the base"),
    }
}

/// Such as "Q4_0, calibrated".
fn kind(source: &Source) -> String {
    let words = source.file_type().into_iter();
    Vec::from_iter(words.chain(source.is_calibrated().then(|| "calibrated".into()))).join(", ")
}

fn with_error(estimate: Estimate, decimals: usize) -> String {
    format!("{:.decimals$} ± {:.decimals$}", estimate.value, estimate.standard_error)
}

impl<'a> Judged<'a> {
    pub fn new(
        base: &'a Source,
        models: &'a [Source],
        texts: &[Named],
        gates: &'a Gates,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let options = Vec::from_iter(texts.iter().map(|text| &text.options));
        let (report, on_each) = evaluate::validate_on_each(base, &Vec::from_iter(models), &options, progress)?;
        let name = |text: &Named| text.name.clone().unwrap_or_else(|| "ggmill's built-in text".into());
        Ok(Self {
            base,
            models,
            report,
            texts: texts.iter().map(name).zip(on_each).collect(),
            gates,
            context: options[0].context,
        })
    }

    fn standing(&self, index: usize) -> Standing {
        let entry = |(index, model): (usize, &Source)| Entry {
            // A few more keys, as calibration adds, do not make a file larger.
            bytes: model.tensor_bytes(),
            divergences: self
                .texts
                .iter()
                .map(|(_, report)| report.models[index].kld_mean)
                .collect(),
        };
        standing::standing(&Vec::from_iter(self.models.iter().enumerate().map(entry)), index)
    }

    /// A gate holds on each text.
    fn failures_of(&self, index: usize) -> Vec<String> {
        let on_text = |(name, report): &(String, Report)| {
            let place = if self.texts.len() > 1 {
                format!(" on {name}")
            } else {
                String::new()
            };
            let failures = self.gates.failures(&report.models[index]).into_iter();
            failures.map(move |failure| failure + &place)
        };
        self.texts.iter().flat_map(on_text).collect()
    }

    fn results(&self) -> impl Iterator<Item = (&Source, &Comparison)> {
        self.models.iter().zip(&self.report.models)
    }

    /// For each model.
    pub fn passed(&self) -> Vec<bool> {
        (0..self.models.len())
            .map(|index| self.failures_of(index).is_empty())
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

    /// Those that get a column of their own.
    fn separate_texts(&self) -> &[(String, Report)] {
        if self.texts.len() > 1 { &self.texts } else { &[] }
    }

    fn alignment(&self) -> String {
        format!("lrrrrrrr{}ll", "r".repeat(self.separate_texts().len()))
    }

    /// A header, the base, then the models.
    fn rows(&self, names: &[String]) -> Vec<Vec<String>> {
        let start = |name: &String, source: &Source, perplexity| {
            let size = text::size(source.file_bytes());
            let bits = format!("{:.2}", source.bits_per_weight());
            row![name, size, bits, with_error(perplexity, 3)]
        };
        let texts = self.separate_texts();
        let mut header = row![
            "Model",
            "Size",
            "Bits",
            "Perplexity",
            "Ratio",
            "Mean KLD",
            "99% KLD",
            "Same top token"
        ];
        header.extend(texts.iter().map(|(name, _)| format!("KLD on {name}")));
        let mut base = start(&names[0], self.base, self.report.perplexity);
        base.push("base".into());
        base.resize(header.len(), String::new());
        header.extend(row!["Type", "Verdict"]);
        base.extend(row![kind(self.base), ""]);

        let models = self.results().enumerate().map(|(index, (model, result))| {
            let agreement = result.top1_agreement;
            let mut cells = start(&names[1 + index], model, result.perplexity);
            cells.extend(row![
                with_error(result.perplexity_ratio, 3),
                with_error(result.kld_mean, 4),
                format!("{:.3}", result.kld_p99),
                format!(
                    "{:.1} ± {:.1}%",
                    100.0 * agreement.value,
                    100.0 * agreement.standard_error
                )
            ]);
            cells.extend(
                texts
                    .iter()
                    .map(|(_, report)| with_error(report.models[index].kld_mean, 4)),
            );
            let standing = match self.standing(index) {
                Standing::Unbeaten => String::new(),
                Standing::BeatenBy(other) => format!("; beaten by {}", names[1 + other]),
                Standing::TiedWith(other) => format!("; ties with {}", names[1 + other]),
            };
            cells.extend([kind(model), format!("{}{standing}", verdict(result).0)]);
            cells
        });
        [header, base].into_iter().chain(models).collect()
    }

    /// `marks` says how the errors are shown, such as "± is".
    fn method(&self, marks: &str) -> String {
        let tokens = self.report.tokens;
        let chunks = text::count(self.report.chunks, "chunk");
        format!(
            "Scored {tokens} tokens of {}, in {chunks} of {}; {marks} one standard error.",
            Vec::from_iter(self.texts.iter().map(|(name, _)| name.as_str())).join(" and "),
            self.context
        )
    }

    /// A line for each gate that a model did not pass.
    pub fn failures(&self) -> impl Iterator<Item = String> {
        self.models.iter().enumerate().flat_map(|(index, model)| {
            let line = |failure| printable(&format!("FAILED: {}: {failure}", model.path.display()));
            self.failures_of(index).into_iter().map(line)
        })
    }

    pub fn text(&self) -> String {
        let mut lines = vec![
            table(&self.alignment(), self.rows(&self.paths())),
            String::new(),
            printable(&self.method("± is")),
        ];
        let verdicts = self
            .results()
            .map(|(model, result)| format!("{} is {}.", model.path.display(), verdict(result).1));
        lines.extend(verdicts.map(|line| printable(&line)).chain(self.failures()));
        lines.join("\n")
    }
}
