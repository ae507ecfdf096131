//! Opens the GGUF headers (metadata and tensor records) of a model, for `inspect` and `check`.
//!
//! Those commands must work on damaged models. So unlike [`Source`], this accepts truncated files and missing shards,
//! and records what is wrong with them.

use std::path::{Path, PathBuf};

use crate::common::error::{InFile, Result};
use crate::common::progress::Progress;
use crate::gguf::{Gguf, Layout, TensorInfo};
use crate::quantize::conversion;
use crate::source::{Source, SourceOptions, Tensor, shards};
use crate::sys::bytes::Bytes;
use crate::write::Plan;

/// The parsed headers of all files of one model.
pub(crate) struct ModelHeaders {
    /// The model's path or Hub name, as the caller gave it.
    pub path: PathBuf,
    /// The files that could be parsed, of which there is at least one. The first holds the model's metadata.
    pub shards: Vec<Gguf>,
    /// One message for each shard that is missing, unreadable or truncated. It is empty if the model is complete.
    pub shard_errors: Vec<String>,
}

impl ModelHeaders {
    /// Opens a GGUF file, a checkpoint folder or a Hub name. For a GGUF file with no adapters, it fails only if the
    /// header of that first file cannot be read.
    pub fn open(path: &Path, options: &SourceOptions, progress: &dyn Progress) -> Result<Self> {
        shards::finish_interrupted_set(path);
        if !path.is_file() || !options.adapters.is_empty() || options.base_model.is_some() {
            return Self::from_source(&Source::open_with(path, options, progress)?);
        }
        let first = parse_header(path)?;
        let shard_paths = shards::paths(path, &first.metadata).in_file(path);
        let mut headers = Self {
            path: path.into(),
            shards: Vec::new(),
            shard_errors: Vec::new(),
        };
        headers.add_shard(first, path);
        match shard_paths {
            Ok(shard_paths) => {
                for shard_path in &shard_paths[1..] {
                    match parse_header(shard_path) {
                        Ok(shard) => headers.add_shard(shard, shard_path),
                        Err(error) => headers.shard_errors.push(error.to_string()),
                    }
                }
            }
            Err(error) => headers.shard_errors.push(error.to_string()),
        }
        Ok(headers)
    }

    /// Returns the first shard, which holds the model's metadata.
    pub fn first(&self) -> &Gguf {
        &self.shards[0]
    }

    /// Iterates over the tensor records of all shards, in file order.
    pub fn tensors(&self) -> impl Iterator<Item = &TensorInfo> {
        self.shards.iter().flat_map(|shard| &shard.tensors)
    }

    /// Returns each tensor's name and shape.
    pub fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.tensors().map(|tensor| (tensor.name(), tensor.shape()))
    }

    /// Takes the headers from an open model. A checkpoint, or a model with adapters applied, has no GGUF header of its
    /// own, so it gets the one that converting it would write.
    fn from_source(source: &Source) -> Result<Self> {
        let files = if source.is_checkpoint {
            let plan = conversion(source, None, /* force */ false)?.plan;
            vec![planned_header(&plan, &source.path)?]
        } else if source.tensors.iter().any(Tensor::is_patched) {
            vec![planned_header(&Plan::copy_of(source), &source.path)?]
        } else {
            source.shards.clone()
        };
        let mut shards = Vec::new();
        for bytes in files {
            shards.push(Gguf::parse(bytes).in_file(&source.path)?);
        }
        Ok(Self {
            path: source.path.clone(),
            shards,
            shard_errors: Vec::new(),
        })
    }

    /// Adds a shard, and records an error if its file is too short for its tensors.
    fn add_shard(&mut self, shard: Gguf, path: &Path) {
        if let Err(error) = shard.check_complete().in_file(path) {
            self.shard_errors.push(error.to_string());
        }
        self.shards.push(shard);
    }
}

/// Maps the GGUF file at `path` and parses its header, without checking that the tensor data is all there.
fn parse_header(path: &Path) -> Result<Gguf> {
    Gguf::parse(Bytes::map(path)?).in_file(path)
}

/// Returns the bytes of the GGUF header that writing `plan` would produce. `path` names the model in errors.
fn planned_header(plan: &Plan, path: &Path) -> Result<Bytes> {
    let records = plan
        .tensors
        .iter()
        .map(|tensor| (&*tensor.name, &*tensor.shape, tensor.ty, tensor.byte_len()));
    Ok(Layout::new(&plan.metadata, records).in_file(path)?.header.into())
}
