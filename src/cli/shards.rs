//! `ggmill split` and `ggmill merge`

use std::path::{Path, PathBuf};

use super::Outcome;
use super::options::decimal_size;
use super::replacing::Consent;
use super::terminal::Form;
use super::written::Account;
use crate::common::error::Result;
use crate::source::{Source, shards};
use crate::sys::bytes::Bytes;
use crate::write::{Plan, Sharding};

/// Split a GGUF into shards, as llama-gguf-split does
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ggmill split smol.gguf smol --split-max-size 50M")]
pub(super) struct Split {
    /// A GGUF file, or the first shard of one
    input: PathBuf,
    /// Shards are named PREFIX-00001-of-00003.gguf
    prefix: PathBuf,
    /// The most tensor data in a shard, such as 500M or 2G
    #[arg(long, value_name = "SIZE", value_parser = decimal_size, conflicts_with = "split_max_tensors")]
    split_max_size: Option<u64>,
    /// The most tensors in a shard
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = clap::value_parser!(u32).range(1..))]
    split_max_tensors: u32,
    #[command(flatten)]
    form: Form,
    #[command(flatten)]
    consent: Consent,
}

/// Join the shards of a split GGUF into one file
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ggmill merge smol-00001-of-00002.gguf whole.gguf")]
pub(super) struct Merge {
    /// The others are found beside it
    first_shard: PathBuf,
    /// The file to write
    output: PathBuf,
    /// Join shards even if they seem to come from different files
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    form: Form,
    #[command(flatten)]
    consent: Consent,
}

fn rewrite(source: &Source, output: &Path, sharding: Sharding, consent: &Consent, form: Form) -> Result<Outcome> {
    let plan = Plan {
        sharding,
        ..Plan::copy_of(source)
    };
    consent.write(&plan, output, "Writing")?;
    Account::of_files("Wrote", &plan, output)?.show(form)?;
    Ok(Outcome::Done)
}

impl Split {
    pub fn run(self) -> Result<Outcome> {
        let by_count = Sharding::MaxTensors(self.split_max_tensors as usize);
        let sharding = self.split_max_size.map_or(by_count, Sharding::MaxBytes);
        rewrite(
            &shards::open(&self.input)?,
            &self.prefix,
            sharding,
            &self.consent,
            self.form,
        )
    }
}

impl Merge {
    pub fn run(self) -> Result<Outcome> {
        let first = &self.first_shard;
        let source = if self.force {
            shards::open_trusting(first, &Bytes::map)
        } else {
            shards::open(first)
        }?;
        rewrite(&source, &self.output, Sharding::OneFile, &self.consent, self.form)
    }
}
