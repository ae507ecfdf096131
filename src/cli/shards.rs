//! `ggmill split` and `ggmill merge`

use std::path::{Path, PathBuf};

use super::options::decimal_size;
use super::terminal::{self, Bars};
use super::{Outcome, written};
use crate::common::error::Result;
use crate::source::shards;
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
}

/// Join the shards of a split GGUF into one file
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ggmill merge smol-00001-of-00002.gguf whole.gguf")]
pub(super) struct Merge {
    /// The others are found beside it
    first_shard: PathBuf,
    /// The file to write
    output: PathBuf,
}

fn rewrite(input: &Path, output: &Path, sharding: Sharding) -> Result<Outcome> {
    let plan = Plan {
        sharding,
        ..Plan::copy_of(&shards::open(input)?)
    };
    plan.write(output, "Writing", &Bars::default())?;
    terminal::show(written::files("Wrote", &plan, output)?)?;
    Ok(Outcome::Done)
}

impl Split {
    pub fn run(self) -> Result<Outcome> {
        rewrite(
            &self.input,
            &self.prefix,
            self.split_max_size.map_or(
                Sharding::MaxTensors(self.split_max_tensors as usize),
                Sharding::MaxBytes,
            ),
        )
    }
}

impl Merge {
    pub fn run(self) -> Result<Outcome> {
        rewrite(&self.first_shard, &self.output, Sharding::OneFile)
    }
}
