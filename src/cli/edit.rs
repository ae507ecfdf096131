//! `ggmill edit`

use std::path::PathBuf;

use serde_json::json;

use super::Outcome;
use super::format::describe;
use super::options::Template;
use super::replacing::Consent;
use super::terminal::{self, Bars, Form};
use super::written::Account;
use crate::chat::ChatTemplate;
use crate::common::error::{Error, InFile, Result};
use crate::gguf::Metadata;
use crate::inspect::{self, Findings};
use crate::source::{self, Needs, Source, shards};
use crate::sys::atomic;
use crate::sys::bytes::Bytes;
use crate::write::Plan;
use crate::write::edit;

/// Set and remove metadata keys; tensors stay as they are
#[derive(clap::Args)]
#[command(
    group(clap::ArgGroup::new("changes").args(["set", "remove", "chat_template_file", "chat_template", "copy_tokenizer_from"]).multiple(true).required(true)),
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
    #[command(flatten)]
    template: Template,
    /// Take the chat template, the special tokens and the rest of the tokenizer from the original; this comes first
    #[arg(long, value_name = "SOURCE")]
    copy_tokenizer_from: Option<PathBuf>,
    /// Write even if the change breaks the tokenizer or the chat template
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    form: Form,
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
            is_in_place: true,
            ..Plan::same_files_as(&first)
        })
    }

    fn change(&self, plan: &mut Plan) -> Result<()> {
        if let Some(path) = &self.copy_tokenizer_from {
            let options = source::Options {
                needs: Needs::Headers,
                ..Default::default()
            };
            let original = Source::open_with(path, &options, &Bars::default())?;
            edit::copy_tokenizer(&mut plan.metadata, &original.metadata)
                .map_err(|problem| format!("cannot take the tokenizer of {}: {problem}", path.display()))
                .in_file(&self.input)?;
            plan.inputs.extend(original.files);
        }
        self.remove
            .iter()
            .try_for_each(|key| edit::remove(&mut plan.metadata, key))
            .in_file(&self.input)?;
        self.set
            .iter()
            .try_for_each(|(key, value)| edit::set(&mut plan.metadata, key, value))
            .in_file(&self.input)?;
        if let Some(template) = self.template.read()? {
            plan.metadata.replace(ChatTemplate::KEY, template);
            let for_tools = ChatTemplate::key_for_tools();
            if plan.metadata.get(&for_tools).is_some() {
                terminal::note(&format!(
                    "a conversation with tools keeps its own template; to change that, give --remove {for_tools}"
                ));
            }
            plan.inputs.extend(self.template.chat_template_file.clone());
        }
        Ok(())
    }

    /// Refuses a change that brings a new fault, and notes the warnings that the result has.
    fn check(&self, before: &Metadata, after: &Metadata) -> Result<()> {
        let [old, new] = [before, after].map(|metadata| {
            let mut findings = Findings::default();
            findings.check_tokenizer(metadata);
            findings
        });
        // One fault can hide another, so a file that has one may be mended step by step.
        let was_sound = old.worst().is_none();
        if let Some(fault) = new.worst().filter(|_| was_sound && !self.force) {
            let problem = format!("after this change, {fault}; nothing was written, but --force would");
            return Err(Error::file(&self.input, problem));
        }
        let warnings = new.warnings.iter().map(|warning| &warning.problem);
        new.faults
            .iter()
            .chain(warnings)
            .for_each(|problem| terminal::note(problem));
        Ok(())
    }

    pub fn run(self) -> Result<Outcome> {
        // Edits in place take turns, so that each starts from the result of the last.
        let _turn = self.output.is_none().then(|| atomic::lock(&self.input)).transpose()?;
        let mut plan = self.plan()?;
        let before = plan.metadata.clone();
        self.change(&mut plan)?;
        self.check(&before, &plan.metadata)?;
        let account = self.account(&before, &plan)?;
        match &self.output {
            Some(output) => self.consent.write(&plan, output, "Writing")?,
            None => {
                let files = plan.stage(&self.input, "Writing", &Bars::default())?;
                // Windows does not replace a file that is mapped.
                drop((plan, before));
                files.commit()?;
            }
        }
        account.show(self.form)?;
        Ok(Outcome::Done)
    }

    fn account(&self, before: &Metadata, plan: &Plan) -> Result<Account> {
        let mut account = Account::of_files("Wrote", plan, self.output.as_ref().unwrap_or(&self.input))?;
        account.json["changes"] = json!({});
        for (key, values) in inspect::differing_keys([before, &plan.metadata]) {
            account.add(match values {
                [Some(old), Some(new)] => format!(
                    "Changed {key} from {} to {}",
                    describe(old, false),
                    describe(new, false)
                ),
                [None, Some(new)] => format!("Added {key}: {} ({})", describe(new, false), new.value_type().name()),
                _ => format!("Removed {key}"),
            });
            let [old, new] = values.map(|value| value.map(inspect::value_to_json));
            account.json["changes"][key] = json!({"old": old, "new": new});
        }
        Ok(account)
    }
}
