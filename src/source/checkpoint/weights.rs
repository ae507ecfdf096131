//! Which files hold a checkpoint's weights. They are looked for in transformers' order.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use super::fp8::Fp8;
use super::{safetensors, torch};
use crate::common::error::{Error, InFile, Result};
use crate::common::progress::Progress;
use crate::common::text;
use crate::gguf::TensorType;
use crate::source::Tensor;
use crate::source::folder::Folder;
use crate::source::part::{Encoding, MXFP4_BLOCK, Part};

/// Each format's usual name for a single file. Its index has `.index.json` after that.
const USUAL_NAMES: [&str; 2] = ["model.safetensors", "pytorch_model.bin"];

/// A trainer also leaves `optimizer.bin`, `training_args.bin` and the like, so only safetensors may have any name.
fn may_be_weights(name: &str) -> bool {
    (name.ends_with(".safetensors") && !name.starts_with("adapter_model"))
        || (name.starts_with("pytorch_model") && name.ends_with(".bin"))
}

pub(super) fn any_in(folder: &Folder) -> bool {
    folder.names_in("").iter().any(|name| may_be_weights(name))
}

/// The tensors of one file, in either format.
pub(in crate::source) fn read_file(folder: &Folder, name: &str) -> Result<Vec<Tensor>> {
    let path = Arc::<Path>::from(folder.path(name));
    let bytes = folder.map(name)?;
    let tensors = if name.ends_with(".safetensors") {
        safetensors::read(&bytes, &path)
    } else {
        torch::read(&bytes, &path)
    };
    tensors.in_file(&path)
}

/// The tensors under their checkpoint names. `named` is the file, or the index, that the config points to.
pub(super) fn read(
    folder: &Folder,
    named: Option<&str>,
    scale_block: Option<[usize; 2]>,
    progress: &dyn Progress,
) -> Result<Vec<Tensor>> {
    let mut tensors = BTreeMap::new();
    let found = match named {
        Some(name) if !is_bare(name) => Err(Error::file(
            &folder.given,
            format!("transformers_weights, {name:?}, lies outside it"),
        )),
        Some(index) if index.ends_with(".index.json") => read_by_index(folder, index),
        Some(name) => read_file(folder, name),
        None => find_and_read(folder, progress),
    };
    for tensor in found? {
        if let Some(twin) = tensors.insert(tensor.name.clone(), tensor) {
            return Err(twin.fault("another of the checkpoint's files has it too"));
        }
    }
    attach_fp8_scales(&mut tensors, scale_block)?;
    attach_mxfp4_scales(&mut tensors)?;
    Ok(tensors.into_values().collect())
}

fn is_bare(name: &str) -> bool {
    Path::new(name).file_name().is_some_and(|bare| bare == name)
}

fn find_and_read(folder: &Folder, progress: &dyn Progress) -> Result<Vec<Tensor>> {
    for single in USUAL_NAMES {
        let index = format!("{single}.index.json");
        let tensors = folder.has(single).then(|| read_file(folder, single));
        match (tensors, folder.has(&index)) {
            (Some(Ok(tensors)), true) => {
                progress.note(&format!(
                    "{}: {single} is read and {index} is not, as in transformers",
                    folder.given.display()
                ));
                return Ok(tensors);
            }
            (Some(tensors), false) => return tensors,
            (_, true) => return read_by_index(folder, &index),
            (None, false) => {}
        }
    }
    let names = only_set(&folder.names_in("")).in_file(&folder.given)?;
    Ok(names
        .iter()
        .map(|name| read_file(folder, name))
        .collect::<Result<Vec<_>>>()?
        .concat())
}

fn read_by_index(folder: &Folder, index_name: &str) -> Result<Vec<Tensor>> {
    #[derive(Default, serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let mut unread = folder.json::<Index>(index_name)?.unwrap_or_default().weight_map;
    let mut tensors = Vec::new();
    for name in BTreeSet::from_iter(unread.values().cloned()) {
        if !is_bare(&name) {
            return Err(Error::file(
                &folder.path(index_name),
                format!("the shard {name:?} lies outside the checkpoint's folder"),
            ));
        }
        for tensor in read_file(folder, &name)? {
            if unread.get(&tensor.name) == Some(&name) {
                unread.remove(&tensor.name);
                tensors.push(tensor);
            }
        }
    }
    match unread.first_key_value() {
        Some((tensor, file)) => Err(Error::file(
            &folder.path(file),
            format!("{index_name} puts tensor {tensor} here, but the file lacks it"),
        )),
        None => Ok(tensors),
    }
}

