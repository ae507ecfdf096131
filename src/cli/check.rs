//! `ggmill check`

use std::path::{Path, PathBuf};

use serde_json::json;

use super::format::printable;
use super::loading::Loading;
use super::options::Threads;
use super::terminal::{Bars, Form};
use super::{Outcome, for_each_model};
use crate::common::error::Result;
use crate::common::text;
use crate::inspect::Findings;
use crate::inspect::chatting::{Repair, Warning};
use crate::source::Needs;
use crate::write::compatibility::{Objection, Remedy, Runtime};

/// Look for faults in a model's structure, keys, tensors, vocabulary and chat template
#[derive(clap::Args)]
#[command(
    after_help = "Exits with 3 if there is a fault. A warning is for a model that loads, but will not chat as it should.\n\nExample:\n  ggmill check smol.gguf --runtime llama.cpp"
)]
pub(super) struct Args {
    /// GGUF files, checkpoint folders or Hub names
    #[arg(value_name = "SOURCE", required = true)]
    sources: Vec<PathBuf>,
    /// Also say why this runtime would not load it, and how to mend that
    #[arg(long, value_parser = ["llama.cpp", "arclight"])]
    runtime: Option<String>,
    #[command(flatten)]
    form: Form,
    #[command(flatten)]
    threads: Threads,
    #[command(flatten)]
    loading: Loading,
}

impl Args {
    /// The problem, and the command that mends it.
    fn explain(source: &Path, Objection { problem, remedy }: Objection) -> String {
        let path = source.display();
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

    /// `None` for a source that `edit` does not take.
    fn repairing(source: &Path, repair: &Repair) -> Option<String> {
        let change = match repair {
            Repair::Template(name) => format!("--chat-template {name}"),
            Repair::SetToken { key, id } => format!("--set {key}={id}"),
            Repair::FromOriginal => "--copy-tokenizer-from ORIGINAL".into(),
        };
        let path = source.is_file().then(|| source.to_string_lossy())?;
        Some(format!("ggmill edit {} {change}", shlex::try_quote(&path).ok()?))
    }

    pub fn run(self) -> Result<Outcome> {
        self.threads.apply()?;
        Ok(for_each_model(&self.sources, |source| self.check(source)))
    }

    fn check(&self, source: &Path) -> Result<Outcome> {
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
            warnings,
            notes,
        } = Findings::of(source, &self.loading.options(Needs::Weights), runtime, &Bars::default())?;
        faults.extend(objections.into_iter().map(|objection| Self::explain(source, objection)));
        let mut verdict = match faults.len() {
            0 => "no faults".into(),
            count => text::count(count, "fault"),
        };
        if !warnings.is_empty() {
            verdict += &format!(", {}", text::count(warnings.len(), "warning"));
        }
        let mut lines = Vec::from_iter(faults.iter().map(|fault| format!("fault: {fault}")));
        let mut in_json = Vec::new();
        for Warning { problem, repair, .. } in &warnings {
            let command = Self::repairing(source, repair);
            lines.push(format!("warning: {problem}"));
            lines.extend(command.iter().map(|command| format!("  {command}")));
            in_json.push(json!({"problem": problem, "repair": command}));
        }
        lines.extend(notes.iter().map(|note| format!("note: {note}")));
        let path = source.to_string_lossy();
        lines.push(format!("{path}: {verdict}"));
        self.form.show_one_of(
            self.sources.len() > 1,
            Vec::from_iter(lines.iter().map(|line| printable(line))).join("\n"),
            &json!({"path": path, "passed": faults.is_empty(), "faults": faults, "warnings": in_json, "notes": notes}),
        )?;
        Ok(Outcome::passed_if(faults.is_empty()))
    }
}
