//! Looks into models without changing them: [`inspect`] and [`statistics`] describe one, [`check`] finds its faults,
//! [`hash`] gives its digests, and [`diff`] compares two.

pub(crate) mod chatting;
mod check;
mod diff;
mod findings;
mod hash;
mod merges;
mod report;
mod statistics;
mod summary;

use std::path::{Path, PathBuf};

use crate::common::error::{InFile, Result};
use crate::common::progress::Progress;
use crate::gguf::{Gguf, Layout, TensorInfo};
use crate::quantize::{conversion, natural_type};
use crate::source::{Source, SourceOptions, Tensor, shards};
use crate::sys::bytes::Bytes;
use crate::write::Plan;
pub use check::{CheckOptions, CheckReport, CheckWarning, check};
pub(crate) use diff::differing_keys;
pub use diff::{DiffReport, KeyDifference, TensorDifference, TensorForm, ValueError, diff};
pub(crate) use findings::Findings;
pub use hash::{FileDigests, HashOptions, HashReport, ManifestCheck, hash};
pub use report::{InspectOptions, InspectReport, KeyEntry, TensorEntry, inspect};
pub use statistics::{Statistics, statistics};
pub use summary::{Memory, Summary};

/// The headers of a model's files.
pub(crate) struct Contents {
    pub path: PathBuf,
    /// The first has the metadata.
    pub shards: Vec<Gguf>,
    /// What keeps the model from being whole.
    pub gaps: Vec<String>,
}

impl Contents {
    /// For a checkpoint, or a model with adapters, the header that converting it would write.
    fn of(source: &Source) -> Result<Self> {
        let headers = if source.is_checkpoint || source.tensors.iter().any(Tensor::is_patched) {
            let Plan { metadata, tensors, .. } = match source.is_checkpoint {
                true => conversion(source, natural_type(source), false)?.plan,
                false => Plan::copy_of(source),
            };
            let records = tensors
                .iter()
                .map(|tensor| (&*tensor.name, &*tensor.shape, tensor.ty, tensor.byte_len()));
            vec![Layout::new(&metadata, records).in_file(&source.path)?.header.into()]
        } else {
            source.shards.clone()
        };
        let shards = headers
            .into_iter()
            .map(Gguf::parse)
            .collect::<Result<_, _>>()
            .in_file(&source.path)?;
        Ok(Self {
            path: source.path.clone(),
            shards,
            gaps: Vec::new(),
        })
    }

    pub fn open(path: &Path, options: &SourceOptions, progress: &dyn Progress) -> Result<Self> {
        shards::complete_if_interrupted(path);
        if !path.is_file() || !options.adapters.is_empty() || options.base_model.is_some() {
            return Self::of(&Source::open_with(path, options, progress)?);
        }
        let parse = |path: &Path| Gguf::parse(Bytes::map(path)?).in_file(path);
        let mut contents = Self {
            path: path.into(),
            shards: Vec::new(),
            gaps: Vec::new(),
        };
        let first = parse(path)?;
        let paths = shards::paths(path, &first.metadata).in_file(path);
        contents.add(Ok(first), path);
        match paths {
            Ok(paths) => paths[1..].iter().for_each(|path| contents.add(parse(path), path)),
            Err(error) => contents.gaps.push(error.to_string()),
        }
        Ok(contents)
    }

    fn add(&mut self, shard: Result<Gguf>, path: &Path) {
        let whole = shard.and_then(|shard| {
            let whole = shard.check_whole().in_file(path);
            self.shards.push(shard);
            whole
        });
        self.gaps.extend(whole.err().map(|error| error.to_string()));
    }

    pub fn first(&self) -> &Gguf {
        &self.shards[0]
    }

    pub fn tensors(&self) -> impl Iterator<Item = &TensorInfo> + Clone {
        self.shards.iter().flat_map(|shard| &shard.tensors)
    }
}
