//! A GGUF model in one file, or in several named `PREFIX-00001-of-00003.gguf`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Source, Tensor};
use crate::arch::layer_of;
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, InFile, Refusal, Result};
use crate::common::setting::Setting;
use crate::gguf::{Gguf, Metadata, TensorType, split_keys};
use crate::sys::atomic;
use crate::sys::bytes::Bytes;

/// The name of shard `index`, which counts from 0.
pub(crate) fn shard_path(prefix: &Path, index: usize, count: usize) -> PathBuf {
    let mut name = prefix.as_os_str().to_owned();
    name.push(format!("-{:05}-of-{count:05}.gguf", index + 1));
    name.into()
}

/// The names of all shards of a set.
pub(crate) fn set_paths(prefix: &Path, count: usize) -> Vec<PathBuf> {
    (0..count).map(|index| shard_path(prefix, index, count)).collect()
}

/// The prefix that shards get from an output's name: that name, less any `.gguf`.
pub(crate) fn prefix_of(output: &Path) -> PathBuf {
    if output
        .extension()
        .is_some_and(|ending| ending.eq_ignore_ascii_case("gguf"))
    {
        output.with_extension("")
    } else {
        output.into()
    }
}

/// The prefix, the index and the count in a shard's name. The index counts from 0.
pub(crate) fn parse_name(path: &Path) -> Option<(PathBuf, usize, usize)> {
    let (rest, count) = path.to_str()?.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (prefix, number) = rest.rsplit_once('-')?;
    let index = number.parse::<usize>().ok()?.checked_sub(1)?;
    let count = count.parse().ok()?;
    (shard_path(Path::new(prefix), index, count) == path).then(|| (prefix.into(), index, count))
}

/// The paths of each set of shards that has a file with this prefix now.
pub(crate) fn existing_sets(prefix: &Path) -> Vec<Vec<PathBuf>> {
    let mut counts = BTreeSet::new();
    for entry in std::fs::read_dir(atomic::folder_of(prefix))
        .into_iter()
        .flatten()
        .flatten()
    {
        if let Some((own, _, count)) = parse_name(entry.file_name().as_ref())
            && Some(own.as_os_str()) == prefix.file_name()
            && (1..=u16::MAX.into()).contains(&count)
        {
            counts.insert(count);
        }
    }
    counts.into_iter().map(|count| set_paths(prefix, count)).collect()
}

/// A first shard is missing after a run was killed while it replaced the set. This completes the new set.
pub(crate) fn complete_if_interrupted(path: &Path) {
    if parse_name(path).is_some() && !path.exists() {
        atomic::finish_interrupted(path);
    }
}

/// Leaves out each shard whose first shard is among `paths`, so that a shell's `*` names every model once.
pub fn without_later_shards(paths: &[PathBuf]) -> Vec<PathBuf> {
    let mut models = Vec::new();
    for path in paths {
        let is_covered = parse_name(path)
            .is_some_and(|(prefix, index, count)| index > 0 && paths.contains(&shard_path(&prefix, 0, count)));
        if !is_covered {
            models.push(path.clone());
        }
    }
    models
}

/// All files of the model whose first file is `path`.
pub(crate) fn paths(path: &Path, metadata: &Metadata) -> Result<Vec<PathBuf>, String> {
    let count = metadata.optional(split_keys::COUNT)?.unwrap_or(0usize);
    if count <= 1 {
        return Ok(vec![path.into()]);
    }
    if count > u16::MAX.into() {
        return Err(format!("{} is {count}, more than a model can have", split_keys::COUNT));
    }
    let index: usize = metadata.required(split_keys::NUMBER)?;
    let suffix = shard_path(Path::new(""), index, count);
    let Some(prefix) = path
        .to_str()
        .zip(suffix.to_str())
        .and_then(|(path, suffix)| path.strip_suffix(suffix))
    else {
        return Err(format!(
            "this is shard {} of {count}, so its name must end in {}",
            index + 1,
            suffix.display()
        ));
    };
    let paths = set_paths(Path::new(prefix), count);
    if index != 0 {
        return Err(format!(
            "this is shard {} of {count}; give the first, {}",
            index + 1,
            paths[0].display()
        ));
    }
    Ok(paths)
}

pub(crate) fn open(path: &Path) -> Result<Source> {
    open_by(path, &Bytes::map)
}

