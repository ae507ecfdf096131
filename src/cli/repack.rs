//! `ggmill repack`

use std::path::PathBuf;

use super::Outcome;
use super::options::Threads;
use super::replacing::Consent;
use super::terminal::{self, Bars, Form};
use super::written::Account;
use crate::common::error::Result;
use crate::gguf::TensorType;
use crate::source::Source;
use crate::sys::atomic;
use crate::write::repack;
use ggmill_kernels::Isa;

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
    form: Form,
    #[command(flatten)]
    threads: Threads,
    #[command(flatten)]
    consent: Consent,
}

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
        atomic::check_target(&self.output, &[])?;
        let layout = match self.layout {
            Layout::Auto => Isa::best().interleaved_layout().parse()?,
            Layout::FourByFour => TensorType::Q4_0_4_4,
            Layout::FourByEight => TensorType::Q4_0_4_8,
            Layout::EightByEight => TensorType::Q4_0_8_8,
            Layout::Plain => TensorType::Q4_0,
        };
        let (plan, tally) = repack::plan(&Source::open(&self.input, &Bars::default())?, layout)?;
        self.consent.write(&plan, &self.output, "Repacking")?;
        let mut account = Account::of_files("Wrote", &plan, &self.output)?;
        account.add_layout(layout, &tally);
        if let Some(cpus) = suited_cpus(layout) {
            account.add(format!("It suits {cpus}"));
            if matches!(self.layout, Layout::Auto) {
                terminal::note("the layout was picked for this CPU; for another, give --layout 4x4 or 4x8");
            }
        }
        account.show(self.form)?;
        Ok(Outcome::Done)
    }
}
