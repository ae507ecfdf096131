//! A GGUF model in one file, or in several named `PREFIX-00001-of-00003.gguf`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Source, Tensor};
use crate::common::error::{Error, InFile, Result};
use crate::gguf::{Gguf, Metadata, split_keys};

/// The name of shard `index`, which counts from 0.
pub(crate) fn shard_path(prefix: &Path, index: usize, count: usize) -> PathBuf {
    let mut name = prefix.as_os_str().to_owned();
    name.push(format!("-{:05}-of-{count:05}.gguf", index + 1));
    name.into()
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
    let paths: Vec<_> = (0..count)
        .map(|index| shard_path(Path::new(prefix), index, count))
        .collect();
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
    let first = Gguf::open(path)?;
    let files = paths(path, &first.metadata).in_file(path)?;
    assemble(first, files)
}

/// `first` was read from the first of `files`.
pub(crate) fn assemble(first: Gguf, files: Vec<PathBuf>) -> Result<Source> {
    let path = &files[0].clone();
    let mut tensors = tensors_of(&first, path, 0);
    for (index, file) in files.iter().enumerate().skip(1) {
        let shard = Gguf::open(file)?;
        let number: usize = shard.metadata.required(split_keys::NUMBER).in_file(file)?;
        if number != index {
            return Err(Error::file(
                file,
                format!("named as shard {}, but it holds shard {}", index + 1, number + 1),
            ));
        }
        tensors.extend(tensors_of(&shard, file, index));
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
    Source::new(path, first.metadata, tensors, files)
}

fn tensors_of(gguf: &Gguf, path: &Path, shard: usize) -> Vec<Tensor> {
    let file = Arc::<Path>::from(path);
    let tensors = gguf
        .tensors
        .iter()
        .map(|info| Tensor::new(&info.name, &info.shape, info.ty, gguf.data(info), file.clone()));
    tensors.map(|tensor| Tensor { shard, ..tensor }).collect()
}
