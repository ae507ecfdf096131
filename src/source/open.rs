//! From a name to a [`Source`]: finds its files, merges adapters into it, and fetches what is missing.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::adapter::{self, Adapter};
use super::checkpoint::{self, roles, vocabulary};
use super::folder::Folder;
use super::hub::{self, Hub};
use super::{Needs, Source, SourceOptions, Tensor, shards};
use crate::arch::{Config, Hyperparameters};
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, InFile, Refusal, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::common::text;
use crate::gguf::Metadata;
use crate::sys::bytes::Bytes;

/// An adapter's base may be another adapter, but not for ever.
const MAX_BASES: usize = 8;

enum Place<'a> {
    Folder(Folder<'a>),
    /// A GGUF, which lies in the folder if it is from the Hub.
    File(PathBuf, Option<Folder<'a>>),
}

/// A model whose adapters and vocabulary are still to come.
struct Draft<'a> {
    source: Source,
    /// Of a checkpoint.
    files: Option<(Folder<'a>, Config)>,
    adapters: Vec<Adapter<'a>>,
}

/// Holds notes back, since a model may be opened a second time once its weights are there.
#[derive(Default)]
struct HeldNotes(Mutex<Vec<String>>);

impl Progress for HeldNotes {
    fn note(&self, message: &str) {
        if let Ok(mut notes) = self.0.lock() {
            notes.push(message.into());
        }
    }
}

/// Opens a model, and finds all that can be wrong with its settings, vocabulary and headers before any weight is
/// fetched. Downloads report to `downloads`, and remarks on the model go to `notes`.
pub(super) fn open(
    path: &Path,
    options: &SourceOptions,
    downloads: &dyn Progress,
    notes: &dyn Progress,
) -> Result<Source> {
    let hub = Hub::new(downloads);
    let held = HeldNotes::default();
    let mut opener = Opener {
        options,
        hub: &hub,
        progress: &held,
    };
    let mut source = opener.open(path);
    if source.is_ok() && options.needs == Needs::Weights && hub.complete(None)? {
        opener.progress = notes;
        return opener.open(path);
    }
    for note in held.0.into_inner().unwrap_or_default() {
        notes.note(&note);
    }
    if let Ok(source) = &mut source {
        source.has_weights = !hub.has_previews();
    }
    source
}

struct Opener<'a> {
    options: &'a SourceOptions,
    hub: &'a Hub<'a>,
    progress: &'a dyn Progress,
}

