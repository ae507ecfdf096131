//! LoRA adapters, in PEFT's form or llama.cpp's, as patches on a model's tensors.

mod gguf;
mod peft;
mod peft_config;
mod targets;

use std::path::PathBuf;
use std::sync::Arc;

use super::folder::Folder;
use super::patch::{Change, LowRank, Patch};
use super::{Source, Tensor};
use crate::arch::{Hyperparameters, file_order};
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, InFile, Refusal, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::common::text;
use crate::gguf::Metadata;
use peft::Peft;

pub(super) const CONFIG: &str = "adapter_config.json";
const EMBEDDING: &str = "token_embd.weight";
const OUTPUT: &str = "output.weight";

pub(super) struct Adapter<'a> {
    pub path: PathBuf,
    /// The factor on all its changes.
    pub strength: f32,
    /// Of a PEFT adapter.
    pub folder: Option<Folder<'a>>,
    /// Of a GGUF adapter: each with its size.
    pub files: Vec<(PathBuf, u64)>,
    pub contents: Contents,
}

pub(super) enum Contents {
    Peft(Box<Peft>),
    Gguf(Box<Source>),
}

/// A change to one matrix or vector of the model.
struct Edit {
    /// Of a GGUF tensor.
    name: String,
    /// `None` for the whole tensor.
    expert: Option<usize>,
    change: Change,
    /// Where the embedding is also the output matrix: whether a change to one changes the other.
    keeps_tie: bool,
}

pub(super) fn is_adapter(metadata: &Metadata) -> bool {
    metadata.optional("general.type") == Ok(Some("adapter".to_owned()))
}

impl<'a> Adapter<'a> {
    /// `unmerged` are tensors that were found among a checkpoint's own.
    pub fn from_folder(folder: Folder<'a>, unmerged: Vec<Tensor>) -> Result<Self> {
        let contents = Contents::Peft(Box::new(Peft::read(&folder, unmerged)?));
        Ok(Self {
            path: folder.given.clone(),
            strength: 1.0,
            folder: Some(folder),
            files: Vec::new(),
            contents,
        })
    }

    pub fn from_gguf(source: Source) -> Result<Self> {
        if !is_adapter(&source.metadata) || source.metadata.optional("adapter.type") != Ok(Some("lora".to_owned())) {
            return Err(Error::file(
                &source.path,
                "not a LoRA adapter: its general.type is not adapter, or its adapter.type not lora",
            ));
        }
        let files = source
            .files
            .iter()
            .cloned()
            .zip(source.shards.iter().map(|shard| shard.len() as u64))
            .collect();
        Ok(Self {
            path: source.path.clone(),
            strength: 1.0,
            folder: None,
            files,
            contents: Contents::Gguf(Box::new(source)),
        })
    }

