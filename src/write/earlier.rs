//! Tells whether the GGUF files at an output's paths are an earlier output of the same job, and describes them if not.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::plan::{Plan, Planned};
use crate::common::{ranges, text};
use crate::gguf::{FileType, Gguf, Metadata, Value};
use crate::source::shards;
use crate::sys::bytes::Bytes;

/// The start of the key that records which size a file was made for, in place of a file type.
pub(crate) const TARGET_KEY_PREFIX: &str = "quantize.target.";

/// Reads only the header, so that a file which is cut short is still known for what it is.
fn header(path: &Path) -> Option<Gguf> {
    Gguf::parse(Bytes::map(path).ok()?).ok()
}

fn text_key(metadata: &Metadata, key: &str) -> Option<String> {
    metadata.optional(key).ok().flatten()
}

/// Such as "model", "adapter" or "imatrix".
fn kind(metadata: &Metadata) -> String {
    text_key(metadata, "general.type").unwrap_or_else(|| "model".into())
}

/// The key that says what was asked for. A target comes first, since the file type of its mix varies with the weights.
fn target_or_file_type(metadata: &Metadata) -> Option<(&str, &Value)> {
    let target = metadata.iter().find(|(key, _)| key.starts_with(TARGET_KEY_PREFIX));
    target.or(metadata.get(FileType::KEY).map(|value| (FileType::KEY, value)))
}

/// GGUF files differ in whether they keep trailing dimensions of size 1.
fn trimmed(mut shape: &[usize]) -> &[usize] {
    while let [rest @ .., 1] = shape {
        shape = rest;
    }
    shape
}

/// Whether the files have the plan's kind, architecture, name, tensor shapes, and file type or target. Their weights may
/// differ. Some shards of the set may be missing.
pub(super) fn is_of_same_job(plan: &Plan, paths: &[PathBuf]) -> bool {
    let planned: HashMap<&str, &Planned> = plan.tensors.iter().map(|tensor| (&*tensor.name, tensor)).collect();
    // Without a key that says what was asked for, the tensors' own types have to tell.
    let mut compares_types = true;
    let mut is_complete = true;
    let mut tensor_count = 0;
    for (index, path) in paths.iter().enumerate() {
        if !path.metadata().is_ok_and(|file| file.len() > 0) {
            is_complete = false;
            continue;
        }
        let Some(shard) = header(path) else { return false };
        if index == 0 {
            let (old, new) = (&shard.metadata, &plan.metadata);
            let same_names = ["general.architecture", "general.name"]
                .iter()
                .all(|key| old.get(key) == new.get(key));
            if !same_names || kind(old) != kind(new) || target_or_file_type(old) != target_or_file_type(new) {
                return false;
            }
            compares_types = target_or_file_type(new).is_none();
        }
        for old in &shard.tensors {
            let Some(new) = planned.get(old.name()) else {
                return false;
            };
            if trimmed(&old.shape) != trimmed(&new.shape) || (compares_types && old.ty != new.ty) {
                return false;
            }
        }
        tensor_count += shard.tensors.len();
    }
    !is_complete || tensor_count == planned.len()
}

/// Whether the first file has the plan's keys and values, apart from those that differ from run to run.
pub(super) fn has_same_keys(plan: &Plan, paths: &[PathBuf]) -> bool {
    let is_steady = |(key, _): &(&str, &Value)| {
        *key != FileType::KEY && !key.starts_with("quantize.") && !key.starts_with("split.")
    };
    header(&paths[0]).is_some_and(|old| {
        let old_keys = old.metadata.iter().filter(is_steady);
        old_keys.eq(plan.metadata.iter().filter(is_steady))
    })
}

fn has_same_bytes(a: &Bytes, b: &Bytes) -> bool {
    // Each piece is released after it is compared, so that memory does not grow with the model.
    const PIECE_BYTES: usize = 4 << 20;
    a.len() == b.len()
        && ranges::cut(0..a.len(), PIECE_BYTES).all(|range| {
            let (a, b) = (a.slice(range.clone()), b.slice(range));
            let is_same = *a == *b;
            a.release();
            b.release();
            is_same
        })
}

/// Whether the files hold exactly the tensors that the plan copies. Every byte is compared, because two fine-tunes may
/// differ in only a few rows.
pub(super) fn has_same_tensors(plan: &Plan, paths: &[PathBuf]) -> bool {
    let Ok(older) = shards::open(&paths[0]) else {
        return false;
    };
    let is_there = |new: &Planned| {
        let Some(old) = older.tensor(&new.name) else {
            return false;
        };
        match (old.as_stored(), new.origin.as_stored()) {
            (Some(a), Some(b)) => {
                old.ty == new.ty && trimmed(&old.shape) == trimmed(&new.shape) && has_same_bytes(a, b)
            }
            _ => false,
        }
    };
    // Files with no tensors, such as two vocabularies, have nothing but their keys to lose.
    if plan.tensors.is_empty() && !is_of_same_job(plan, paths) {
        return false;
    }
    older.tensors.len() == plan.tensors.len() && plan.tensors.iter().all(is_there)
}

/// Whether the file is a GGUF of a model or an adapter.
pub(super) fn holds_model(path: &Path) -> bool {
    header(path).is_some_and(|file| kind(&file.metadata) != "imatrix")
}

/// Says what a file holds, for someone who must decide whether it can go.
pub(super) fn describe(path: &Path) -> String {
    let size = text::size(path.metadata().map_or(0, |file| file.len()));
    let Some(Gguf { metadata, .. }) = header(path) else {
        return format!("another file ({size})");
    };
    let what = match &*kind(&metadata) {
        "imatrix" => "a different importance matrix",
        "adapter" => "a different adapter",
        _ => "a different model",
    };
    let file_type = metadata.optional(FileType::KEY).ok().flatten();
    let mut facts = Vec::new();
    facts.extend(text_key(&metadata, "general.name").map(|name| format!("{name:.80}")));
    facts.extend(file_type.and_then(FileType::name_of));
    facts.push(size);
    format!("{what} ({})", facts.join(", "))
}
