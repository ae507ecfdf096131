//! Describes a GGUF output before any of it is written: its metadata, the source and output type of each tensor, and
//! how the tensors are divided into shards.
//!
//! Every job that writes a GGUF builds a [`Plan`]. The exact size and offset of everything in the output follow from
//! the plan alone, so a dry run can report them, and the writer's threads can fill the file in any order.
//!
//! An output tensor's `origin` is the tensor of the source model from which it is made.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::common::error::{Error, InFile, Result};
use crate::gguf::{DEFAULT_ALIGNMENT, Layout, Metadata, TensorType, Value, split_keys};
use crate::source::{Source, Tensor, shards};

/// A tensor's entry in an importance matrix (imatrix), which weights the quantization error of each column.
pub(crate) trait Importance: Send + Sync {
    /// Returns one weight for each of the `columns` columns of matrix number `index`. Only a tensor of experts has more
    /// than one matrix. The result is `None` if there is no data, as for an expert that no token was routed to.
    fn of_matrix(&self, index: usize, columns: usize) -> Option<Vec<f32>>;
}

/// One tensor of the output, with the source tensor that its values come from.
#[derive(Clone)]
pub(crate) struct OutputTensor {
    /// The name in the output, which differs from the source's if pruning has renumbered the layers.
    pub name: String,
    /// The dimensions in the output, in GGUF's order, which has the row length first.
    pub shape: Vec<usize>,
    /// The type in the output.
    pub ty: TensorType,
    /// The source tensor, whose data is read only when it is written.
    pub origin: Tensor,
    /// The column weights to quantize with, if an importance matrix covers this tensor.
    pub importance: Option<Arc<dyn Importance>>,
    /// Whether each block that `ty` can represent exactly is given that exact encoding. See `exact_grid.rs`.
    pub preserves_exact_blocks: bool,
    /// Whether a slower search lowers the error below llama-quantize's. It needs `importance`. See `refine.rs`.
    pub is_refined: bool,
}

impl OutputTensor {
    /// Plans to write `origin` in the type `ty`, with its name and shape unchanged.
    pub fn new(origin: &Tensor, ty: TensorType) -> Self {
        Self {
            name: origin.name.clone(),
            shape: origin.shape.clone(),
            ty,
            origin: origin.clone(),
            importance: None,
            preserves_exact_blocks: false,
            is_refined: false,
        }
    }

    /// Returns whether the values are decoded and encoded again, because the type changes or an adapter is merged in.
    /// Otherwise the source's blocks are only copied or rearranged.
    pub fn is_reencoded(&self) -> bool {
        self.ty.plain() != self.origin.ty.plain() || self.origin.is_patched()
    }

    /// Returns the column weights of matrix number `index`, or `None` if the tensor has no importance data at all. As
    /// in llama.cpp, an expert that has no data gets the same weight for every column.
    pub fn importance_of(&self, index: usize) -> Option<Vec<f32>> {
        let columns = self.origin.row_len();
        let weights = self.importance.as_ref()?.of_matrix(index, columns);
        Some(weights.unwrap_or_else(|| vec![1.0; columns]))
    }

    /// Returns the size of the tensor's data in the output, without padding.
    pub fn byte_len(&self) -> u64 {
        // A tensor of an unknown type can still be copied, but only the source knows its size.
        if self.ty == self.origin.ty {
            self.origin.byte_len()
        } else {
            self.ty.bytes_for(self.origin.weight_count()) as u64
        }
    }
}

/// How the tensors of an output are divided into shards, which are the files of a split GGUF.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Sharding {
    /// The output is a single file, with no shard number in its name.
    #[default]
    OneFile,
    /// Each tensor stays in the shard that it has in the input, which has this many shards.
    LikeInput(usize),
    /// A shard holds at most this many bytes of tensor data, unless a single tensor is larger.
    MaxBytes(u64),
    /// A shard holds at most this many tensors.
    MaxTensors(usize),
}

/// The complete description of one GGUF output, which may be a single file or a set of shards.
#[derive(Clone)]
pub(crate) struct Plan {
    /// The output's metadata. The `split.*` keys of each shard are set when the shards are laid out.
    pub metadata: Metadata,
    /// The output's tensors, in the order in which they are written.
    pub tensors: Vec<OutputTensor>,
    pub sharding: Sharding,
    /// The files that are read. They must not change while the output is written, and it must not replace them.
    pub inputs: Vec<PathBuf>,
    /// Whether tensors that are only copied are scanned for NaN and infinity. Those that are encoded always are.
    pub checks_copies_for_nan: bool,
}

/// One file of the output.
pub(crate) struct Shard {
    pub path: PathBuf,
    /// The indices in [`Plan::tensors`] of the tensors that this file holds.
    pub tensors: Range<usize>,
    /// The file's serialized header, the offset of each of its tensors, and its length.
    pub layout: Layout,
}

impl Plan {
    /// Returns whether the plan copies one quantized file to one file, with every tensor as it is.
    pub fn only_copies_quantized_file(&self) -> bool {
        self.sharding == Sharding::OneFile
            && self.inputs.len() == 1
            && self.tensors.iter().any(|tensor| tensor.ty.is_quantized())
            && self
                .tensors
                .iter()
                .all(|tensor| tensor.ty == tensor.origin.ty && !tensor.is_reencoded())
    }

