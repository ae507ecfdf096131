//! Reads LoRA adapters, in PEFT's format or llama.cpp's GGUF format, and applies them to a model.
//!
//! `open` creates an [`Adapter`] and calls [`Adapter::apply`]. The reader for the format turns the adapter's tensors
//! into a list of [`Edit`]s under GGUF names. This file checks each edit against the model and attaches it to its
//! tensor as a [`Patch`], which does the arithmetic later, when rows are read.

mod gguf;
mod peft;
mod peft_config;
mod targets;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use super::folder::Folder;
use super::patch::{Change, LowRank, MIN_NORM, Patch};
use super::{Source, Tensor};
use crate::arch::{Hyperparameters, file_order};
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, InFile, Refusal, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::common::text;
use crate::gguf::Metadata;
use peft::{PeftAdapter, PeftEdits};

/// The file that marks a folder as a PEFT adapter.
pub(super) const ADAPTER_CONFIG: &str = "adapter_config.json";
/// The GGUF name of the token embedding.
const EMBEDDING: &str = "token_embd.weight";
/// The GGUF name of the output matrix (`lm_head`). A model with tied embeddings does not have it.
const OUTPUT: &str = "output.weight";

/// An adapter that has been opened, but not yet checked against a model.
pub(super) struct Adapter<'a> {
    /// The adapter's path or Hub name, as the caller wrote it.
    pub path: PathBuf,
    /// The user's scale for the adapter, which multiplies all its changes.
    pub strength: f32,
    /// The folder of a PEFT adapter, which may hold tokenizer files too. A GGUF adapter has none.
    pub folder: Option<Folder<'a>>,
    /// The path and size of each file of a GGUF adapter. It is empty for a PEFT adapter.
    pub gguf_files: Vec<(PathBuf, u64)>,
    weights: AdapterWeights,
}

/// An adapter's tensors and settings, in the format that it was saved in.
enum AdapterWeights {
    Peft(Box<PeftAdapter>),
    Gguf(Box<Source>),
}

/// A change that an adapter asks for in one matrix or vector of the model.
struct Edit {
    /// The GGUF name of the tensor to change.
    tensor_name: String,
    /// The expert to change in a stack of experts, or `None` to change the whole tensor.
    expert: Option<usize>,
    change: Change,
    /// Whether a change to the embedding or the output matrix applies to both, if the model has them tied. If it does
    /// not, the model gets a separate output matrix.
    keeps_tie: bool,
}

impl Edit {
    fn changes_embedding_or_output(&self) -> bool {
        self.tensor_name == EMBEDDING || self.tensor_name == OUTPUT
    }

    fn is_replacement(&self) -> bool {
        matches!(self.change, Change::Replace(_))
    }
}

/// Whether the metadata is that of a GGUF adapter, as opposed to a model.
pub(super) fn is_adapter(metadata: &Metadata) -> bool {
    metadata.optional("general.type") == Ok(Some("adapter".to_owned()))
}

impl<'a> Adapter<'a> {
    /// Opens a PEFT adapter. `embedded_tensors` are any adapter tensors that were found in a checkpoint's own weight
    /// files. They are used if the folder has no separate file for the adapter.
    pub fn from_folder(folder: Folder<'a>, embedded_tensors: Vec<Tensor>) -> Result<Self> {
        let peft = PeftAdapter::read(&folder, embedded_tensors)?;
        Ok(Self {
            path: folder.given_path.clone(),
            strength: 1.0,
            folder: Some(folder),
            gguf_files: Vec::new(),
            weights: AdapterWeights::Peft(Box::new(peft)),
        })
    }

    /// Takes an opened GGUF file as an adapter. It fails if the file is not a LoRA adapter.
    pub fn from_gguf(source: Source) -> Result<Self> {
        let is_lora = source.metadata.optional("adapter.type") == Ok(Some("lora".to_owned()));
        if !is_adapter(&source.metadata) || !is_lora {
            return Err(Error::file(
                &source.path,
                "not a LoRA adapter: its general.type is not adapter, or its adapter.type not lora",
            ));
        }
        let sizes = source.shards.iter().map(|shard| shard.len() as u64);
        let gguf_files = source.files.iter().cloned().zip(sizes).collect();
        Ok(Self {
            path: source.path.clone(),
            strength: 1.0,
            folder: None,
            gguf_files,
            weights: AdapterWeights::Gguf(Box::new(source)),
        })
    }

