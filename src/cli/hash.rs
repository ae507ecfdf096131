//! `ggmill hash`, in llama-gguf-hash's format.

use std::path::PathBuf;

use super::Outcome;
use super::format::printable;
use super::options::Threads;
use super::terminal;
use crate::error::Result;
use crate::gguf::Gguf;
use crate::inspect::{Digests, read_manifest};

/// Print the SHA-256 of each tensor and of all together, or check them
#[derive(clap::Args)]
#[command(after_help = "Metadata is not hashed, so editing it changes no digest.\n\n\
    Examples:\n  ggmill hash smol.gguf > smol.sha256\n  ggmill hash smol.gguf --check smol.sha256")]
pub(super) struct Args {
    /// A GGUF file, or one shard
    file: PathBuf,
    /// Compare with an earlier output, and exit with 3 if anything differs
    #[arg(long, value_name = "MANIFEST")]
    check: Option<PathBuf>,
    /// Only the digest of the whole model
    #[arg(long)]
    no_layer: bool,
    /// Accepted for llama-gguf-hash's sake; it is the only algorithm
    #[arg(long)]
    sha256: bool,
    #[command(flatten)]
    threads: Threads,
}

impl Args {
    pub fn run(self) -> Result<Outcome> {
        self.threads.apply()?;
        let manifest = self.check.as_deref().map(read_manifest).transpose()?;
        let (Digests { tensors, model }, path) =
            (Digests::of(&Gguf::open(&self.file)?, !self.no_layer), self.file.display().to_string());
        let entries =
            tensors.into_iter().map(|(name, digest)| (format!("{path}:{name}"), digest)).chain([(path.clone(), model)]);
        let (mut lines, mut agreeing, mut differing) = (Vec::new(), 0, 0);
        for (name, digest) in entries.map(|(name, digest)| (printable(&name), digest)) {
            let verdict = match manifest.as_ref().map(|manifest| manifest.get(&name)) {
                None => "",
                Some(None) => "  -  Not Found",
                Some(Some(expected)) if *expected == digest => {
                    agreeing += 1;
                    "  -  Ok"
                }
                Some(Some(_)) => {
                    differing += 1;
                    "  -  Mismatch"
                }
            };
            lines.push(format!("sha256    {digest}  {name}{verdict}"));
        }
        terminal::show(lines.join("\n"))?;
        if manifest.is_some() && agreeing + differing == 0 {
            terminal::tell(&format!(
                "note: the manifest has no line for {}; names must match as they were typed",
                printable(&path)
            ));
        } else if manifest.is_some() {
            terminal::tell(&format!("Digests that agree: {agreeing}; that differ: {differing}"));
        }
        Ok(Outcome::passed_if(manifest.is_none() || (differing == 0 && agreeing > 0)))
    }
}
