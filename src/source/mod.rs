//! A model as metadata and named tensors whose rows can be read, wherever it comes from: a GGUF file, its shards, or
//! a Hugging Face checkpoint seen through the conversion rules; with any adapters merged into it.

mod adapter;
pub(crate) mod checkpoint;
mod fetch;
mod folder;
mod hub;
mod open;
mod options;
mod part;
mod patch;
pub(crate) mod shards;
mod tensor;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use crate::arch::Hyperparameters;
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, InFile, Refusal, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::gguf::{FileType, Metadata};
use crate::sys::bytes::Bytes;
pub use options::{Needs, PreTokenizer, SourceOptions};
pub(crate) use patch::{Change, LowRank, Patch};
pub(crate) use tensor::Tensor;

/// A model that jobs can read. Opening one reads its headers, but none of its weights.
#[derive(Clone)]
pub struct Source {
    /// As the caller gave it.
    pub(crate) path: PathBuf,
    pub(crate) metadata: Metadata,
    pub(crate) tensors: Vec<Tensor>,
    /// Every file behind it, which no output may replace.
    pub(crate) files: Vec<PathBuf>,
    pub(crate) is_checkpoint: bool,
    /// The bytes of each file of a GGUF.
    pub(crate) shards: Vec<Bytes>,
    /// False if only the headers were fetched. The weights then read as zeros.
    pub(crate) has_weights: bool,
    /// Whether an adapter made an output matrix of its own for a model that had none.
    pub(crate) was_untied: bool,
    /// What the checkpoint has beside the text model, and the bytes of each.
    pub(crate) left_out: BTreeMap<&'static str, u64>,
    /// The kinds of text that get other token ids than from the checkpoint's own tokenizer, each as a short phrase.
    pub(crate) tokenizer_differences: Vec<String>,
    file_bytes: u64,
    positions: HashMap<String, usize>,
    /// How it was opened, so that it can be opened again once its weights are fetched.
    options: SourceOptions,
}

impl std::fmt::Debug for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Source")
            .field("path", &self.path)
            .finish_non_exhaustive()
    }
}

impl Source {
    /// Opens a GGUF file (the first shard of a split one), a checkpoint folder, the folder of a PEFT adapter, or a Hugging
    /// Face Hub name, which is fetched into the standard cache: `owner/name`, `owner/name@revision`,
    /// `owner/name-GGUF:Q4_K_M` or `owner/name/file.gguf`. An existing path always wins.
    pub fn open(path: impl AsRef<Path>, progress: &dyn Progress) -> Result<Self> {
        Self::open_with(path, &SourceOptions::default(), progress)
    }

    /// Opens a model as [`Self::open`] does, with adapters or other options.
    pub fn open_with(path: impl AsRef<Path>, options: &SourceOptions, progress: &dyn Progress) -> Result<Self> {
        Ok(Self {
            options: options.clone(),
            ..open::open(path.as_ref(), options, progress, progress)?
        })
    }

    /// The keys and values, as a GGUF file of this model has them.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Refuses a GGUF adapter, for a job that needs a whole model.
    fn refuse_adapter(&self) -> Result<()> {
        if adapter::is_adapter(&self.metadata) {
            let message = diagnostic![
                "it is an adapter; name the model that it is for with ",
                Setting::BaseModel
            ];
            return Err(Error::refused(Refusal::NeedsBaseModel, &self.path, message));
        }
        Ok(())
    }

    /// The model's structure, or the reason why ggmill cannot run it.
    pub(crate) fn hyperparameters(&self) -> Result<Hyperparameters> {
        self.refuse_adapter()?;
        Hyperparameters::read(&self.metadata).in_file(&self.path)
    }

    pub(crate) fn new(path: &Path, metadata: Metadata, tensors: Vec<Tensor>, files: Vec<PathBuf>) -> Result<Self> {
        let mut positions = HashMap::new();
        for (position, tensor) in tensors.iter().enumerate() {
            if positions.insert(tensor.name.clone(), position).is_some() {
                return Err(Error::file(
                    &tensor.file,
                    format!("tensor {} appears twice in the model", tensor.name),
                ));
            }
        }
        Ok(Self {
            path: path.into(),
            metadata,
            tensors,
            files,
            is_checkpoint: false,
            shards: Vec::new(),
            has_weights: true,
            was_untied: false,
            left_out: BTreeMap::new(),
            tokenizer_differences: Vec::new(),
            file_bytes: 0,
            positions,
            options: SourceOptions::default(),
        })
    }

    pub(crate) fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.positions.get(name).map(|&position| &self.tensors[position])
    }

    /// A layer's tensors; with `None`, those of no layer.
    pub(crate) fn tensors_of(&self, layer: Option<usize>) -> impl Iterator<Item = &Tensor> {
        self.tensors
            .iter()
            .filter(move |tensor| crate::arch::layer_of(&tensor.name).map(|(index, _)| index) == layer)
    }

    /// Lets the memory behind those tensors go.
    pub(crate) fn release(&self, layer: Option<usize>) {
        self.tensors_of(layer)
            .for_each(|tensor| tensor.release(0..tensor.row_count()));
    }

    pub(crate) fn is_calibrated(&self) -> bool {
        self.metadata.get("quantize.calibration.method").is_some()
    }

    /// Whether calibration moved factors between its matrices and its norms.
    pub(crate) fn is_rescaled(&self) -> bool {
        self.metadata.optional("quantize.calibration.rescaled") == Ok(Some(true))
    }

    /// Such as Q4_K_M.
    pub(crate) fn file_type(&self) -> Option<String> {
        FileType::name_of(self.metadata.optional(FileType::KEY).ok()??)
    }

    pub(crate) fn shard_count(&self) -> usize {
        self.shards.len().max(1)
    }

    pub(crate) fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.tensors
            .iter()
            .map(|tensor| (tensor.name.as_str(), tensor.shape.as_slice()))
    }

    pub(crate) fn weight_count(&self) -> u64 {
        self.tensors.iter().map(|tensor| tensor.weight_count() as u64).sum()
    }

    pub(crate) fn tensor_bytes(&self) -> u64 {
        self.tensors.iter().map(Tensor::byte_len).sum()
    }

    pub(crate) fn bits_per_weight(&self) -> f64 {
        8.0 * self.tensor_bytes() as f64 / self.weight_count().max(1) as f64
    }

    pub(crate) fn file_bytes(&self) -> u64 {
        self.file_bytes
    }
}
