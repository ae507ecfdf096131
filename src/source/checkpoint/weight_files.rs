//! Finds the files that hold a checkpoint's weights, and lists their tensors under the checkpoint's own names.
//!
//! The files are looked for in the same order as in transformers, so that both load the same weights from a folder that
//! has several sets. If none of the standard names is there, any one complete set of files will do.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use regex::Regex;
use serde::Deserialize;

use super::quantized::Scheme;
use super::{safetensors, torch};
use crate::common::error::{Error, InFile, Result};
use crate::common::progress::Progress;
use crate::common::text;
use crate::source::Tensor;
use crate::source::folder::Folder;

/// The standard name for a single weight file in each format, in order of preference. A sharded checkpoint has an index
/// instead, whose name is the same with `.index.json` appended.
pub(super) const STANDARD_NAMES: [&str; 2] = ["model.safetensors", "pytorch_model.bin"];

/// Whether the top level of `folder` has any file that may hold a model's weights.
pub(super) fn has_weights(folder: &Folder) -> bool {
    folder.list_files("").iter().any(|name| may_hold_weights(name))
}

/// Whether a file of this name may hold a model's weights. A safetensors file may have any name but an adapter's. A
/// `.bin` file may not, because a trainer also leaves `optimizer.bin`, `training_args.bin` and the like.
fn may_hold_weights(name: &str) -> bool {
    (name.ends_with(".safetensors") && !name.starts_with("adapter_model"))
        || (name.starts_with("pytorch_model") && name.ends_with(".bin"))
}

/// Lists all tensors of the checkpoint, sorted by name, with quantized weights joined to their scales.
///
/// `configured_name` is the weight file or index that `transformers_weights` in config.json names, if it names one.
pub(super) fn read_all(
    folder: &Folder,
    configured_name: Option<&str>,
    scheme: &Scheme,
    progress: &dyn Progress,
) -> Result<Vec<Tensor>> {
    let tensors = match configured_name {
        Some(name) if !is_plain_file_name(name) => {
            let problem = format!("transformers_weights, {name:?}, lies outside it");
            return Err(Error::file(&folder.given_path, problem));
        }
        Some(index_name) if index_name.ends_with(".index.json") => read_by_index(folder, index_name)?,
        Some(name) => read_file(folder, name)?,
        None => find_and_read(folder, progress)?,
    };
    let mut by_name = BTreeMap::new();
    for tensor in tensors {
        if let Some(duplicate) = by_name.insert(tensor.name.clone(), tensor) {
            return Err(duplicate.error("another of the checkpoint's files has it too"));
        }
    }
    scheme.join(&mut by_name)?;
    Ok(by_name.into_values().collect())
}

/// Lists the tensors in one file, which is in the format of safetensors or of `torch.save`.
pub(in crate::source) fn read_file(folder: &Folder, name: &str) -> Result<Vec<Tensor>> {
    let path = Arc::<Path>::from(folder.path(name));
    let bytes = folder.map_weights(name)?;
    if name.ends_with(".safetensors") {
        safetensors::read(&bytes, &path).in_file(&path)
    } else {
        torch::read(&bytes, &path).in_file(&path)
    }
}

/// Whether `name` has no folder in it, so that it cannot lead out of the checkpoint's.
fn is_plain_file_name(name: &str) -> bool {
    Path::new(name).file_name().is_some_and(|file_name| file_name == name)
}

/// Reads the weights of a checkpoint whose config does not say where they are.
fn find_and_read(folder: &Folder, progress: &dyn Progress) -> Result<Vec<Tensor>> {
    for name in STANDARD_NAMES {
        let index_name = format!("{name}.index.json");
        if folder.has(name) {
            if !folder.has(&index_name) {
                return read_file(folder, name);
            }
            // The single file takes precedence over the index, unless it cannot be read.
            if let Ok(tensors) = read_file(folder, name) {
                progress.note(&format!(
                    "{}: {name} is read and {index_name} is not, as in transformers",
                    folder.given_path.display()
                ));
                return Ok(tensors);
            }
        }
        if folder.has(&index_name) {
            return read_by_index(folder, &index_name);
        }
    }
    let mut tensors = Vec::new();
    for name in choose_file_set(&folder.list_files("")).in_file(&folder.given_path)? {
        tensors.extend(read_file(folder, &name)?);
    }
    Ok(tensors)
}

