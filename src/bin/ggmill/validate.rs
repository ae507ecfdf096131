//! `ggmill validate` compares models with their original, and prints the table.

use std::path::PathBuf;

use ggmill::Source;
use ggmill::evaluate::{self, Failure, Report};
use ggmill::text::printable;

use crate::Outcome;
use crate::failure::Result;
use crate::format::{command, row, table};
use crate::loading::Loading;
use crate::options::{Compute, Consent, Scoring, Validating, several_files};
use crate::terminal::{self, TerminalProgress};
use crate::{embed, reply_comparison};

/// Compare quantized models with their original: perplexity, KL divergence and agreement; or cosines and rankings
#[derive(clap::Args)]
#[command(
    after_help = "Without -f or -p, a built-in text and built-in conversations are used. Exits with 3 if a gate fails, or if a model gets other token ids than the base.\n\n\
    Examples:\n  ggmill validate smol.gguf --base HuggingFaceTB/SmolLM2-135M-Instruct --max-kld 0.3\n  \
    ggmill validate smol-Q4_0.gguf smol-Q8_0.gguf --base smol-f16.gguf -f chats.jsonl --replies 20 --speed --plot quality.svg",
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
    validating: Validating,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print the table as Markdown, ready for a model card
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten)]
    loading: Loading,
}

/// Returns a line for each reason why a model did not pass.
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

/// Points to `blame` for the first model that is too far from the base. The command repeats the given flags.
pub(super) fn pointer_to_blame(report: &Report, scoring: &Scoring, loading: &Loading) -> Option<String> {
    let has_nothing_to_ship = report.advice.as_ref().is_some_and(|advice| advice.ship.is_none());
    let too_far = report.models.iter().find(|comparison| {
        let is_about_weights = |failure: &Failure| !matches!(failure, Failure::TokenIds { .. });
        comparison.failures.iter().any(is_about_weights) || (comparison.passed && has_nothing_to_ship)
    })?;
    let words = row![
        "blame",
        too_far.model.path.display(),
        "--base",
        report.base.path.display()
    ];
    Some(format!(
        "to see which tensors do the harm, run: {}",
        command(&[words, scoring.words(), loading.words()].concat())
    ))
}

/// Formats the report for a terminal: the table, how the replies differ, a sentence on each model, and the advice.
pub(super) fn text(report: &Report) -> String {
    let cells = report.table();
    let mut lines = vec![
        table(&cells.alignment, cells.rows),
        String::new(),
        printable(&cells.caption),
    ];
    for comparison in &report.models {
        if let Some(found) = &comparison.replies {
            lines.push(format!("\n{}", reply_comparison::text(&comparison.model.path, found)));
        }
    }
    if report.models.iter().any(|comparison| comparison.replies.is_some()) {
        lines.push(String::new());
    }
    lines.extend(report.models.iter().map(|comparison| printable(&comparison.conclusion)));
    lines.extend(failures(report));
    if let Some(advice) = &report.advice {
        lines.push(printable(&advice.text));
    }
    lines.join("\n")
}

impl Args {
    /// Compares embedding models or rerankers, and prints the result.
    fn run_for_embeddings(&self, base: &Source, models: &[&Source], options: &evaluate::Options) -> Result<Outcome> {
        let report = ggmill::embed::validate(base, models, options, &TerminalProgress::default())?;
        if self.json {
            terminal::show_json(&report)?;
        } else if self.markdown {
            terminal::show(report.markdown())?;
            for line in embed::validation_failures(&report) {
                terminal::print_stderr(&line);
            }
        } else {
            terminal::show(embed::validation_text(&report))?;
        }
        Ok(Outcome::passed_if(report.passed()))
    }

    pub fn run(self) -> Result<Outcome> {
        let nodes = self.compute.apply()?;
        let mut options = self.scoring.options()?;
        self.validating.apply_to(&mut options);
        options.allow_tokenizer_mismatch = self.loading.allow_tokenizer_mismatch;
        options.overwrite = self.consent.yes;

        let mut models = Vec::new();
        for path in &self.models {
            models.push(self.loading.open_without_adapters(path)?);
        }
        let models: Vec<&Source> = models.iter().collect();
        let base = self.loading.open(&self.base)?;
        if ggmill::embed::is_judged_by_embeddings(&base, &options) {
            return self.run_for_embeddings(&base, &models, &options);
        }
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
        if let Some(pointer) = pointer_to_blame(&report, &self.scoring, &self.loading) {
            terminal::note(&pointer);
        }
        Ok(Outcome::passed_if(report.passed()))
    }
}