    /// The model that it was trained on: a path or a Hub name.
    pub fn base(&self) -> Result<PathBuf> {
        let named = if let Contents::Peft(peft) = &self.contents {
            peft.config.base.as_ref()
        } else {
            None
        };
        let missing = || {
            let message = diagnostic!["it does not name its base model; give ", Setting::BaseModel];
            Error::refused(Refusal::NeedsBaseModel, &self.path, message)
        };
        let (name, revision) = named.ok_or_else(missing)?;
        // A relative path meant the folder that training ran in, which often holds the adapter's.
        let beside = [PathBuf::new(), self.path.clone(), self.path.join("..")].map(|folder| folder.join(name));
        let with_revision = || {
            revision
                .as_ref()
                .map_or(name.clone(), |revision| format!("{name}@{revision}"))
                .into()
        };
        Ok(beside
            .into_iter()
            .find(|path| path.exists())
            .unwrap_or_else(with_revision))
    }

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
        let hyperparameters = Hyperparameters::with_vocabulary(&model.metadata, 1).in_file(&model.path)?;
        let mut edits = match &self.contents {
            Contents::Peft(peft) => {
                let (edits, ignored) = peft.edits(&hyperparameters)?;
                if !ignored.is_empty() {
                    progress.note(&format!(
                        "{}: left out, as in PEFT, since {CONFIG} does not call for them: {}",
                        self.path.display(),
                        text::some_of(&ignored)
                    ));
                }
                edits
            }
            Contents::Gguf(adapter) => gguf::edits(adapter, hyperparameters.family.name)?,
        };
        if edits.is_empty() {
            return Err(Error::file(&self.path, "the adapter has no weights for the text model"));
        }
        if self.strength == 0.0 {
            return Ok(());
        }
        let (shared, own) = match model.tensor(OUTPUT) {
            Some(_) => (Vec::new(), edits),
            None => (through_tie(&mut edits), edits),
        };
        shared.into_iter().try_for_each(|edit| self.edit(model, edit))?;
        if model.tensor(OUTPUT).is_none() && own.iter().any(|edit| [EMBEDDING, OUTPUT].contains(&&*edit.name)) {
            model.was_untied = true;
            let embedding = model.tensor(EMBEDDING).cloned();
            embedding.into_iter().for_each(|embedding| {
                model.insert(Tensor {
                    name: OUTPUT.into(),
                    ..embedding
                })
            });
        }
        own.into_iter().try_for_each(|edit| self.edit(model, edit))
    }

    fn edit(
        &self,
        model: &mut Source,
        Edit {
            name,
            expert,
            mut change,
            ..
        }: Edit,
    ) -> Result<()> {
        let misfit = |problem: String| {
            Error::file(
                &self.path,
                format!("{problem}; it was made for another model than {}", model.path.display()),
            )
        };
        let mut tensor = match (model.tensor(&name), &change) {
            (Some(tensor), _) => tensor.clone(),
            // A bias that the base does not have is one of zeros.
            (None, Change::Add(LowRank { right, .. })) if name.ends_with(".bias") => Tensor::from_values(
                &name,
                &[right.row_len()],
                &vec![0.0; right.row_len()],
                right.file.clone(),
            ),
            (None, _) => return Err(misfit(format!("it changes {name}, which is not there"))),
        };
        tensor.check_readable()?;
        if let Change::Replace(new) = &change
            && new.row_len() == tensor.row_len()
            && new.row_count() != tensor.row_count()
            && [EMBEDDING, OUTPUT].contains(&&*name)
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
                ..new.clone()
            };
            change = Change::Resize;
        }
        let rows = match expert {
            Some(expert) => {
                expert.saturating_mul(tensor.matrix_rows())
                    ..expert.saturating_add(1).saturating_mul(tensor.matrix_rows())
            }
            None => 0..tensor.row_count(),
        };
        let shape = [tensor.row_len(), rows.len()];
        if rows.is_empty() || rows.end > tensor.row_count() || !change.fits(shape) {
            return Err(misfit(format!(
                "its change to {name} does not fit that tensor's shape, {:?}",
                tensor.shape
            )));
        }
        if let Change::AddAndScaleColumns(update, lengths) = &mut change {
            *lengths = column_gains(&tensor, update, lengths);
        }
        tensor.patches.push(Arc::new(Patch {
            rows,
            change,
            strength: self.strength,
        }));
        model.insert(tensor);
        Ok(())
    }
}

/// Takes the edits out that change a tied embedding and output matrix as one, and aims them at the embedding.
fn through_tie(edits: &mut Vec<Edit>) -> Vec<Edit> {
    let mut shared =
        Vec::from_iter(edits.extract_if(.., |edit| edit.keeps_tie && [EMBEDDING, OUTPUT].contains(&&*edit.name)));
    // An adapter may list the same change under both names.
    let kinds = Vec::from_iter(
        shared
            .iter()
            .filter(|edit| edit.name == EMBEDDING)
            .map(|edit| matches!(edit.change, Change::Replace(_))),
    );
    shared.retain(|edit| edit.name == EMBEDDING || !kinds.contains(&matches!(edit.change, Change::Replace(_))));
    shared.iter_mut().for_each(|edit| edit.name = EMBEDDING.into());
    shared
}

/// What gives the columns of `tensor` plus `update` the `lengths`.
fn column_gains(tensor: &Tensor, update: &LowRank, lengths: &[f32]) -> Vec<f32> {
    let mut squares = vec![0.0f64; lengths.len()];
    for rows in tensor.runs_of_rows() {
        let mut values = tensor.values(rows.clone());
        update.add(rows.clone(), 1.0, &mut values);
        tensor.release(rows);
        for row in values.chunks_exact(lengths.len()) {
            squares
                .iter_mut()
                .zip(row)
                .for_each(|(sum, x)| *sum += f64::from(x * x));
        }
    }
    lengths
        .iter()
        .zip(squares)
        .map(|(length, square)| length / (square.sqrt() as f32).max(1e-30))
        .collect()
}

impl Source {
    /// Puts `tensor` in the place of the one of its name, or where such a tensor belongs.
    fn insert(&mut self, mut tensor: Tensor) {
        if let Some(&position) = self.positions.get(&tensor.name) {
            self.tensors[position] = tensor;
            return;
        }
        let position = self
            .tensors
            .iter()
            .position(|other| file_order(&other.name) > file_order(&tensor.name));
        let position = position.unwrap_or(self.tensors.len());
        tensor.shard = self
            .tensors
            .get(position)
            .or(self.tensors.last())
            .map_or(0, |neighbour| neighbour.shard);
        self.tensors.insert(position, tensor);
        self.positions = self.tensors.iter().map(|tensor| tensor.name.clone()).zip(0..).collect();
    }
}
