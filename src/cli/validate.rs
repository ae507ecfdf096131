//! `ggmill validate`

use std::path::PathBuf;

use super::Outcome;
use super::comparison::{Gates, Judged};
use super::loading::Loading;
use super::options::{Compute, Scoring, several_files};
use super::terminal::{self, Bars};
use crate::common::error::Result;

use crate::sys::atomic::{self, PendingFile};

/// Compare quantized models with their original: perplexity, KL divergence and agreement
#[derive(clap::Args)]
#[command(
    after_help = "Without -f or -p, a built-in text of a few thousand tokens is used.\n\n\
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
    compute: Compute,
    #[command(flatten)]
    loading: Loading,
}

/// Insisting on the ending keeps a model whose name slipped in here from being replaced by a picture.
fn svg_path(name: &str) -> Result<PathBuf, &'static str> {
    let is_svg = name.to_lowercase().ends_with(".svg");
    is_svg
        .then(|| name.into())
        .ok_or("the plot is an SVG, so its name must end in .svg")
}

impl Args {
    pub fn run(self) -> Result<Outcome> {
        self.compute.apply()?;
        let progress = Bars::default();
        let texts = self.scoring.texts()?;
        let models = self
            .models
            .iter()
            .map(|path| self.loading.open_without_adapters(path))
            .collect::<Result<Vec<_>>>()?;
        let base = self.loading.open(&self.base)?;
        if let Some(plot) = &self.plot {
            let inputs = models
                .iter()
                .chain([&base])
                .flat_map(|source| &source.files)
                .chain(&self.scoring.text.file);
            atomic::check_target(plot, &Vec::from_iter(inputs.cloned()))?;
        }

        let judged = Judged::new(&base, &models, &texts, &self.gates, &progress)?;
        match (self.json, self.markdown) {
            (true, _) => terminal::show_json(&judged.json()),
            // Only what belongs on a card goes to standard output.
            (_, true) => {
                terminal::show(judged.markdown()).map(|()| judged.failures().for_each(|line| terminal::tell(&line)))
            }
            _ => terminal::show(judged.text()),
        }?;
        if let Some(plot) = &self.plot {
            PendingFile::write_whole(plot, judged.plot()?.as_bytes())?;
        }
        Ok(judged.outcome())
    }
}
