//! `ggmill edit` changes the metadata of GGUF files.

use std::path::{Path, PathBuf};

use ggmill::rewrite::{self, EditOptions, EditReport};

use crate::failure::Result;
use crate::format::describe;
use crate::options::{Consent, Template};
use crate::terminal::{JsonFlag, TerminalProgress};
use crate::written::Summary;
use crate::{Outcome, for_each_model, wrong_usage};

/// Set and remove metadata keys; tensors stay as they are
#[derive(clap::Args)]
#[command(
    group(clap::ArgGroup::new("changes").args(["set", "remove", "chat_template_file", "chat_template", "copy_tokenizer_from"]).multiple(true).required(true)),
    override_usage = "ggmill edit [OPTIONS] INPUT [OUTPUT]\n       ggmill edit [OPTIONS] --in-place FILE...",
    after_help = "Examples:\n  ggmill edit smol.gguf --set general.name=Smol --chat-template-file template.jinja\n  \
    ggmill edit --in-place smol-Q4_0.gguf smol-Q8_0.gguf --set general.license=mit"
)]
pub(super) struct Args {
    /// A GGUF file, or the first shard of one
    input: PathBuf,
    /// The file to write [default: replace INPUT, once the new file is whole]
    #[arg(value_name = "OUTPUT")]
    rest: Vec<PathBuf>,
    /// Change each file that is named in place; none of them is an output
    #[arg(long)]
    in_place: bool,
    /// An existing key keeps its type. A new one takes a type as in u16:7 or str:7, or else its standard one or a guess. An array is a JSON list
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_assignment)]
    set: Vec<(String, String)>,
    /// Remove a key; this comes before any --set
    #[arg(long, value_name = "KEY")]
    remove: Vec<String>,
    #[command(flatten)]
    template: Template,
    /// Take the chat template, the special tokens and the rest of the tokenizer from the original; this comes first
    #[arg(long, value_name = "SOURCE")]
    copy_tokenizer_from: Option<PathBuf>,
    /// Write even if the change breaks the tokenizer or the chat template
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    json_flag: JsonFlag,
    #[command(flatten)]
    consent: Consent,
}

/// Parses the value of `--set`.
fn parse_assignment(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.into(), value.into())),
        _ => Err("expected KEY=VALUE"),
    }
}

/// Lists the files that were written, and a line for each key that changed.
fn summarize(report: &EditReport) -> Summary {
    let mut summary = Summary::of_files(&report.written, /* is_dry_run */ false);
    for (key, change) in &report.changes {
        summary.add(match (&change.old, &change.new) {
            (Some(old), Some(new)) => format!(
                "Changed {key} from {} to {}",
                describe(old, /* whole */ false),
                describe(new, /* whole */ false)
            ),
            (None, Some(new)) => format!(
                "Added {key}: {} ({})",
                describe(new, /* whole */ false),
                new.type_name()
            ),
            _ => format!("Removed {key}"),
        });
    }
    summary
}

impl Args {
    pub fn run(self) -> Result<Outcome> {
        let mut options = EditOptions::default();
        options.copy_tokenizer_from = self.copy_tokenizer_from;
        options.remove = self.remove;
        options.set = self.set;
        options.chat_template = self.template.source();
        options.force = self.force;
        options.overwrite = self.consent.yes;
        let edit = |input: &Path, output: Option<&Path>| {
            let report = rewrite::edit(input, output, &options, &TerminalProgress::default())?;
            self.json_flag
                .show_for_file(self.in_place, summarize(&report), &report)?;
            Ok(Outcome::Done)
        };
        if self.in_place {
            let files = [vec![self.input], self.rest].concat();
            return Ok(for_each_model(&files, |file| edit(file, None)));
        }
        if self.rest.len() > 1 {
            wrong_usage("edit", "too many arguments; to change several files, give --in-place");
        }
        edit(&self.input, self.rest.first().map(PathBuf::as_path))
    }
}
