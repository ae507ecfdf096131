//! What is to be written: the metadata, each tensor's type and origin, and how they are spread over files.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::common::error::{Error, InFile, Result};
use crate::gguf::TensorType;
use crate::gguf::{Layout, Metadata, Value, split_keys};
use crate::source::{Source, Tensor, shards};

/// How much the rounding errors in each column of a tensor matter.
pub(crate) trait Importance: Send + Sync {
    /// For matrix number `index`. `None` if there is no data, as for an expert that no token reached.
    fn of_matrix(&self, index: usize, columns: usize) -> Option<Vec<f32>>;
}

/// A tensor of the output, and where its values come from.
#[derive(Clone)]
pub(crate) struct Planned {
    pub name: String,
    pub shape: Vec<usize>,
    pub ty: TensorType,
    pub origin: Tensor,
    pub importance: Option<Arc<dyn Importance>>,
    /// Looks for the grid that each block already lies on.
    pub keeps_grid: bool,
    /// With importance, rounds more closely than llama-quantize does, and more slowly.
    pub is_refined: bool,
}

impl Planned {
    pub fn new(origin: &Tensor, ty: TensorType) -> Self {
        Self {
            name: origin.name.clone(),
            shape: origin.shape.clone(),
            ty,
            origin: origin.clone(),
            importance: None,
            keeps_grid: false,
            is_refined: false,
        }
    }

    /// Whether the values are encoded anew, not just copied or rearranged.
    pub fn is_rounded(&self) -> bool {
        self.ty.plain() != self.origin.ty.plain() || self.origin.is_patched()
    }

    /// For matrix number `index`. As in llama.cpp, all columns count alike where there is no data.
    pub fn importance_of(&self, index: usize) -> Option<Vec<f32>> {
        let columns = self.origin.row_len();
        let known = self.importance.as_ref()?.of_matrix(index, columns);
        Some(known.unwrap_or_else(|| vec![1.0; columns]))
    }

    pub fn byte_len(&self) -> u64 {
        if self.ty == self.origin.ty {
            self.origin.byte_len()
        } else {
            self.ty.bytes_for(self.origin.weight_count()) as u64
        }
    }
}

/// How tensors are spread over files.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Sharding {
    #[default]
    OneFile,
    /// The shards that the input has, of which there are this many.
    LikeInput(usize),
    MaxBytes(u64),
    MaxTensors(usize),
}

#[derive(Clone)]
pub(crate) struct Plan {
    pub metadata: Metadata,
    pub tensors: Vec<Planned>,
    pub sharding: Sharding,
    /// The files that are read. They must not change meanwhile, nor be replaced by the output.
    pub inputs: Vec<PathBuf>,
    /// Whether NaN and infinity stop the job even in tensors that are only copied.
    pub checks_copies: bool,
}

/// One file of the output.
pub(crate) struct Shard {
    pub path: PathBuf,
    pub tensors: std::ops::Range<usize>,
    pub layout: Layout,
}

impl Plan {
    /// The paths of the files that the plan makes, if its output is named `path`.
    pub fn paths(&self, path: &Path) -> Result<Vec<PathBuf>> {
        let count = self.shard_starts().len();
        if count > u16::MAX.into() {
            return Err(Error::file(path, format!("{count} shards are too many")));
        }
        if self.sharding == Sharding::OneFile {
            return Ok(vec![path.into()]);
        }
        Ok(shards::set_paths(&shards::prefix_of(path), count))
    }

    /// The size of all the plan's files together.
    pub fn file_bytes(&self, path: &Path) -> Result<u64> {
        Ok(self.shards(path)?.iter().map(|shard| shard.layout.file_len).sum())
    }

    /// All of `source` as it is, in one file.
    pub fn copy_of(source: &Source) -> Self {
        let mut plan = Self {
            sharding: Sharding::OneFile,
            ..Self::same_files_as(source)
        };
        for key in [
            split_keys::NUMBER,
            split_keys::COUNT,
            split_keys::TENSORS,
            split_keys::TYPES_CHANGE,
        ] {
            plan.metadata.remove(key);
        }
        plan
    }

