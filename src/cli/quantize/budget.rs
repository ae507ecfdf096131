//! The flags that take the place of a TYPE: how large the file may be.

use crate::engine::Usage;
use crate::quantize::budget::Budget;

/// A number, and how it was spelled, which names its file.
type Spelled<T> = (T, String);

#[derive(clap::Args)]
#[group(id = "budget", multiple = false, conflicts_with_all = ["pure", "prune_layers"])]
pub(super) struct Flags {
    /// In place of a TYPE: measure each tensor, and choose the best mix for a file of at most this size, such as 900M
    #[arg(long, value_name = "SIZE", value_delimiter = ',', value_parser = size)]
    target_size: Vec<Spelled<u64>>,
    /// The same, for at most this many bits for each weight
    #[arg(long, value_name = "BITS", value_delimiter = ',', value_parser = bits)]
    target_bpw: Vec<Spelled<f64>>,
    /// The same, for a model that runs in this much memory with a context of -c tokens
    #[arg(long, value_name = "SIZE", value_delimiter = ',', value_parser = size)]
    target_memory: Vec<Spelled<u64>>,
}

fn size(text: &str) -> Result<Spelled<u64>, &'static str> {
    let bytes = parse_size::parse_size(text.trim()).map_err(|_| "expected a size such as 900M, 2G or 1.5GiB")?;
    Ok((bytes, text.replace(' ', "")))
}

fn bits(text: &str) -> Result<Spelled<f64>, &'static str> {
    let bits = text
        .trim()
        .parse()
        .ok()
        .filter(|bits: &f64| bits.is_finite() && *bits > 0.0);
    let bits = bits.ok_or("expected a number such as 3.5")?;
    Ok((bits, format!("{bits}bpw")))
}

impl Flags {
    pub fn counts_memory(&self) -> bool {
        !self.target_memory.is_empty()
    }

    /// Each with the ending of its file's name.
    pub fn budgets(&self, usage: Usage) -> Vec<(Budget, String)> {
        let sizes = self
            .target_size
            .iter()
            .map(|(bytes, name)| (Budget::Bytes(*bytes), name.clone()));
        let rates = self
            .target_bpw
            .iter()
            .map(|(bits, name)| (Budget::BitsPerWeight(*bits), name.clone()));
        let memory = |&(bytes, ref name): &Spelled<u64>| (Budget::Memory { bytes, usage }, format!("in-{name}"));
        sizes
            .chain(rates)
            .chain(self.target_memory.iter().map(memory))
            .collect()
    }
}