impl<'a> Opener<'a> {
    fn locate(&self, path: &Path) -> Result<Place<'a>> {
        if path.is_dir() {
            return Ok(Place::Folder(Folder::new(path.into(), path, None, self.progress)));
        }
        let Some(name) = hub::Name::in_path(path) else {
            let is_weights = path.extension().is_some_and(|extension| extension == "safetensors");
            if is_weights && path.is_file() {
                return Err(Error::file(
                    path,
                    "not a GGUF file; for a checkpoint or an adapter, give the folder that holds it",
                ));
            }
            return Ok(Place::File(path.into(), None));
        };
        let folder = self.hub.folder(&name, path)?;
        Ok(match name.file_in(&folder)? {
            Some(file) => Place::File(folder.path(&file), Some(folder)),
            None => Place::Folder(folder),
        })
    }

    fn gguf(path: &Path, folder: Option<&Folder>, given: &Path) -> Result<Source> {
        let map = |file: &Path| match folder {
            Some(folder) => folder.map(&file.strip_prefix(&folder.root).unwrap_or(file).to_string_lossy()),
            None => Bytes::map(file),
        };
        Ok(Source {
            path: given.into(),
            ..shards::open_by(path, &map)?
        })
    }

    fn adapter(&self, path: &Path) -> Result<Adapter<'a>> {
        let read = || match self.locate(path)? {
            Place::Folder(folder) => Adapter::from_folder(folder, Vec::new()),
            Place::File(file, folder) => Adapter::from_gguf(Self::gguf(&file, folder.as_ref(), path)?),
        };
        let adapter = read()?;
        let own_name = hub::Name::in_path(path).filter(|_| self.options.needs == Needs::Adapter);
        if own_name.is_some() && self.hub.complete(own_name.as_ref())? {
            read()
        } else {
            Ok(adapter)
        }
    }

    /// `base_model` is the caller's choice of a base, which counts only for the model that the caller named.
    fn draft(&self, path: &Path, base_model: Option<&Path>, depth: usize) -> Result<Draft<'a>> {
        let folder = match self.locate(path)? {
            Place::Folder(folder) => folder,
            Place::File(file, folder) => {
                let source = Self::gguf(&file, folder.as_ref(), path)?;
                if let Some(base) = base_model.filter(|_| adapter::is_adapter(&source.metadata)) {
                    let mut draft = self.draft(base, None, depth + 1)?;
                    draft.adapters.push(self.adapter(path)?);
                    return Ok(draft);
                }
                return Ok(Draft {
                    source,
                    files: None,
                    adapters: Vec::new(),
                });
            }
        };
        let is_own_base = base_model.is_some_and(|base| is_same_place(base, path));
        let has_other_base = base_model.is_some() && !is_own_base;
        if folder.has(adapter::CONFIG) && (has_other_base || !checkpoint::is_whole(&folder)) {
            let adapter = self.adapter(path)?;
            let base = base_model.map_or_else(|| adapter.base(), |base| Ok(base.into()))?;
            if depth == MAX_BASES {
                let message = diagnostic![
                    "its chain of base models has no end; name one with ",
                    Setting::BaseModel
                ];
                return Err(Error::refused(Refusal::NeedsBaseModel, path, message));
            }
            let mut draft = match self.draft(&base, None, depth + 1) {
                Err(Error::Cancelled) => return Err(Error::Cancelled),
                Err(error) if base_model.is_none() && !base.exists() => {
                    let message = diagnostic![
                        "its base, ",
                        error.message(),
                        "; ",
                        Setting::BaseModel,
                        " names another"
                    ];
                    return Err(Error::refused(Refusal::NeedsBaseModel, path, message));
                }
                draft => draft?,
            };
            draft
                .source
                .metadata
                .replace("general.name", checkpoint::name_from_path(path));
            draft.adapters.push(adapter);
            return Ok(draft);
        }
        self.checkpoint(path, folder, is_own_base)
    }

    /// A folder with weights of its own, and any adapter that lies among or beside them.
    fn checkpoint(&self, path: &Path, folder: Folder<'a>, is_own_base: bool) -> Result<Draft<'a>> {
        let (source, config, unmerged) = checkpoint::read(&folder, self.progress)?;
        let has_adapter = folder.has(adapter::CONFIG);
        let is_applied_later = self.options.adapters.iter().any(|(own, _)| is_same_place(own, path));
        let is_left_out = self.options.already_merged || is_applied_later;
        // Merged weights look like any others, and may have been saved over the very base that the adapter names.
        if has_adapter && unmerged.is_empty() && !is_own_base && !is_left_out {
            let message = diagnostic![
                "it holds both weights and an adapter, and nothing shows whether the adapter is in those weights; ",
                "if it is, give ",
                Setting::AlreadyMerged,
                "; if they are its base, give this folder as the source and as ",
                Setting::BaseModel,
                " too"
            ];
            return Err(Error::refused(Refusal::MaybeMerged, path, message));
        }
        if self.options.already_merged && (is_own_base || !unmerged.is_empty()) {
            let message = diagnostic![
                "its weights are the base of its adapter, so ",
                Setting::AlreadyMerged,
                " does not apply"
            ];
            return Err(Error::refused(Refusal::InvalidOptions, path, message));
        }
        let mut adapters = Vec::new();
        if (has_adapter && is_own_base) || !unmerged.is_empty() {
            let Place::Folder(again) = self.locate(path)? else {
                unreachable!("it was a folder just now")
            };
            adapters.push(Adapter::from_folder(again, unmerged)?);
        }
        Ok(Draft {
            source,
            files: Some((folder, config)),
            adapters,
        })
    }

    fn open(&self, path: &Path) -> Result<Source> {
        let Draft {
            mut source,
            files,
            mut adapters,
        } = self.draft(path, self.options.base_model.as_deref(), 0)?;
        if self.options.base_model.is_some() && adapters.is_empty() {
            let message = diagnostic!["it is not an adapter, so ", Setting::BaseModel, " does not apply"];
            return Err(Error::refused(Refusal::InvalidOptions, path, message));
        }
        for (path, strength) in &self.options.adapters {
            adapters.push(Adapter {
                strength: *strength,
                ..self.adapter(path)?
            });
        }
        if files.is_none() && adapters.is_empty() {
            return Ok(source);
        }
        source.refuse_adapter()?;

        let rows_before = embedding_rows(&source.tensors).in_file(&source.path)?;
        for adapter in &adapters {
            adapter.apply(&mut source, self.progress)?;
            if self.options.needs != Needs::Adapter {
                self.progress.note(&format!(
                    "merging the adapter {} into {}",
                    adapter.path.display(),
                    source.path.display()
                ));
            }
        }
        let rows = embedding_rows(&source.tensors).in_file(&source.path)?;

        // A trainer saves the tokenizer that it used beside the adapter.
        let mut folders = Vec::from_iter(adapters.iter().rev().filter_map(|adapter| adapter.folder.as_ref()));
        folders.extend(files.as_ref().map(|(folder, _)| folder));
        let of_gguf;
        let config = match &files {
            Some((_, config)) => config,
            None => {
                of_gguf = roles::as_config(&source.metadata);
                &of_gguf
            }
        };
        let tokenizer_files = vocabulary::Files {
            folders: &folders,
            config,
        };
        if files.is_some() || rows != rows_before || tokenizer_files.has_vocabulary() {
            source.tokenizer_differences = vocabulary::write(
                &tokenizer_files,
                rows,
                self.options,
                &mut source.metadata,
                self.progress,
            )?;
        } else {
            vocabulary::amend(&tokenizer_files, &mut source.metadata, self.progress)?;
        }
        check_tensors(&source.metadata, &source.tensors).in_file(path)?;

        let used = folders.iter().flat_map(|folder| folder.used());
        for (file, bytes) in used.chain(adapters.iter().flat_map(|adapter| adapter.files.clone())) {
            if !source.files.contains(&file) {
                source.files.push(file);
                source.file_bytes += bytes;
            }
        }
        Ok(Source {
            path: path.into(),
            ..source
        })
    }
}

/// Whether two paths or Hub names stand for one folder.
fn is_same_place(a: &Path, b: &Path) -> bool {
    a == b || matches!((a.canonicalize(), b.canonicalize()), (Ok(a), Ok(b)) if a == b)
}

fn embedding_rows(tensors: &[Tensor]) -> Result<usize, String> {
    let embedding = tensors.iter().find(|tensor| tensor.name == "token_embd.weight");
    embedding
        .map(Tensor::row_count)
        .ok_or_else(|| "the token embedding is missing".into())
}

fn check_tensors(metadata: &Metadata, tensors: &[Tensor]) -> Result<(), String> {
    let shapes = tensors.iter().map(|tensor| (&*tensor.name, &*tensor.shape));
    match &Hyperparameters::read(metadata)?.tensor_faults(shapes)[..] {
        [] => Ok(()),
        faults => Err(text::some_of(faults)),
    }
}
