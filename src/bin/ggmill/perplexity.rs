//! `ggmill perplexity` scores one model on a text.

use std::path::PathBuf;

use ggmill::{evaluate, text};

use crate::Outcome;
use crate::failure::Result;
use crate::loading::Loading;
use crate::options::{Cache, Compute, DATA_FILE_HELP, Scoring};
use crate::terminal::{JsonFlag, TerminalProgress};

/// Measure a model's perplexity on a text, as llama-perplexity does, or on the replies in conversations
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ggmill perplexity -m smol.gguf -f wiki.test.raw --chunks 16", mut_group("text", |group| group.required(true)), mut_arg("file", |arg| arg.help(DATA_FILE_HELP)))]
pub(super) struct Args {
    /// A GGUF file, a checkpoint folder or a Hub name
    #[arg(short, long, value_name = "SOURCE")]
    model: PathBuf,
    #[command(flatten)]
    scoring: Scoring,
    #[command(flatten)]
    cache: Cache,
    #[command(flatten)]
    json_flag: JsonFlag,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten)]
    loading: Loading,
}

impl Args {
    pub fn run(self) -> Result<Outcome> {
        let nodes = self.compute.apply()?;
        let mut options = self.scoring.options()?;
        options.cache_types = self.cache.types();
        let model = self.loading.open(&self.model)?;
        let report = nodes.install(|| evaluate::perplexity(&model, &options, &TerminalProgress::default()))?;
        let mut scored = text::count(report.chunks, "chunk");
        if report.conversations > 0 {
            scored = text::count(report.conversations, "record");
        }
        if report.cut > 0 {
            scored += &format!(" ({} cut at {} tokens)", report.cut, report.context);
        }
        let text = format!(
            "Scored {} tokens in {scored}\nFinal estimate: PPL = {:.4} +/- {:.5}",
            report.tokens, report.perplexity, report.standard_error
        );
        self.json_flag.show(text, &report)?;
        Ok(Outcome::Done)
    }
}