    /// Returns the path or Hub name of the model that the adapter says it was trained on.
    pub fn base_model(&self) -> Result<PathBuf> {
        let base = match &self.weights {
            AdapterWeights::Peft(peft) => peft.config.base_model.as_ref(),
            AdapterWeights::Gguf(_) => None,
        };
        let Some(base) = base else {
            let message = diagnostic!["it does not name its base model; give ", Setting::BaseModel];
            return Err(Error::refused(Refusal::NeedsBaseModel, &self.path, message));
        };
        // A relative path starts from the folder that training ran in. That may be the current folder, the adapter's
        // own, or the one that holds the adapter.
        for folder in [PathBuf::new(), self.path.clone(), self.path.join("..")] {
            let path = folder.join(&base.name_or_path);
            if path.exists() {
                return Ok(path);
            }
        }
        match &base.revision {
            Some(revision) => Ok(format!("{}@{revision}", base.name_or_path).into()),
            None => Ok(base.name_or_path.clone().into()),
        }
    }

    /// Attaches the adapter's changes to the tensors of `model`.
    pub fn apply(&self, model: &mut Source, progress: &dyn Progress) -> Result<()> {
        if model.is_rescaled() {
            let message = diagnostic![
                "calibration rescaled its channels, so adapters no longer fit it; merge the adapter first with ",
                Setting::Lora,
                ", or calibrate with ",
                Setting::KeepChannels
            ];
            return Err(Error::refused(Refusal::Rescaled, &model.path, message));
        }
        model.refuse_global_scales("an adapter")?;
        let mut edits = self.edits_for(model, progress)?;
        if edits.is_empty() {
            return Err(Error::file(&self.path, "the adapter has no weights for the text model"));
        }
        if self.strength == 0.0 {
            return Ok(());
        }
        let has_tied_embeddings = model.tensor(OUTPUT).is_none();
        if has_tied_embeddings {
            // Edits that keep the tie go first, so that a copy of the embedding has them too.
            for edit in take_tied_edits(&mut edits) {
                self.apply_edit(model, edit)?;
            }
            if edits.iter().any(Edit::changes_embedding_or_output) {
                model.untie_embeddings();
            }
        }
        for edit in edits {
            self.apply_edit(model, edit)?;
        }
        Ok(())
    }

    /// Attaches the changes that the adapter makes to the towers of `text_model` to the tensors of their `projector`.
    pub fn apply_to_projector(&self, projector: &mut Source, text_model: &Source) -> Result<()> {
        // A GGUF adapter holds only changes to a text model.
        let AdapterWeights::Peft(peft) = &self.weights else {
            return Ok(());
        };
        if self.strength != 0.0 {
            for edit in peft
                .edits(&text_model.hyperparameters()?, Some(&projector.metadata))?
                .edits
            {
                self.apply_edit(projector, edit)?;
            }
        }
        Ok(())
    }

    /// Converts the adapter's tensors to edits, for the architecture of `model`.
    fn edits_for(&self, model: &Source, progress: &dyn Progress) -> Result<Vec<Edit>> {
        // A checkpoint has no vocabulary yet, and no edit depends on its size, so 1 stands in for that.
        let hyperparameters = Hyperparameters::with_vocabulary(&model.metadata, 1).in_file(&model.path)?;
        match &self.weights {
            AdapterWeights::Gguf(adapter) => gguf::read_edits(adapter, hyperparameters.family.name),
            AdapterWeights::Peft(peft) => {
                let PeftEdits { edits, ignored_tensors } = peft.edits(&hyperparameters, /* projector */ None)?;
                if !ignored_tensors.is_empty() {
                    progress.note(&format!(
                        "{}: left out, as in PEFT, since {ADAPTER_CONFIG} does not call for them: {}",
                        self.path.display(),
                        text::abbreviated_list(&ignored_tensors)
                    ));
                }
                Ok(edits)
            }
        }
    }

    /// Checks that `edit` fits its tensor in `model`, and attaches it to that tensor as a patch.
    fn apply_edit(&self, model: &mut Source, edit: Edit) -> Result<()> {
        let may_resize = edit.changes_embedding_or_output();
        let name = edit.tensor_name;
        let mut change = edit.change;
        let mut tensor = match (model.tensor(&name), &change) {
            (Some(tensor), _) => tensor.clone(),
            // If the base model has no such bias, the adapter's is added to zeros.
            (None, Change::Add(update)) if name.ends_with(".bias") => {
                let len = update.right.row_len();
                Tensor::from_values(&name, &[len], &vec![0.0; len], update.right.file.clone())
            }
            (None, _) => return Err(self.wrong_base_error(model, format!("it changes {name}, which is not there"))),
        };
        tensor.check_readable()?;

        if may_resize
            && let Change::Replace(replacement) = &change
            && replacement.row_len() == tensor.row_len()
            && replacement.row_count() != tensor.row_count()
        {
            if self.strength != 1.0 {
                return Err(Error::file(
                    &self.path,
                    "it changes the size of the vocabulary, which cannot be done in part",
                ));
            }
            tensor = Tensor {
                name: name.clone(),
                shard: tensor.shard,
                ..replacement.clone()
            };
            change = Change::Resize;
        }

        let rows = rows_to_change(&tensor, edit.expert);
        if rows.is_empty() || rows.end > tensor.row_count() || !change.fits(rows.len(), tensor.row_len()) {
            let problem = format!(
                "its change to {name} does not fit that tensor's shape, {:?}",
                tensor.shape
            );
            return Err(self.wrong_base_error(model, problem));
        }
        // The edit holds DoRA's magnitudes, and the patch needs the factors that give the columns those magnitudes.
        if let Change::DoraColumns(update, magnitudes) = &mut change {
            *magnitudes = dora_column_scales(&tensor, update, magnitudes);
        }
        tensor.patches.push(Arc::new(Patch {
            rows,
            change,
            strength: self.strength,
        }));
        model.replace_or_insert(tensor);
        Ok(())
    }