/// `map` gives each file's bytes.
pub(super) fn open_by(path: &Path, map: &dyn Fn(&Path) -> Result<Bytes>) -> Result<Source> {
    let source = open_trusting(path, map)?;
    let placed = source
        .tensors
        .iter()
        .map(|tensor| (&*tensor.name, tensor.ty, tensor.shard));
    let is_suspect = source.shard_count() > 1 && source.metadata.get(split_keys::TYPES_CHANGE).is_none();
    let Some((shard, before, after)) = is_suspect.then(|| seam(placed)).flatten() else {
        return Ok(source);
    };
    let message = diagnostic![
        format!(
            "its shards seem to come from two different files: every kind of matrix changes its type where shard {} \
             begins, such as from {before} to {after}. Split the model again; or if they do belong together, join them with ",
            shard + 1
        ),
        Setting::MergeAnyway
    ];
    Err(Error::refused(Refusal::MixedShards, path, message))
}

/// The same, without asking whether the shards belong together.
pub(crate) fn open_trusting(path: &Path, map: &dyn Fn(&Path) -> Result<Bytes>) -> Result<Source> {
    complete_if_interrupted(path);
    let first = Gguf::whole(map(path)?).in_file(path)?;
    let files = paths(path, &first.metadata).in_file(path)?;
    let rest = files[1..]
        .iter()
        .map(|file| Gguf::whole(map(file)?).in_file(file))
        .collect::<Result<Vec<_>>>()?;
    join(first, rest, files)
}

/// From each file's name and bytes.
pub(crate) fn assemble(files: Vec<(PathBuf, Bytes)>) -> Result<Source> {
    let mut shards = files
        .iter()
        .map(|(path, bytes)| Gguf::whole(bytes.clone()).in_file(path))
        .collect::<Result<Vec<_>>>()?;
    join(
        shards.remove(0),
        shards,
        files.into_iter().map(|(path, _)| path).collect(),
    )
}

fn join(first: Gguf, rest: Vec<Gguf>, files: Vec<PathBuf>) -> Result<Source> {
    let path = &files[0].clone();
    let mut tensors = tensors_of(&first, path, 0);
    for ((index, file), shard) in files.iter().enumerate().skip(1).zip(&rest) {
        let number: usize = shard.metadata.required(split_keys::NUMBER).in_file(file)?;
        if number != index {
            return Err(Error::file(
                file,
                format!("named as shard {}, but it holds shard {}", index + 1, number + 1),
            ));
        }
        tensors.extend(tensors_of(shard, file, index));
    }
    if files.len() > 1 {
        let announced: usize = first.metadata.required(split_keys::TENSORS).in_file(path)?;
        if announced != tensors.len() {
            return Err(Error::file(
                path,
                format!("the shards should hold {announced} tensors, but hold {}", tensors.len()),
            ));
        }
    }
    let shards = Vec::from_iter([&first].into_iter().chain(&rest).map(|shard| shard.bytes.clone()));
    let file_bytes = shards.iter().map(|shard| shard.len() as u64).sum();
    Ok(Source {
        shards,
        file_bytes,
        ..Source::new(path, first.metadata, tensors, files)?
    })
}

/// A shard before which no kind of matrix has any of the types that it has from there on, with an example. Shards carry
/// no mark of the run that wrote them, so this is the one sign that they are from two. `tensors` are given as name, type
/// and shard.
pub(crate) fn seam<'a>(
    tensors: impl Iterator<Item = (&'a str, TensorType, usize)>,
) -> Option<(usize, TensorType, TensorType)> {
    /// A mix, or a rule of the user's, may well change one or two.
    const MIN_KINDS: usize = 3;
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    for (name, ty, shard) in tensors {
        if let Some((_, kind)) = layer_of(name) {
            kinds.entry(kind).or_default().push((shard, ty));
        }
    }
    // Norms and biases are F32 in every file.
    kinds.retain(|_, places| places.iter().any(|&(_, ty)| ty != TensorType::F32));

    let changes = kinds
        .values()
        .flat_map(|places| places.windows(2))
        .filter(|pair| pair[0].1 != pair[1].1);
    let suspects = BTreeSet::from_iter(changes.flat_map(|pair| pair[0].0 + 1..=pair[1].0));
    suspects.into_iter().find_map(|shard| {
        let sides = kinds
            .values()
            .map(|places| places.split_at(places.partition_point(|&(own, _)| own < shard)));
        let sides = Vec::from_iter(sides.filter(|(before, after)| !before.is_empty() && !after.is_empty()));
        let all_change = sides
            .iter()
            .all(|(before, after)| before.iter().all(|old| after.iter().all(|new| old.1 != new.1)));
        (all_change && sides.len() >= MIN_KINDS).then(|| (shard, sides[0].0[0].1, sides[0].1[0].1))
    })
}

fn tensors_of(gguf: &Gguf, path: &Path, shard: usize) -> Vec<Tensor> {
    let file = Arc::<Path>::from(path);
    let tensors = gguf
        .tensors
        .iter()
        .map(|info| Tensor::new(&info.name, &info.shape, info.ty, gguf.data(info), file.clone()));
    tensors.map(|tensor| Tensor { shard, ..tensor }).collect()
}
