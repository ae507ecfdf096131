//! `ggmill perplexity`

use std::path::PathBuf;

use super::Outcome;
use super::loading::Loading;
use super::options::{Cache, Compute, Scoring};
use super::terminal::{Bars, Form};
use crate::common::error::Result;
use crate::common::text;
use crate::evaluate;
use crate::source::Needs;

/// Measure a model's perplexity on a text, as llama-perplexity does
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ggmill perplexity -m smol.gguf -f wiki.test.raw --chunks 16", mut_group("text", |group| group.required(true)))]
pub(super) struct Args {
    /// A GGUF file, a checkpoint folder or a Hub name
    #[arg(short, long, value_name = "SOURCE")]
    model: PathBuf,
    #[command(flatten)]
    scoring: Scoring,
    #[command(flatten)]
    cache: Cache,
    #[command(flatten)]
    form: Form,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten)]
    loading: Loading,
}

impl Args {
    pub fn run(self) -> Result<Outcome> {
        self.compute.apply()?;
        let mut options = self.scoring.options()?;
        options.cache_types = self.cache.types();
        let model = self.loading.open_for(Needs::Headers, &self.model)?;
        let report = evaluate::perplexity(&model, &options, &Bars::default())?;
        let text = format!(
            "Scored {} tokens in {}\nFinal estimate: PPL = {:.4} +/- {:.5}",
            report.tokens,
            text::count(report.chunks, "chunk"),
            report.perplexity,
            report.standard_error
        );
        self.form.show(text, &report)?;
        Ok(Outcome::Done)
    }
}