/// The member that we need of an index such as `model.safetensors.index.json`.
#[derive(Default, Deserialize)]
struct Index {
    /// Maps each tensor's name to the file that holds it.
    weight_map: BTreeMap<String, String>,
}

/// Reads the tensors that an index lists, each from the shard that it names. Other tensors in those shards are ignored.
fn read_by_index(folder: &Folder, index_name: &str) -> Result<Vec<Tensor>> {
    let mut not_yet_found = folder.read_json::<Index>(index_name)?.unwrap_or_default().weight_map;
    let shard_names: BTreeSet<String> = not_yet_found.values().cloned().collect();
    let mut tensors = Vec::new();
    for shard_name in shard_names {
        if !is_plain_file_name(&shard_name) {
            return Err(Error::file(
                &folder.path(index_name),
                format!("the shard {shard_name:?} lies outside the checkpoint's folder"),
            ));
        }
        for tensor in read_file(folder, &shard_name)? {
            if not_yet_found.get(&tensor.name) == Some(&shard_name) {
                not_yet_found.remove(&tensor.name);
                tensors.push(tensor);
            }
        }
    }
    if let Some((tensor_name, shard_name)) = not_yet_found.first_key_value() {
        return Err(Error::file(
            &folder.path(shard_name),
            format!("{index_name} puts tensor {tensor_name} here, but the file lacks it"),
        ));
    }
    Ok(tensors)
}

/// Weight files that belong together: the shards `NAME-00001-of-00003.safetensors` and so on, or one file by itself.
struct FileSet {
    /// The number of files that the set should have, according to their names.
    expected_count: usize,
    /// The names of the files that are there, by their number, which counts from 1.
    files: BTreeMap<usize, String>,
}

impl FileSet {
    fn is_complete(&self) -> bool {
        self.files.len() == self.expected_count
    }
}

/// Chooses the weight files in a folder that has neither a standard name nor an index. Among the files `names`, there
/// must be exactly one complete set.
fn choose_file_set(names: &[String]) -> Result<Vec<String>, String> {
    let mut sets = group_into_sets(names);
    // Sets with the standard shard names take precedence, so that Mistral's `consolidated` copy is not a rival to them.
    for standard_prefix in ["model-*", "pytorch_model-*"] {
        if sets.keys().any(|pattern| pattern.starts_with(standard_prefix)) {
            sets.retain(|pattern, _| pattern.starts_with(standard_prefix));
            break;
        }
    }
    let Some((first_pattern, first_set)) = sets.first_key_value() else {
        return Err("it has no weights: no .safetensors file, and no pytorch_model.bin".into());
    };
    let complete_patterns: Vec<&String> = sets.keys().filter(|&pattern| sets[pattern].is_complete()).collect();
    match complete_patterns[..] {
        [pattern] => Ok(sets[pattern].files.values().cloned().collect()),
        [] => {
            let FileSet { expected_count, files } = first_set;
            let missing = (1..).find(|number| !files.contains_key(number)).unwrap_or_default();
            Err(format!(
                "it has {} of the {expected_count} files {first_pattern}; number {missing} is missing",
                files.len()
            ))
        }
        _ => Err(format!(
            "it has no index, and its weights could be any of {}; move all but one of them away",
            text::abbreviated_list(&complete_patterns)
        )),
    }
}

/// Groups the weight files among `names` into sets. A set of shards is keyed by a pattern such as
/// `model-*-of-00003.safetensors`, and a single file by its own name.
fn group_into_sets(names: &[String]) -> BTreeMap<String, FileSet> {
    let shard_name = Regex::new(r"^(.*)-(\d+)-of-(\d+)(\.\w+)$").expect("the pattern is valid");
    let mut sets = BTreeMap::new();
    for name in names.iter().filter(|name| may_hold_weights(name)) {
        let mut pattern = name.clone();
        let mut number = 1;
        let mut expected_count = 1;
        if let Some(captures) = shard_name.captures(name)
            && let (_, [stem, number_text, count_text, extension]) = captures.extract()
            && let Ok(shard_number) = number_text.parse()
            && let Ok(shard_count) = count_text.parse()
        {
            pattern = format!("{stem}-*-of-{count_text}{extension}");
            number = shard_number;
            expected_count = shard_count;
        }
        let set = sets.entry(pattern).or_insert(FileSet {
            expected_count,
            files: BTreeMap::new(),
        });
        set.files.insert(number, name.clone());
    }
    sets
}