    /// Plans an unchanged copy of `source` in a single file, which merges its shards if it has any.
    pub fn copy_of(source: &Source) -> Self {
        let mut plan = Self::same_files_as(source);
        plan.sharding = Sharding::OneFile;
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

    /// Plans an unchanged copy of `source` that keeps its shards and the order of all its metadata keys.
    pub fn same_files_as(source: &Source) -> Self {
        let sharding = if source.shard_count() > 1 {
            Sharding::LikeInput(source.shard_count())
        } else {
            Sharding::OneFile
        };
        let tensors = source
            .tensors
            .iter()
            .map(|tensor| OutputTensor::new(tensor, tensor.ty))
            .collect();
        Self {
            metadata: source.metadata.clone(),
            tensors,
            sharding,
            inputs: source.files.clone(),
            checks_copies_for_nan: false,
        }
    }

    /// Returns the number of weights in all tensors together.
    pub fn weight_count(&self) -> usize {
        self.tensors.iter().map(|tensor| tensor.origin.weight_count()).sum()
    }

    /// Returns the size of all tensor data in the output, without headers and padding.
    pub fn tensor_bytes(&self) -> u64 {
        self.tensors.iter().map(OutputTensor::byte_len).sum()
    }

    /// Returns the average number of bits of tensor data for each weight.
    pub fn bits_per_weight(&self) -> f64 {
        8.0 * self.tensor_bytes() as f64 / self.weight_count().max(1) as f64
    }

    /// Returns the total size of the output's files. `path` is the output's name, which any error mentions.
    pub fn file_bytes(&self, path: &Path) -> Result<u64> {
        Ok(self.shards(path)?.iter().map(|shard| shard.layout.file_len).sum())
    }

    /// Returns the paths of the files of an output that is named `path`. Shards use `path`, without any `.gguf`, as
    /// their prefix.
    pub fn paths(&self, path: &Path) -> Result<Vec<PathBuf>> {
        let count = self.shard_starts().len();
        // GGUF stores the number of shards in 16 bits.
        if count > u16::MAX.into() {
            return Err(Error::file(path, format!("{count} shards are too many")));
        }
        if self.sharding == Sharding::OneFile {
            return Ok(vec![path.into()]);
        }
        Ok(shards::set_paths(&shards::prefix_of(path), count))
    }

    /// Lays out each file of an output that is named `path`.
    pub fn shards(&self, path: &Path) -> Result<Vec<Shard>> {
        let starts = self.shard_starts();
        let paths = self.paths(path)?;
        let shard_count = paths.len() as u16;
        let types_change = self.types_change_between_shards(&starts);

        let mut shards = Vec::new();
        for (index, shard_path) in paths.into_iter().enumerate() {
            // Only the first shard holds the model's metadata.
            let mut metadata = if index == 0 {
                self.metadata.clone()
            } else {
                Metadata::default()
            };
            if self.sharding != Sharding::OneFile {
                for (key, value) in self.split_entries(index as u16, shard_count) {
                    metadata.replace(key, value);
                }
            }
            if types_change && index == 0 {
                metadata.replace(split_keys::TYPES_CHANGE, true);
            }

            let end = starts.get(index + 1).copied().unwrap_or(self.tensors.len());
            let tensors = starts[index]..end;
            let tensor_infos = self.tensors[tensors.clone()]
                .iter()
                .map(|tensor| (&*tensor.name, &*tensor.shape, tensor.ty, tensor.byte_len()));
            shards.push(Shard {
                path: shard_path,
                layout: Layout::new(&metadata, tensor_infos).in_file(path)?,
                tensors,
            });
        }
        Ok(shards)
    }

    /// Returns the index of each shard's first tensor.
    fn shard_starts(&self) -> Vec<usize> {
        match self.sharding {
            Sharding::OneFile => vec![0],
            Sharding::LikeInput(shard_count) => (0..shard_count)
                .map(|shard| self.tensors.partition_point(|tensor| tensor.origin.shard < shard))
                .collect(),
            Sharding::MaxTensors(max_tensors) => (0..self.tensors.len().max(1)).step_by(max_tensors).collect(),
            Sharding::MaxBytes(max_bytes) => {
                let mut starts = vec![0];
                let mut shard_bytes = 0;
                for (index, tensor) in self.tensors.iter().enumerate() {
                    let padded_bytes = tensor.byte_len().next_multiple_of(DEFAULT_ALIGNMENT);
                    if index > 0 && shard_bytes + padded_bytes > max_bytes {
                        starts.push(index);
                        shard_bytes = 0;
                    }
                    shard_bytes += padded_bytes;
                }
                starts
            }
        }
    }

    /// Returns whether the layers' tensor types all change at some shard boundary. ggmill's reader would take such
    /// shards for the leftovers of two different runs, so the output must carry a key that says that the change is
    /// intended.
    fn types_change_between_shards(&self, shard_starts: &[usize]) -> bool {
        if shard_starts.len() <= 1 {
            return false;
        }
        let tensors = self.tensors.iter().enumerate().map(|(index, tensor)| {
            let shard = shard_starts.partition_point(|&start| start <= index) - 1;
            (&*tensor.name, tensor.ty, shard)
        });
        shards::find_type_change(tensors).is_some()
    }

    /// Returns the `split.*` metadata entries of shard number `index`. They are in the order that the plan's metadata
    /// has them in, or else in the order in which llama.cpp's tools write them.
    fn split_entries(&self, index: u16, shard_count: u16) -> [(&'static str, Value); 3] {
        let number = (split_keys::NUMBER, index.into());
        let count = (split_keys::COUNT, shard_count.into());
        let tensor_count = (split_keys::TENSORS, (self.tensors.len() as i32).into());
        let mut entries = match self.sharding {
            // This is the order of llama-quantize, which can only keep the input's shards.
            Sharding::LikeInput(_) => [number, count, tensor_count],
            // This is the order of llama-gguf-split.
            _ => [number, tensor_count, count],
        };
        entries.sort_by_key(|(key, _)| self.metadata.iter().position(|(existing, _)| existing == *key));
        entries
    }
}