/// Without a usual name or an index: the one file, or the one complete set of numbered files.
fn only_set(names: &[String]) -> Result<Vec<String>, String> {
    let numbered = regex::Regex::new(r"^(.*)-(\d+)-of-(\d+)(\.\w+)$").expect("the pattern is valid");
    // By the name with no number in it: how many files there should be, and those that are there.
    let mut sets = BTreeMap::<String, (usize, BTreeMap<usize, String>)>::new();
    for name in names.iter().filter(|name| may_be_weights(name)) {
        let parts = numbered.captures(name).and_then(|parts| {
            Some((
                format!("{}-*-of-{}{}", &parts[1], &parts[3], &parts[4]),
                parts[2].parse().ok()?,
                parts[3].parse().ok()?,
            ))
        });
        let (set, number, count) = parts.unwrap_or((name.clone(), 1, 1));
        sets.entry(set)
            .or_insert((count, BTreeMap::new()))
            .1
            .insert(number, name.clone());
    }
    // The usual names go first, so Mistral's `consolidated` copy loses to them.
    let rank = |set: &str| {
        ["model-*", "pytorch_model-*"]
            .iter()
            .position(|usual| set.starts_with(usual))
            .unwrap_or(2)
    };
    let best = sets.keys().map(|set| rank(set)).min();
    sets.retain(|set, _| Some(rank(set)) == best);
    let complete = Vec::from_iter(sets.iter().filter(|(_, (count, files))| files.len() == *count));
    match (&complete[..], sets.first_key_value()) {
        ([(_, (_, files))], _) => Ok(files.values().cloned().collect()),
        ([], None) => Err("it has no weights: no .safetensors file, and no pytorch_model.bin".into()),
        ([], Some((set, (count, files)))) => {
            let missing = (1..).find(|number| !files.contains_key(number)).unwrap_or_default();
            Err(format!(
                "it has {} of the {count} files {set}; number {missing} is missing",
                files.len()
            ))
        }
        (several, _) => Err(format!(
            "it has no index, and its weights could be any of {}; move all but one of them away",
            text::some_of(&Vec::from_iter(several.iter().map(|(set, _)| set)))
        )),
    }
}

fn attach_fp8_scales(tensors: &mut BTreeMap<String, Tensor>, block: Option<[usize; 2]>) -> Result<()> {
    let names: Vec<_> = tensors
        .values()
        .filter(|tensor| tensor.ty == TensorType::F8_E4M3)
        .map(|tensor| tensor.name.clone())
        .collect();
    for name in names {
        let scales = ["_scale_inv", "_scale"]
            .iter()
            .find_map(|suffix| tensors.remove(&format!("{name}{suffix}")));
        let Some(tensor) = tensors.get_mut(&name) else { continue };
        let scales = scales
            .filter(|scales| scales.ty.is_float())
            .ok_or_else(|| tensor.fault("it is FP8, but its scales are missing"))?;
        let fp8 = Fp8::new(
            scales.values(0..scales.row_count()),
            block,
            tensor.row_count(),
            tensor.row_len(),
        );
        let encoding = Encoding::Fp8(fp8.map_err(|problem| tensor.fault(problem))?);
        tensor.parts = vec![Part {
            bytes: tensor.parts[0].bytes.clone(),
            encoding,
        }];
        tensor.ty = TensorType::F32;
    }
    Ok(())
}

/// Joins each stack of experts' `_blocks` and `_scales` into one tensor.
fn attach_mxfp4_scales(tensors: &mut BTreeMap<String, Tensor>) -> Result<()> {
    let is_codes = |name: &String, tensor: &mut Tensor| name.ends_with("_blocks") && tensor.ty == safetensors::U8;
    for (name, codes) in Vec::from_iter(tensors.extract_if(.., is_codes)) {
        let stem = name.trim_end_matches("_blocks");
        let scales = tensors
            .remove(&format!("{stem}_scales"))
            .filter(|scales| scales.ty == safetensors::U8);
        let scales = scales.ok_or_else(|| codes.fault("it is MXFP4, but its scales are missing"))?;
        let shape = match codes.shape[..] {
            [16, blocks, rows, experts] if scales.shape == [blocks, rows, experts] => {
                vec![blocks * MXFP4_BLOCK, rows, experts]
            }
            _ => return Err(codes.fault(format!("its shape does not fit that of its scales, {:?}", scales.shape))),
        };
        let mut joined = Tensor {
            name: stem.into(),
            shape,
            ty: TensorType::MXFP4,
            ..codes
        };
        joined.parts[0].encoding = Encoding::Mxfp4 {
            scales: scales.parts[0].bytes.clone(),
            row_len: joined.row_len(),
            step: 1,
        };
        if let Some(twin) = tensors.insert(stem.into(), joined) {
            return Err(twin.fault("the checkpoint has it in MXFP4 too"));
        }
    }
    Ok(())
}