    /// All of `source` as it is, in as many files and with every key in its place.
    pub fn same_files_as(source: &Source) -> Self {
        let sharding = if source.shard_count() > 1 {
            Sharding::LikeInput(source.shard_count())
        } else {
            Sharding::OneFile
        };
        let tensors = source
            .tensors
            .iter()
            .map(|tensor| Planned::new(tensor, tensor.ty))
            .collect();
        Self {
            metadata: source.metadata.clone(),
            tensors,
            sharding,
            inputs: source.files.clone(),
            checks_copies: false,
        }
    }

    pub fn weight_count(&self) -> usize {
        self.tensors.iter().map(|tensor| tensor.origin.weight_count()).sum()
    }

    pub fn bits_per_weight(&self) -> f64 {
        8.0 * self.tensor_bytes() as f64 / self.weight_count().max(1) as f64
    }

    pub fn tensor_bytes(&self) -> u64 {
        self.tensors.iter().map(Planned::byte_len).sum()
    }

    /// The keys that number a shard, in the order that the plan has them in, or else in that of llama.cpp's tool.
    fn shard_keys(&self, index: u16, count: u16) -> [(&'static str, Value); 3] {
        let mut keys = [
            (split_keys::NUMBER, index.into()),
            (split_keys::TENSORS, (self.tensors.len() as i32).into()),
            (split_keys::COUNT, count.into()),
        ];
        if let Sharding::LikeInput(_) = self.sharding {
            keys.swap(1, 2); // Here llama-quantize differs from llama-gguf-split.
        }
        keys.sort_by_key(|(key, _)| self.metadata.iter().position(|(own, _)| own == *key));
        keys
    }

    /// The index of each shard's first tensor.
    fn shard_starts(&self) -> Vec<usize> {
        match self.sharding {
            Sharding::OneFile => vec![0],
            Sharding::LikeInput(count) => (0..count)
                .map(|shard| self.tensors.partition_point(|tensor| tensor.origin.shard < shard))
                .collect(),
            Sharding::MaxTensors(most) => (0..self.tensors.len().max(1)).step_by(most).collect(),
            Sharding::MaxBytes(most) => {
                let mut starts = vec![0];
                let mut filled = 0;
                for (index, tensor) in self.tensors.iter().enumerate() {
                    let bytes = tensor.byte_len().next_multiple_of(crate::gguf::DEFAULT_ALIGNMENT);
                    if index > 0 && filled + bytes > most {
                        starts.push(index);
                        filled = 0;
                    }
                    filled += bytes;
                }
                starts
            }
        }
    }

    /// The files that the plan makes. Shards take `path`, less any `.gguf`, as their prefix.
    pub fn shards(&self, path: &Path) -> Result<Vec<Shard>> {
        let starts = self.shard_starts();
        let paths = self.paths(path)?;
        let count = paths.len() as u16;
        let placed = self.tensors.iter().enumerate().map(|(index, tensor)| {
            (
                &*tensor.name,
                tensor.ty,
                starts.partition_point(|&start| start <= index) - 1,
            )
        });
        let looks_mixed = starts.len() > 1 && shards::seam(placed).is_some();
        let shard = |(index, &start): (usize, &usize)| {
            let tensors = start..starts.get(index + 1).copied().unwrap_or(self.tensors.len());
            let mut metadata = if index == 0 {
                self.metadata.clone()
            } else {
                Metadata::default()
            };
            if self.sharding != Sharding::OneFile {
                self.shard_keys(index as u16, count)
                    .into_iter()
                    .for_each(|(key, value)| metadata.replace(key, value));
            }
            if looks_mixed && index == 0 {
                metadata.replace(split_keys::TYPES_CHANGE, true);
            }
            let records = self.tensors[tensors.clone()]
                .iter()
                .map(|tensor| (&*tensor.name, &*tensor.shape, tensor.ty, tensor.byte_len()));
            let layout = Layout::new(&metadata, records).in_file(path)?;
            let path = paths[index].clone();
            Ok(Shard { path, tensors, layout })
        };
        starts.iter().enumerate().map(shard).collect()
    }
}
