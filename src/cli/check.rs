//! `ggmill check`

use std::path::PathBuf;

use super::Outcome;
use super::format::printable;
use super::loading::Loading;
use super::options::Threads;
use super::terminal::{self, Bars};
use crate::common::error::Result;
use crate::common::text;
use crate::inspect::Findings;
use crate::source::Needs;
use crate::write::compatibility::{Objection, Remedy, Runtime};

/// Look for faults in a model's structure, keys, tensors, vocabulary and chat template
#[derive(clap::Args)]
#[command(after_help = "Exits with 3 if there is a fault.\n\nExample:\n  ggmill check smol.gguf --runtime llama.cpp")]
pub(super) struct Args {
    /// A GGUF file, a checkpoint folder or a Hub name
    source: PathBuf,
    /// Also say why this runtime would not load it, and how to mend that
    #[arg(long, value_parser = ["llama.cpp", "arclight"])]
    runtime: Option<String>,
    #[command(flatten)]
    threads: Threads,
    #[command(flatten)]
    loading: Loading,
}

impl Args {
    /// The problem, and the command that mends it.
    fn explain(&self, Objection { problem, remedy }: Objection) -> String {
        let path = self.source.display();
        let advice = match remedy {
            None => return problem,
            Some(Remedy::PlainLayout) => format!("mend it with `ggmill repack {path} OUTPUT --layout plain`"),
            Some(Remedy::Remake) => {
                "make the file again with `ggmill quantize --runtime arclight ORIGINAL OUTPUT Q4_0`".into()
            }
            Some(Remedy::Copy) => format!("mend it with `ggmill quantize --runtime arclight {path} OUTPUT COPY`"),
        };
        format!("{problem}; {advice}")
    }
    pub fn run(self) -> Result<Outcome> {
        self.threads.apply()?;
        let runtime = self.runtime.as_ref().map(|name| {
            if name == "arclight" {
                Runtime::ArcLight
            } else {
                Runtime::LlamaCpp
            }
        });
        let Findings {
            mut faults,
            objections,
            notes,
        } = Findings::of(
            &self.source,
            &self.loading.options(Needs::Weights),
            runtime,
            &Bars::default(),
        )?;
        faults.extend(objections.into_iter().map(|objection| self.explain(objection)));
        let verdict = if faults.is_empty() {
            "no faults".into()
        } else {
            text::count(faults.len(), "fault")
        };
        let lines = faults
            .iter()
            .map(|fault| format!("fault: {fault}"))
            .chain(notes.iter().map(|note| format!("note: {note}")));
        let lines = lines.chain([format!("{}: {verdict}", self.source.display())]);
        terminal::show(Vec::from_iter(lines.map(|line| printable(&line))).join("\n"))?;
        Ok(Outcome::passed_if(faults.is_empty()))
    }
}
