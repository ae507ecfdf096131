//! `ggmill hash` prints or checks the digests of tensors, in llama-gguf-hash's format.

use std::path::{Path, PathBuf};

use ggmill::inspect::{self, HashOptions, HashReport, ManifestCheck};

use crate::failure::Result;
use crate::options::Threads;
use crate::terminal::{self, JsonFlag};
use crate::{Outcome, for_each_model};

/// Print the SHA-256 of each tensor and of all together, or check them
#[derive(clap::Args)]
#[command(after_help = "Metadata is not hashed, so editing it changes no digest.\n\n\
    Examples:\n  ggmill hash smol.gguf > smol.sha256\n  ggmill hash smol.gguf --check smol.sha256")]
pub(super) struct Args {
    /// GGUF files. A first shard stands for its whole set
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Compare with an earlier output, and exit with 3 unless it covers all tensors and nothing differs
    #[arg(long, value_name = "MANIFEST")]
    check: Option<PathBuf>,
    /// Only the digest of the whole model
    #[arg(long)]
    no_layer: bool,
    /// Accepted for llama-gguf-hash's sake; it is the only algorithm
    #[arg(long)]
    sha256: bool,
    #[command(flatten)]
    json_flag: JsonFlag,
    #[command(flatten)]
    threads: Threads,
}

/// Formats the lines of a manifest, each with its verdict if it was checked.
fn format_manifest(report: &HashReport) -> String {
    let mut lines = Vec::new();
    for (index, (name, digest)) in report.lines().into_iter().enumerate() {
        let verdict = match report.check.as_ref().map(|check| check.agreements[index]) {
            None => "",
            Some(None) => "  -  Not Found",
            Some(Some(true)) => "  -  Ok",
            Some(Some(false)) => "  -  Mismatch",
        };
        lines.push(format!("sha256    {digest}  {name}{verdict}"));
    }
    lines.join("\n")
}

/// Sums up a check on standard error, so that standard output stays a manifest. `missing` counts the digests for which
/// the manifest has no line, which alone is no failure. `uncovered` names the files for which it has neither the whole
/// digest nor those of all tensors, and any such file fails the check.
fn print_check_summary(check: &ManifestCheck, path: &Path) {
    let (agreeing, differing, missing) = (check.agreeing, check.differing.len(), check.missing);
    if agreeing + differing == 0 {
        let path = path.display();
        return terminal::note(&format!(
            "the manifest has no line for {path}; names must match as they were typed"
        ));
    }
    terminal::print_status(&format!(
        "Digests that agree: {agreeing}; that differ: {differing}; that the manifest lacks: {missing}"
    ));
    if !check.uncovered.is_empty() {
        terminal::note(&format!("the manifest does not cover {}", check.uncovered.join(", ")));
    }
}

impl Args {
    pub fn run(self) -> Result<Outcome> {
        self.threads.apply()?;
        let mut options = HashOptions::default();
        options.manifest = self.check;
        options.whole_only = self.no_layer;
        Ok(for_each_model(&self.files, |path| {
            let report = inspect::hash(path, &options)?;
            self.json_flag
                .show_for_file(self.files.len() > 1, format_manifest(&report), &report)?;
            if let Some(check) = &report.check {
                print_check_summary(check, path);
            }
            Ok(Outcome::passed_if(report.check.is_none_or(|check| check.passed)))
        }))
    }
}
