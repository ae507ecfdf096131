//! Flags that several commands share.

use std::path::{Path, PathBuf};

use super::terminal::tell;
use crate::common::error::{Error, Result};
use crate::common::text;
use crate::evaluate;
use crate::ops::numa;
use crate::sys::cpu;

#[derive(clap::Args)]
pub(super) struct Threads {
    /// Threads to use [default: one for each physical core]
    #[arg(short, long, value_name = "N", allow_negative_numbers = true, value_parser = clap::value_parser!(i32).range(-1..=1024))]
    pub threads: Option<i32>,
}

impl Threads {
    /// Sets the number for the rest of the program. As in llama.cpp, 0 and -1 mean the default.
    pub fn apply(&self) -> Result<()> {
        let count = self
            .threads
            .filter(|&count| count > 0)
            .map_or_else(cpu::default_threads, |count| count as usize);
        let built = rayon::ThreadPoolBuilder::new().num_threads(count).build_global();
        built.map_err(|error| Error::Request(format!("cannot start {count} threads: {error}")))
    }
}

#[derive(clap::Args)]
#[group(id = "text", multiple = false)]
pub(super) struct Text {
    /// Read the text from a UTF-8 file
    #[arg(short, long, value_name = "FILE")]
    pub file: Option<PathBuf>,
    /// The text itself
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
}

impl Text {
    /// What a report calls the text, if one was given.
    pub fn name(&self) -> Option<String> {
        let file = self
            .file
            .as_deref()
            .and_then(Path::file_name)
            .map(|name| name.display().to_string());
        file.or_else(|| self.prompt.as_ref().map(|_| "the given text".into()))
    }

    /// As in llama.cpp, a file's last line end is not part of its text.
    pub fn read(&self) -> Result<Option<String>> {
        let Some(path) = &self.file else {
            return Ok(self.prompt.clone());
        };
        text::read(path).map(|text| Some(text.strip_suffix('\n').unwrap_or(&text).to_owned()))
    }
}

#[derive(clap::Args)]
pub(super) struct Scoring {
    #[command(flatten)]
    pub text: Text,
    /// Tokens in a chunk; the second half of each is scored [default: 512]
    #[arg(short, long = "ctx-size", value_name = "N", value_parser = clap::value_parser!(u32).range(4..))]
    pub context: Option<u32>,
    /// Score at most this many chunks [default: all]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = clap::value_parser!(i32).range(-1..))]
    pub chunks: Option<i32>,
}

impl Scoring {
    pub fn options(&self) -> Result<evaluate::Options> {
        let chunks = self.chunks.and_then(|chunks| usize::try_from(chunks).ok());
        Ok(evaluate::Options {
            text: self.text.read()?,
            context: self
                .context
                .map_or(evaluate::Options::default().context, |context| context as usize),
            chunks,
            text_file: self.text.file.clone(),
        })
    }
}

/// Parses a finite number that is not negative.
pub(super) fn non_negative<T: std::str::FromStr + Into<f64> + Copy>(text: &str) -> Result<T, &'static str> {
    text.parse()
        .ok()
        .filter(|&number: &T| (0.0..f64::INFINITY).contains(&number.into()))
        .ok_or("expected a number, 0 or more")
}

/// Makes a parser of numbers from `least` to `most`.
pub(super) fn between(least: f32, most: f32) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| (least..=most).contains(number));
        number.ok_or_else(|| match most {
            f32::MAX => format!("expected a number, {least} or more"),
            _ => format!("expected a number from {least} to {most}"),
        })
    }
}

/// Parses a size, in decimal units unless it says otherwise, as llama-gguf-split does: 500M, 2G.
pub(super) fn decimal_size(text: &str) -> Result<u64, &'static str> {
    // A bare number is more likely a forgotten unit than a count of bytes.
    let bytes = parse_size::parse_size(text)
        .ok()
        .filter(|&bytes| bytes > 0 && text.contains(char::is_alphabetic));
    bytes.ok_or("expected a size such as 500M or 2G")
}

/// Threads, for a command that runs a model.
#[derive(clap::Args)]
pub(super) struct Compute {
    #[command(flatten)]
    pub threads: Threads,
    #[command(flatten)]
    pub numa: Numa,
}

impl Compute {
    pub fn apply(&self) -> Result<()> {
        self.threads.apply()?;
        self.numa.apply(rayon::current_num_threads())
    }
}

#[derive(clap::Args)]
#[group(id = "placement")]
pub(super) struct Numa {
    /// With tp, each NUMA node's pinned threads own a share of every matrix, placed in that node's memory
    #[arg(long, value_name = "MODE", default_value = "none", value_parser = ["none", "tp"])]
    numa: String,
    /// How many nodes `--numa tp` uses [default: all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    nodes: Option<u16>,
    /// Show which CPUs and rows each node has
    #[arg(long)]
    print_binding: bool,
}

impl Numa {
    pub fn apply(&self, threads: usize) -> Result<()> {
        match (&*self.numa, self.nodes) {
            ("tp", count) => numa::spread_over(count.map(usize::from))?,
            (_, Some(2..)) => return Err(Error::Request("--nodes above 1 needs --numa tp".into())),
            _ if self.print_binding => tell("no thread is pinned, and the system places all memory"),
            _ => {}
        }
        let seats = numa::seats(threads);
        let count = numa::nodes().len();
        for (index, node) in numa::nodes().iter().enumerate().filter(|_| self.print_binding) {
            let cpus = Vec::from_iter(seats.iter().filter(|(owner, _)| *owner == index).map(|(_, cpu)| cpu));
            tell(&format!(
                "node {}: a thread on each of the CPUs {cpus:?}; part {} of {count} of every matrix's rows",
                node.id,
                index + 1
            ));
        }
        Ok(())
    }
}
