//! `ggmill perplexity`

use std::path::PathBuf;

use serde_json::json;

use super::Outcome;
use super::loading::Loading;
use super::options::{Cache, Compute, Scoring};
use super::terminal::{Bars, Form};
use crate::common::error::Result;
use crate::common::text;
use crate::evaluate::{self, Estimate};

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
        let progress = Bars::default();
        let mut options = self.scoring.one_text()?.options;
        options.cache_types = self.cache.types();
        let report = evaluate::validate(&self.loading.open(&self.model)?, &[], &options, &progress)?;
        let Estimate { value, standard_error } = report.perplexity;
        let tokens = report.tokens;
        let chunks = report.chunks;
        self.form.show(
            format_args!(
                "Scored {tokens} tokens in {}\nFinal estimate: PPL = {value:.4} +/- {standard_error:.5}",
                text::count(chunks, "chunk")
            ),
            &json!({"perplexity": value, "standard_error": standard_error, "tokens": tokens, "chunks": chunks, "context": options.context}),
        )?;
        Ok(Outcome::Done)
    }
}
