//! Implements `ggmill edit`, which changes a GGUF's metadata, either in a copy or in place.
//!
//! The changes are applied to a write plan that copies every tensor unchanged. Before anything is written, the
//! tokenizer and the chat template are checked as in `ggmill check`, and an edit that breaks them is refused.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::Serialize;

use super::keys;
use crate::chat::{ChatTemplate, TemplateSource, checks};
use crate::common::diagnostic::diagnostic;
use crate::common::error::{InFile, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::gguf::Value;
use crate::inspect::{self, KeyDifference};
use crate::source::{self, Needs, Source, shards};
use crate::sys::atomic::{self, PendingFile};
use crate::sys::bytes::Bytes;
use crate::write::report::Written;
use crate::write::{OutputKind, OverwriteGuard, Plan};

/// The options of [`edit`](super::edit()). The changes are applied in the order of these fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EditOptions {
    /// Replaces all `tokenizer.*` keys by those of this model, whose vocabulary may differ only in its special tokens.
    pub copy_tokenizer_from: Option<PathBuf>,
    /// The keys to remove.
    pub remove: Vec<String>,
    /// The keys to set, each with its new value as text. An existing key keeps its type. The value of a new key may
    /// start with a type, as in `u16:7`. An array is written as a JSON list.
    pub set: Vec<(String, String)>,
    /// Replaces the chat template.
    pub chat_template: Option<TemplateSource>,
    /// Writes the file even if the change breaks its tokenizer or its chat template.
    pub force: bool,
    /// Replaces an existing output file even if its tensors differ from the input's.
    pub overwrite: bool,
}

/// A key's value before and after an edit.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct KeyChange {
    /// The value before the edit, or `None` if the key was added.
    pub old: Option<Value>,
    /// The value after the edit, or `None` if the key was removed.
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

/// Applies `options` to the metadata of `plan`. Each file that it reads is added to the plan's inputs, which the output
/// may not overwrite. `input` names the model in errors.
fn apply_changes(plan: &mut Plan, input: &Path, options: &EditOptions, progress: &dyn Progress) -> Result<()> {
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
        let tool_use_key = ChatTemplate::tool_use_key();
        if plan.metadata.get(&tool_use_key).is_some() {
            progress.advise(&diagnostic![
                "a conversation with tools keeps its own template; to change that, give ",
                Setting::RemoveKey,
                format!(" {tool_use_key}")
            ]);
        }
        if let TemplateSource::File(path) = template {
            plan.inputs.push(path.clone());
        }
    }
    Ok(())
}

/// Applies the changes to `plan` and checks them. It writes nothing, but returns the report for writing `plan` to
/// `output`.
fn prepare_edit(
    plan: &mut Plan,
    input: &Path,
    output: &Path,
    options: &EditOptions,
    progress: &dyn Progress,
) -> Result<EditReport> {
    let before = plan.metadata.clone();
    apply_changes(plan, input, options, progress)?;
    checks::check_change(input, &before, &plan.metadata, options.force, progress)?;
    let mut changes = IndexMap::new();
    for (key, KeyDifference { a: old, b: new }) in inspect::differing_keys(&before, &plan.metadata) {
        changes.insert(key, KeyChange { old, new });
    }
    Ok(EditReport {
        written: Written::new(plan, output)?,
        changes,
    })
}

/// Writes the edited model to a temporary file, and renames that over `input`.
fn edit_in_place(input: &Path, options: &EditOptions, progress: &dyn Progress) -> Result<EditReport> {
    shards::finish_interrupted_set(input);
    // The lock serializes concurrent edits of one file, so that each starts from the result of the previous one.
    let _lock = atomic::lock(input)?;
    // All shards must be valid, but only the first is rewritten, since it alone holds the model's metadata.
    shards::open(input)?;
    let mut plan = Plan::same_files_as(&shards::assemble(vec![(input.into(), Bytes::map(input)?)])?);
    let report = prepare_edit(&mut plan, input, input, options, progress)?;
    // The first input is the file to be replaced, so only the other inputs are protected from being overwritten.
    atomic::check_target(input, &plan.inputs[1..])?;
    let files = plan.stage(input, "Writing", progress)?;
    // Dropping the plan unmaps the input, which Windows requires before the file can be replaced.
    drop(plan);
    PendingFile::commit(files.pending)?;
    Ok(report)
}

/// Copies the GGUF at `input` to `output` with changed metadata. If `output` is `None`, the copy replaces `input` once
/// it is completely written.
pub fn edit(input: &Path, output: Option<&Path>, options: &EditOptions, progress: &dyn Progress) -> Result<EditReport> {
    let Some(output) = output else {
        return edit_in_place(input, options, progress);
    };
    let mut plan = Plan::same_files_as(&shards::open(input)?);
    let report = prepare_edit(&mut plan, input, output, options, progress)?;
    let mut guard = OverwriteGuard::new(&plan.inputs, options.overwrite, progress);
    guard.write(OutputKind::Copy(&plan), &plan, output, "Writing")?;
    Ok(report)
}