    /// Builds the error for an edit that does not fit `model`.
    fn wrong_base_error(&self, model: &Source, problem: String) -> Error {
        Error::file(
            &self.path,
            format!("{problem}; it was made for another model than {}", model.path.display()),
        )
    }
}

/// Returns the rows of one expert in `tensor`, or all rows if `expert` is `None`. The expert's number comes from the
/// adapter's file, so the caller must check that the rows exist.
fn rows_to_change(tensor: &Tensor, expert: Option<usize>) -> Range<usize> {
    let Some(expert) = expert else {
        return 0..tensor.row_count();
    };
    let start = expert.saturating_mul(tensor.matrix_rows());
    let end = expert.saturating_add(1).saturating_mul(tensor.matrix_rows());
    start..end
}

/// Removes the edits that change tied embeddings as one matrix, and returns them as edits of the embedding.
fn take_tied_edits(edits: &mut Vec<Edit>) -> Vec<Edit> {
    let mut tied_edits: Vec<Edit> = edits
        .extract_if(.., |edit| edit.keeps_tie && edit.changes_embedding_or_output())
        .collect();

    // An adapter may list the same change under both names, and it must be applied only once. So an edit of the output
    // matrix is dropped if the embedding has one of the same kind: a replacement, or any other change.
    let embedding_edits = || tied_edits.iter().filter(|edit| edit.tensor_name == EMBEDDING);
    let embedding_is_replaced = embedding_edits().any(Edit::is_replacement);
    let embedding_is_updated = embedding_edits().any(|edit| !edit.is_replacement());
    tied_edits.retain(|edit| {
        let embedding_has_same_kind = if edit.is_replacement() {
            embedding_is_replaced
        } else {
            embedding_is_updated
        };
        edit.tensor_name == EMBEDDING || !embedding_has_same_kind
    });

    for edit in &mut tied_edits {
        edit.tensor_name = EMBEDDING.into();
    }
    tied_edits
}

/// Computes the factor for each column of `tensor + update` that makes its L2 norm equal to its entry in `magnitudes`.
/// This reads the whole tensor, one chunk at a time.
fn dora_column_scales(tensor: &Tensor, update: &LowRank, magnitudes: &[f32]) -> Vec<f32> {
    let mut squared_norms = vec![0.0f64; magnitudes.len()];
    for rows in tensor.row_chunks() {
        let mut values = tensor.values(rows.clone());
        update.add_to(rows.clone(), 1.0, &mut values);
        tensor.release(rows);
        for row in values.chunks_exact(magnitudes.len()) {
            for (sum, x) in squared_norms.iter_mut().zip(row) {
                *sum += f64::from(x * x);
            }
        }
    }
    magnitudes
        .iter()
        .zip(squared_norms)
        .map(|(magnitude, squared_norm)| magnitude / (squared_norm.sqrt() as f32).max(MIN_NORM))
        .collect()
}

impl Source {
    /// Gives a model with tied embeddings an output matrix of its own, which starts as a copy of the embedding.
    fn untie_embeddings(&mut self) {
        self.was_untied = true;
        if let Some(embedding) = self.tensor(EMBEDDING) {
            let output = Tensor {
                name: OUTPUT.into(),
                ..embedding.clone()
            };
            self.replace_or_insert(output);
        }
    }

    /// Replaces the tensor of the same name. If there is none, `tensor` is inserted at its place in a GGUF file's
    /// order, in the same shard as its neighbour.
    fn replace_or_insert(&mut self, mut tensor: Tensor) {
        if let Some(&index) = self.tensor_indices.get(&tensor.name) {
            self.tensors[index] = tensor;
            return;
        }
        let index = self
            .tensors
            .iter()
            .position(|other| file_order(&other.name) > file_order(&tensor.name))
            .unwrap_or(self.tensors.len());
        let neighbour = self.tensors.get(index).or(self.tensors.last());
        tensor.shard = neighbour.map_or(0, |neighbour| neighbour.shard);
        self.tensors.insert(index, tensor);
        self.tensor_indices = self
            .tensors
            .iter()
            .enumerate()
            .map(|(index, tensor)| (tensor.name.clone(), index))
            .collect();
    }
}
