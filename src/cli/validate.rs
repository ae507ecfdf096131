//! `ggmill validate`

use std::path::PathBuf;

use serde_json::json;

use super::Outcome;
use super::options::{Compute, Scoring, non_negative};
use super::terminal::{self, Bars, printable, row, table};
use crate::error::Result;
use crate::evaluate::{self, Comparison, Estimate, Report};
use crate::progress::Progress;
use crate::source::Source;
use crate::text;

/// Compare quantized models with their original: perplexity, KL divergence and agreement
#[derive(clap::Args)]
#[command(after_help = "Without -f or -p, a built-in text of a few thousand tokens is used.\n\n\
    Example:\n  ggmill validate smol.gguf --base HuggingFaceTB/SmolLM2-135M-Instruct --max-kld 0.3")]
pub(super) struct Args {
    /// The models to judge
    #[arg(value_name = "MODEL", required = true)]
    models: Vec<PathBuf>,
    /// The original: a GGUF file, a checkpoint folder or a Hub name
    #[arg(long, value_name = "SOURCE")]
    base: PathBuf,
    #[command(flatten)]
    scoring: Scoring,
    #[command(flatten)]
    gates: Gates,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    compute: Compute,
}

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
            ("perplexity ratio", result.perplexity_ratio.value, "--max-ppl-ratio", self.max_ppl_ratio),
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
}

fn with_error(estimate: Estimate, decimals: usize) -> String {
    format!("{:.decimals$} ± {:.decimals$}", estimate.value, estimate.standard_error)
}

impl<'a> Judged<'a> {
    pub fn new(
        base: &'a Source,
        models: &'a [Source],
        options: &evaluate::Options,
        gates: &'a Gates,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let report = evaluate::validate(base, &Vec::from_iter(models), options, progress)?;
        Ok(Self { base, models, report, gates, context: options.context })
    }

    fn results(&self) -> impl Iterator<Item = (&Source, &Comparison)> {
        self.models.iter().zip(&self.report.models)
    }

    pub fn outcome(&self) -> Outcome {
        Outcome::passed_if(self.report.models.iter().all(|result| self.gates.failures(result).is_empty()))
    }

    /// A header, the base, then the models.
    fn rows(&self) -> Vec<Vec<String>> {
        let start = |source: &Source, perplexity| {
            row![
                source.path.display(),
                text::size(source.file_bytes()),
                format!("{:.2}", source.bits_per_weight()),
                with_error(perplexity, 3)
            ]
        };
        let mut rows =
            vec![row!["Model", "Size", "Bits", "Perplexity", "Ratio", "Mean KLD", "99% KLD", "Same top token"]];
        rows.push([start(self.base, self.report.perplexity), row!["base", "", "", ""]].concat());
        for (model, result) in self.results() {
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
            rows.push([start(model, result.perplexity), rest].concat());
        }
        rows
    }

    fn method(&self) -> String {
        format!(
            "Scored {} tokens in {} chunks of {}; ± is one standard error.",
            self.report.tokens, self.report.chunks, self.context
        )
    }

    pub fn text(&self) -> String {
        let mut lines = vec![table("lrrrrrrr", self.rows()), String::new(), self.method()];
        for (model, result) in self.results() {
            let name = printable(&model.path.to_string_lossy());
            lines.push(format!("{name} is {}.", result.verdict()));
            lines.extend(self.gates.failures(result).iter().map(|failure| format!("FAILED: {name}: {failure}")));
        }
        lines.join("\n")
    }

    fn json(&self) -> serde_json::Value {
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
            entry["verdict"] = json!(result.verdict());
            entry["passed"] = json!(self.gates.failures(result).is_empty());
            entry
        });
        let Report { perplexity, tokens, chunks, .. } = self.report;
        json!({"base": describe(self.base, perplexity), "models": Vec::from_iter(models), "tokens": tokens, "chunks": chunks})
    }
}

impl Args {
    pub fn run(self) -> Result<Outcome> {
        self.compute.apply()?;
        let (progress, options) = (Bars::default(), self.scoring.options()?);
        let models = self.models.iter().map(|path| Source::open(path, &progress)).collect::<Result<Vec<_>>>()?;
        let base = Source::open(&self.base, &progress)?;
        let judged = Judged::new(&base, &models, &options, &self.gates, &progress)?;
        if self.json { terminal::show_json(&judged.json()) } else { terminal::show(judged.text()) }?;
        Ok(judged.outcome())
    }
}
