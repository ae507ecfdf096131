//! Changes a GGUF's metadata, in a copy or in place.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::Serialize;

use super::keys;
use crate::chat::{ChatTemplate, TemplateSource};
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, InFile, Refusal, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::gguf::{Metadata, Value};
use crate::inspect::{self, Findings};
use crate::source::{self, Needs, Source, shards};
use crate::sys::atomic::{self, PendingFile};
use crate::sys::bytes::Bytes;
use crate::write::report::Written;
use crate::write::{OutputKind, OverwriteGuard, Plan};

/// What to [`edit`](super::edit()). The changes are made in the order of these fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EditOptions {
    /// Takes every `tokenizer.*` key from this source, which must have the same plain tokens.
    pub copy_tokenizer_from: Option<PathBuf>,
    /// The keys to remove.
    pub remove: Vec<String>,
    /// Keys and their new values. A key keeps its type; a new one may name its type, as in `u16:7`. An array is a JSON list.
    pub set: Vec<(String, String)>,
    /// Replaces the chat template.
    pub chat_template: Option<TemplateSource>,
    /// Writes the file even if the change breaks its tokenizer or its chat template.
    pub force: bool,
    /// Replaces an output even if it holds other tensors than the input.
    pub overwrite: bool,
}

/// A key's value before and after an edit.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct KeyChange {
    /// `None` if the key was added.
    pub old: Option<Value>,
    /// `None` if the key was removed.
    pub new: Option<Value>,
}

/// The result of [`edit`](super::edit()).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct EditReport {
    /// The files that were written.
    #[serde(flatten)]
    pub written: Written,
    /// The keys that changed, by their names.
    pub changes: IndexMap<String, KeyChange>,
}

fn apply(plan: &mut Plan, input: &Path, options: &EditOptions, progress: &dyn Progress) -> Result<()> {
    if let Some(path) = &options.copy_tokenizer_from {
        let headers_only = source::SourceOptions {
            needs: Needs::Headers,
            ..Default::default()
        };
        let original = Source::open_with(path, &headers_only, progress)?;
        keys::copy_tokenizer(&mut plan.metadata, &original.metadata)
            .map_err(|problem| format!("cannot take the tokenizer of {}: {problem}", path.display()))
            .in_file(input)?;
        plan.inputs.extend(original.files);
    }
    for key in &options.remove {
        keys::remove(&mut plan.metadata, key).in_file(input)?;
    }
    for (key, value) in &options.set {
        keys::set(&mut plan.metadata, key, value).in_file(input)?;
    }
    if let Some(template) = &options.chat_template {
        plan.metadata.replace(ChatTemplate::KEY, template.read()?);
        let for_tools = ChatTemplate::key_for_tools();
        if plan.metadata.get(&for_tools).is_some() {
            progress.advise(&diagnostic![
                "a conversation with tools keeps its own template; to change that, give ",
                Setting::RemoveKey,
                format!(" {for_tools}")
            ]);
        }
        if let TemplateSource::File(path) = template {
            plan.inputs.push(path.clone());
        }
    }
    Ok(())
}

/// Refuses a change that breaks a sound tokenizer or template, and notes what is wrong with the result.
fn check(input: &Path, before: &Metadata, after: &Metadata, force: bool, progress: &dyn Progress) -> Result<()> {
    let [old, new] = [before, after].map(|metadata| {
        let mut findings = Findings::default();
        findings.check_tokenizer(metadata);
        findings
    });
    // One fault can hide another, so a file that has one already may be mended step by step.
    if let Some(fault) = new.worst()
        && old.worst().is_none()
        && !force
    {
        let message = diagnostic![
            format!("after this change, {fault}; nothing was written, but "),
            Setting::Force,
            " would"
        ];
        return Err(Error::refused(Refusal::BreaksTokenizer, input, message));
    }
    for fault in &new.faults {
        progress.note(fault);
    }
    for warning in &new.warnings {
        progress.note(&warning.problem);
    }
    Ok(())
}

/// Makes the changes to `plan`, and reports them as if it were written to `output`.
fn prepare(
    plan: &mut Plan,
    input: &Path,
    output: &Path,
    options: &EditOptions,
    progress: &dyn Progress,
) -> Result<EditReport> {
    let before = plan.metadata.clone();
    apply(plan, input, options, progress)?;
    check(input, &before, &plan.metadata, options.force, progress)?;
    let mut changes = IndexMap::new();
    for (key, [old, new]) in inspect::differing_keys([&before, &plan.metadata]) {
        let (old, new) = (old.cloned(), new.cloned());
        changes.insert(key.to_owned(), KeyChange { old, new });
    }
    Ok(EditReport {
        written: Written::new(plan, output)?,
        changes,
    })
}

fn edit_in_place(input: &Path, options: &EditOptions, progress: &dyn Progress) -> Result<EditReport> {
    shards::complete_if_interrupted(input);
    // Edits of one file take turns, so that each starts from the result of the last.
    let _turn = atomic::lock(input)?;
    // The whole set must open, but only its first file is written again, since no other has keys.
    shards::open(input)?;
    let mut plan = Plan::same_files_as(&shards::assemble(vec![(input.into(), Bytes::map(input)?)])?);
    let report = prepare(&mut plan, input, input, options, progress)?;
    // This is the one job whose output is its input, so only its other inputs are protected.
    atomic::check_target(input, &plan.inputs[1..])?;
    let files = plan.stage(input, "Writing", progress)?;
    // Windows does not replace a file that is mapped.
    drop(plan);
    PendingFile::commit(files.pending)?;
    Ok(report)
}

/// Writes the GGUF at `input` to `output` with other metadata. With no output, it replaces `input` once the new file is whole.
pub fn edit(input: &Path, output: Option<&Path>, options: &EditOptions, progress: &dyn Progress) -> Result<EditReport> {
    let Some(output) = output else {
        return edit_in_place(input, options, progress);
    };
    let mut plan = Plan::same_files_as(&shards::open(input)?);
    let report = prepare(&mut plan, input, output, options, progress)?;
    let mut guard = OverwriteGuard::new(&plan.inputs, options.overwrite, progress);
    guard.write(OutputKind::EditedCopy(&plan), &plan, output, "Writing")?;
    Ok(report)
}
