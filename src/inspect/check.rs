//! The `check` job: a model's faults and warnings, each with the command that mends it.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::Findings;
use super::chatting::Repair;
use crate::common::error::Result;
use crate::common::json;
use crate::common::progress::Progress;
use crate::source::{Needs, SourceOptions};
use crate::write::compatibility::{Objection, Remedy, Runtime};

/// The options of [`check`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CheckOptions {
    /// How the model is opened. Its weights are fetched, whatever this asks for.
    pub source: SourceOptions,
    /// Also finds what would keep this runtime from loading the model.
    pub runtime: Option<Runtime>,
}

/// What is wrong with a model.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CheckReport {
    /// The model, as it was named.
    #[serde(serialize_with = "json::path")]
    pub path: PathBuf,
    /// Whether there are no faults.
    pub passed: bool,
    /// What keeps the model from loading, or from working.
    pub faults: Vec<String>,
    /// What lets it load, but not chat as it should.
    pub warnings: Vec<CheckWarning>,
    /// What could not be checked, and what is odd but works.
    pub notes: Vec<String>,
}

/// A flaw in a model's chat template or end tokens.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CheckWarning {
    /// The flaw, in words.
    pub problem: String,
    /// The `ggmill edit` command that mends it, if the model is a GGUF file.
    pub repair: Option<String>,
}

/// The problem, followed by the command that mends it.
fn with_remedy(model: &Path, Objection { problem, remedy }: Objection) -> String {
    let path = model.display();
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

/// The command that makes `repair`. There is none for a checkpoint or a Hub name, which `edit` does not take.
fn edit_command(model: &Path, repair: &Repair) -> Option<String> {
    if !model.is_file() {
        return None;
    }
    let change = match repair {
        Repair::Template(name) => format!("--chat-template {name}"),
        Repair::SetToken { key, id } => format!("--set {key}={id}"),
        Repair::FromOriginal => "--copy-tokenizer-from ORIGINAL".into(),
    };
    let path = model.to_string_lossy();
    Some(format!("ggmill edit {} {change}", shlex::try_quote(&path).ok()?))
}

/// Looks for faults in a model's structure, keys, tensors, vocabulary and chat template. A damaged file gives a report
/// with faults; the call fails only if the file cannot be read at all.
pub fn check(path: impl AsRef<Path>, options: &CheckOptions, progress: &dyn Progress) -> Result<CheckReport> {
    let path = path.as_ref();
    let opening = SourceOptions {
        needs: Needs::Weights,
        ..options.source.clone()
    };
    let findings = Findings::of(path, &opening, options.runtime, progress)?;
    let mut faults = findings.faults;
    for objection in findings.objections {
        faults.push(with_remedy(path, objection));
    }
    let mut warnings = Vec::new();
    for warning in findings.warnings {
        warnings.push(CheckWarning {
            repair: edit_command(path, &warning.repair),
            problem: warning.problem,
        });
    }
    Ok(CheckReport {
        path: path.into(),
        passed: faults.is_empty(),
        faults,
        warnings,
        notes: findings.notes,
    })
}
