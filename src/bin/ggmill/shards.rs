//! `ggmill split` cuts a GGUF into shards, and `ggmill merge` joins them again.

use std::path::PathBuf;

use ggmill::rewrite::{self, MergeOptions, ShardLimit, SplitOptions};

use crate::Outcome;
use crate::failure::Result;
use crate::options::{Consent, decimal_size};
use crate::terminal::{JsonFlag, TerminalProgress};
use crate::written::Summary;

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
    json_flag: JsonFlag,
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
    json_flag: JsonFlag,
    #[command(flatten)]
    consent: Consent,
}

impl Split {
    pub fn run(self) -> Result<Outcome> {
        let mut options = SplitOptions::default();
        options.limit = match self.split_max_size {
            Some(bytes) => ShardLimit::Bytes(bytes),
            None => ShardLimit::Tensors(self.split_max_tensors as usize),
        };
        options.overwrite = self.consent.yes;
        let written = rewrite::split(&self.input, &self.prefix, &options, &TerminalProgress::default())?;
        self.json_flag
            .show(Summary::of_files(&written, /* is_dry_run */ false), &written)?;
        Ok(Outcome::Done)
    }
}

impl Merge {
    pub fn run(self) -> Result<Outcome> {
        let mut options = MergeOptions::default();
        options.force = self.force;
        options.overwrite = self.consent.yes;
        let written = rewrite::merge(&self.first_shard, &self.output, &options, &TerminalProgress::default())?;
        self.json_flag
            .show(Summary::of_files(&written, /* is_dry_run */ false), &written)?;
        Ok(Outcome::Done)
    }
}
