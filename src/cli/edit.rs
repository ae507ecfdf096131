//! `ggmill edit`

use std::path::PathBuf;

use super::format::{describe, printable};
use super::replacing::Consent;
use super::terminal::{self, Bars};
use super::{Outcome, written};
use crate::chat::ChatTemplate;
use crate::common::error::{InFile, Result};

use crate::inspect;
use crate::source::shards;
use crate::sys::atomic;
use crate::sys::bytes::Bytes;
use crate::write::Plan;
use crate::write::edit;

/// Set and remove metadata keys; tensors stay as they are
#[derive(clap::Args)]
#[command(
    group(clap::ArgGroup::new("changes").args(["set", "remove", "chat_template_file"]).multiple(true).required(true)),
    after_help = "Example:\n  ggmill edit smol.gguf --set general.name=Smol --chat-template-file template.jinja"
)]
pub(super) struct Args {
    /// A GGUF file, or the first shard of one
    input: PathBuf,
    /// The file to write [default: replace INPUT, once the new file is whole]
    output: Option<PathBuf>,
    /// An existing key keeps its type. A new one takes a type as in u16:7 or str:7, or else its standard one or a guess. An array is a JSON list
    #[arg(long, value_name = "KEY=VALUE", value_parser = assignment)]
    set: Vec<(String, String)>,
    /// Remove a key; this comes before any --set
    #[arg(long, value_name = "KEY")]
    remove: Vec<String>,
    /// Replace the chat template by this Jinja file
    #[arg(long, value_name = "FILE")]
    chat_template_file: Option<PathBuf>,
    #[command(flatten)]
    consent: Consent,
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .filter(|(key, _)| !key.is_empty())
        .map(|(key, value)| (key.into(), value.into()))
        .ok_or("expected KEY=VALUE")
}

impl Args {
    /// In place, only the first file changes, since no other has keys.
    fn plan(&self) -> Result<Plan> {
        let source = shards::open(&self.input)?;
        if self.output.is_some() {
            return Ok(Plan::same_files_as(&source));
        }
        let first = shards::assemble(vec![(self.input.clone(), Bytes::map(&self.input)?)])?;
        Ok(Plan {
            inputs: Vec::new(),
            ..Plan::same_files_as(&first)
        })
    }

    pub fn run(self) -> Result<Outcome> {
        // Edits in place take turns, so that each starts from the result of the last.
        let _turn = self.output.is_none().then(|| atomic::lock(&self.input)).transpose()?;
        let mut plan = self.plan()?;
        let before = plan.metadata.clone();
        self.remove
            .iter()
            .try_for_each(|key| edit::remove(&mut plan.metadata, key))
            .in_file(&self.input)?;
        self.set
            .iter()
            .try_for_each(|(key, value)| edit::set(&mut plan.metadata, key, value))
            .in_file(&self.input)?;
        if let Some(path) = &self.chat_template_file {
            plan.metadata.replace(ChatTemplate::KEY, ChatTemplate::read(path)?);
            plan.inputs.push(path.clone());
        }
        match &self.output {
            Some(output) => self.consent.write(&plan, output, "Writing")?,
            None => drop(plan.write(&self.input, "Writing", &Bars::default())?),
        }
        terminal::show(written::files(
            "Wrote",
            &plan,
            self.output.as_ref().unwrap_or(&self.input),
        )?)?;
        inspect::differing_keys([&before, &plan.metadata])
            .into_iter()
            .try_for_each(|(key, values)| {
                let change = match values {
                    [Some(old), Some(new)] => {
                        format!(
                            "Changed {key} from {} to {}",
                            describe(old, false),
                            describe(new, false)
                        )
                    }
                    [None, Some(new)] => format!("Added {key}: {} ({})", describe(new, false), new.value_type().name()),
                    _ => format!("Removed {key}"),
                };
                terminal::show(format_args!("  {}", printable(&change)))
            })?;
        Ok(Outcome::Done)
    }
}
