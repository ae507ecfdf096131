//! `ggmill validate` compares models with their original, and prints the table.

use std::path::PathBuf;

use ggmill::Source;
use ggmill::evaluate::{self, Report};
use ggmill::text::printable;

use crate::Outcome;
use crate::failure::Result;
use crate::format::table;
use crate::loading::Loading;
use crate::options::{Compute, Consent, Gates, Scoring, several_files};
use crate::terminal::{self, TerminalProgress};

/// Compare quantized models with their original: perplexity, KL divergence and agreement
#[derive(clap::Args)]
#[command(
    after_help = "Without -f or -p, a built-in text of a few thousand tokens is used. Exits with 3 if a gate fails, or if a model gets other token ids than the base.\n\n\
    Examples:\n  ggmill validate smol.gguf --base HuggingFaceTB/SmolLM2-135M-Instruct --max-kld 0.3\n  \
    ggmill validate smol-Q4_0.gguf smol-Q8_0.gguf --base smol-f16.gguf --markdown --plot quality.svg",
    mut_arg("file", several_files)
)]
pub(super) struct Args {
    /// The models to judge
    #[arg(value_name = "MODEL", required = true)]
    models: Vec<PathBuf>,
    /// The original: a GGUF file, a checkpoint folder or a Hub name. Adapters apply to it alone
    #[arg(long, value_name = "SOURCE")]
    base: PathBuf,
    #[command(flatten)]
    scoring: Scoring,
    #[command(flatten)]
    gates: Gates,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print the table as Markdown, ready for a model card
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
    /// Also draw size against KL divergence into this SVG file
    #[arg(long, value_name = "FILE.svg", value_parser = svg_path)]
    plot: Option<PathBuf>,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten)]
    loading: Loading,
}

/// Parses the value of `--plot`. Insisting on `.svg` keeps a model whose name slipped in here from being replaced.
fn svg_path(name: &str) -> Result<PathBuf, &'static str> {
    if !name.to_lowercase().ends_with(".svg") {
        return Err("the plot is an SVG, so its name must end in .svg");
    }
    Ok(name.into())
}

/// A line for each reason why a model did not pass.
fn failures(report: &Report) -> Vec<String> {
    let mut lines = Vec::new();
    for comparison in &report.models {
        for failure in &comparison.failures {
            let path = comparison.model.path.display();
            lines.push(printable(&format!(
                "FAILED: {path}: {}",
                failure.message().with_flags()
            )));
        }
    }
    lines
}

/// The report for a terminal: the table, then a sentence on each model.
pub(super) fn text(report: &Report) -> String {
    let cells = report.table();
    let mut lines = vec![
        table(&cells.alignment, cells.rows),
        String::new(),
        printable(&cells.caption),
    ];
    lines.extend(report.models.iter().map(|comparison| printable(&comparison.conclusion)));
    lines.extend(failures(report));
    lines.join("\n")
}

impl Args {
    pub fn run(self) -> Result<Outcome> {
        let nodes = self.compute.apply()?;
        let mut options = self.scoring.options()?;
        options.max_kld = self.gates.max_kld;
        options.max_ppl_ratio = self.gates.max_ppl_ratio;
        options.allow_tokenizer_mismatch = self.loading.allow_tokenizer_mismatch;
        options.plot = self.plot;
        options.overwrite = self.consent.yes;

        let mut models = Vec::new();
        for path in &self.models {
            models.push(self.loading.open_without_adapters(path)?);
        }
        let models: Vec<&Source> = models.iter().collect();
        let base = self.loading.open(&self.base)?;
        let report = nodes.install(|| evaluate::validate(&base, &models, &options, &TerminalProgress::default()))?;
        if self.json {
            terminal::show_json(&report)?;
        } else if self.markdown {
            // Only what belongs on a card goes to standard output.
            terminal::show(report.markdown())?;
            for line in failures(&report) {
                terminal::print_stderr(&line);
            }
        } else {
            terminal::show(text(&report))?;
        }
        Ok(Outcome::passed_if(report.passed()))
    }
}
