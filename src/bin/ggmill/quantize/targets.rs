//! Defines the flags that take the place of a TYPE. Each sets a target size, which is how large the file may be.

use ggmill::quantize::{Size, Target};

#[derive(clap::Args)]
#[group(id = "budget", multiple = false, conflicts_with_all = ["pure", "prune_layers"])]
pub(super) struct SizeFlags {
    /// In place of a TYPE: measure each tensor, and choose the best mix for a file of at most this size, such as 900M,
    /// or no larger than a preset's file, such as Q4_K_M
    #[arg(long, value_name = "SIZE", value_delimiter = ',', value_parser = parse_size_or_preset)]
    target_size: Vec<Target>,
    /// The same, for at most this many bits for each weight
    #[arg(long, value_name = "BITS", value_delimiter = ',', value_parser = parse_bits)]
    target_bpw: Vec<f64>,
    /// The same, for a model that runs in this much memory with a context of -c tokens
    #[arg(long, value_name = "SIZE", value_delimiter = ',')]
    pub target_memory: Vec<Size>,
}

/// Parses the value of `--target-size`. A bare number is a size in bytes, and never the number of a file type.
fn parse_size_or_preset(text: &str) -> Result<Target, &'static str> {
    if let Ok(size) = text.parse() {
        return Ok(Target::Size(size));
    }
    match text.trim().parse() {
        Ok(preset) => Ok(Target::SizeOf(preset)),
        Err(_) => Err("expected a size such as 900M, 2G or 1.5GiB, or a preset such as Q4_K_M"),
    }
}

/// Parses the value of `--target-bpw`, which must be a positive number.
fn parse_bits(text: &str) -> Result<f64, &'static str> {
    match text.trim().parse::<f64>() {
        Ok(bits) if bits.is_finite() && bits > 0.0 => Ok(bits),
        _ => Err("expected a number such as 3.5"),
    }
}

impl SizeFlags {
    /// Returns a target for each value of these flags.
    pub fn targets(&self) -> Vec<Target> {
        let mut targets = self.target_size.clone();
        targets.extend(self.target_bpw.iter().copied().map(Target::BitsPerWeight));
        targets.extend(self.target_memory.iter().cloned().map(Target::Memory));
        targets
    }
}
