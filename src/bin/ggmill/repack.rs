//! `ggmill repack` changes the layout of a model's Q4_0 matrices.

use std::path::PathBuf;

use ggmill::rewrite::{self, RepackOptions};
use ggmill::{Needs, Source, SourceOptions, TensorType};

use crate::Outcome;
use crate::failure::Result;
use crate::options::{Consent, Threads};
use crate::terminal::{self, JsonFlag, TerminalProgress};
use crate::written::Summary;

/// The values of `--layout`.
#[derive(Clone, Copy, clap::ValueEnum)]
enum Layout {
    Auto,
    #[value(name = "4x4")]
    FourByFour,
    #[value(name = "4x8")]
    FourByEight,
    #[value(name = "8x8")]
    EightByEight,
    Plain,
}

/// Interleave a model's Q4_0 matrices for ARM, or make them plain again
#[derive(clap::Args)]
#[command(
    after_help = "Today's llama.cpp and ArcLight do not open a repacked file; --layout plain undoes it exactly.\n\n\
    Example:\n  ggmill repack smol.gguf smol-4x4.gguf --layout 4x4"
)]
pub(super) struct Args {
    /// A GGUF file with Q4_0 tensors, in any layout
    input: PathBuf,
    /// The file to write
    output: PathBuf,
    /// Rows × bytes that are interleaved; auto picks for this CPU
    #[arg(long, default_value = "auto")]
    layout: Layout,
    #[command(flatten)]
    json_flag: JsonFlag,
    #[command(flatten)]
    threads: Threads,
    #[command(flatten)]
    consent: Consent,
}

/// Names the CPUs that a layout is meant for, in words.
fn suited_cpus(layout: TensorType) -> Option<&'static str> {
    match layout {
        TensorType::Q4_0_4_4 => {
            Some("ARM CPUs without i8mm, such as Raspberry Pi 4 and 5, RK3588, Graviton 2 and Apple M1")
        }
        TensorType::Q4_0_4_8 => Some("ARM CPUs with i8mm, such as Graviton 3 and 4, and Apple M2 and later"),
        TensorType::Q4_0_8_8 => Some("x86-64 CPUs, and not ARM boards"),
        _ => None,
    }
}

impl Args {
    pub fn run(self) -> Result<Outcome> {
        self.threads.apply()?;
        let mut options = RepackOptions::default();
        options.layout = match self.layout {
            Layout::Auto => None,
            Layout::FourByFour => Some(TensorType::Q4_0_4_4),
            Layout::FourByEight => Some(TensorType::Q4_0_4_8),
            Layout::EightByEight => Some(TensorType::Q4_0_8_8),
            Layout::Plain => Some(TensorType::Q4_0),
        };
        options.overwrite = self.consent.yes;
        let progress = TerminalProgress::default();
        let mut headers_first = SourceOptions::default();
        headers_first.needs = Needs::Headers;
        let source = Source::open_with(&self.input, &headers_first, &progress)?;
        let report = rewrite::repack(&source, &self.output, &options, &progress)?;

        let mut summary = Summary::of_files(&report.written, /* is_dry_run */ false);
        summary.add_layout(&report.layout);
        if let Some(cpus) = suited_cpus(report.layout.layout) {
            summary.add(format!("It suits {cpus}"));
            if options.layout.is_none() {
                terminal::note("the layout was picked for this CPU; for another, give --layout 4x4 or 4x8");
            }
        }
        self.json_flag.show(summary, &report)?;
        Ok(Outcome::Done)
    }
}
