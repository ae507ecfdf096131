//! `ggmill hash`, in llama-gguf-hash's format.

use std::path::PathBuf;

use serde_json::json;

use super::Outcome;
use super::format::printable;
use super::options::Threads;
use super::terminal::{self, Form};
use crate::common::error::Result;
use crate::gguf::Gguf;
use crate::inspect::{Digests, read_manifest};

/// Print the SHA-256 of each tensor and of all together, or check them
#[derive(clap::Args)]
#[command(after_help = "Metadata is not hashed, so editing it changes no digest.\n\n\
    Examples:\n  ggmill hash smol.gguf > smol.sha256\n  ggmill hash smol.gguf --check smol.sha256")]
pub(super) struct Args {
    /// A GGUF file, or one shard
    file: PathBuf,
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
    form: Form,
    #[command(flatten)]
    threads: Threads,
}

impl Args {
    pub fn run(self) -> Result<Outcome> {
        self.threads.apply()?;
        let manifest = self.check.as_deref().map(read_manifest).transpose()?;
        let Digests { tensors, model } = Digests::of(&Gguf::open(&self.file)?, !self.no_layer);
        let path = self.file.display().to_string();
        let by_name = serde_json::Map::from_iter(tensors.iter().map(|(name, digest)| (name.clone(), json!(digest))));
        let mut json = json!({"path": path, "sha256": model, "tensors": by_name});
        let entries = tensors
            .into_iter()
            .map(|(name, digest)| (format!("{path}:{name}"), digest))
            .chain([(path.clone(), model)]);
        let entries = Vec::from_iter(entries.map(|(name, digest)| (printable(&name), digest)));
        let lines = entries
            .iter()
            .map(|(name, digest)| format!("sha256    {digest}  {name}"));
        let Some(manifest) = manifest else {
            return self
                .form
                .show(Vec::from_iter(lines).join("\n"), &json)
                .map(|()| Outcome::Done);
        };

        let agreements = Vec::from_iter(entries.iter().map(|(name, digest)| Some(manifest.get(name)? == digest)));
        let lines = lines.zip(&agreements).map(|(line, agreement)| {
            format!(
                "{line}  -  {}",
                agreement.map_or("Not Found", |agrees| if agrees { "Ok" } else { "Mismatch" })
            )
        });
        self.form.show_text(Vec::from_iter(lines).join("\n"))?;
        let [agreeing, differing, missing] = [Some(true), Some(false), None]
            .map(|kind| agreements.iter().filter(|&&agreement| agreement == kind).count());
        terminal::remark(&if agreeing + differing == 0 {
            format!(
                "note: the manifest has no line for {}; names must match as they were typed",
                printable(&path)
            )
        } else {
            format!("Digests that agree: {agreeing}; that differ: {differing}; that the manifest lacks: {missing}")
        });
        let (whole, tensors) = agreements.split_last().expect("the whole model has a digest");
        let covers_all = whole.is_some() || (!tensors.is_empty() && tensors.iter().all(Option::is_some));
        let passed = differing == 0 && covers_all;
        let names = entries.iter().zip(&agreements);
        let mismatches = names.filter_map(|((name, _), agrees)| (*agrees == Some(false)).then_some(name));
        json["check"] = json!({"passed": passed, "agreeing": agreeing, "missing": missing, "differing": Vec::from_iter(mismatches)});
        self.form.show_json(&json)?;
        Ok(Outcome::passed_if(passed))
    }
}
