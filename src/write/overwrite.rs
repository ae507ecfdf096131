//! The one rule for every file that a job writes.
//!
//! A job replaces its own earlier output without a question, since pipelines run the same command again after more
//! training. Any other file is replaced only with the caller's consent, since a typing error or a shell's `*` easily
//! makes an output of a file that was meant to be kept. A few files are never replaced: the job's inputs, a checkpoint's
//! weights, and the unquantized form of the model that is being read.
//!
//! A job checks all its outputs before it starts any work. They are checked again when they get their names, in case
//! another file has come in the meantime.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::plan::Plan;
use super::writer::StagedFiles;
use super::{earlier, side_file, swapped};
use crate::common::error::{Error, Result};
use crate::common::progress::Progress;
use crate::sys::atomic::{self, PendingFile};
use crate::sys::rename_log::{FileState, file_state};

/// What a job writes, which decides what counts as its earlier output.
#[derive(Clone, Copy)]
pub(crate) enum OutputKind<'a> {
    /// A model or an adapter. An earlier one has the same kind, architecture, name, shapes, and file type or target.
    Model(&'a Plan),
    /// A copy of a model with other metadata. An earlier one has the same tensors, to the last byte.
    EditedCopy(&'a Plan),
    /// A model that failed its gate, under a name that the user did not choose. An earlier one also has the same keys.
    RejectedModel(&'a Plan),
    /// An importance matrix. The function recognises an earlier one.
    Imatrix(&'a dyn Fn(&Path) -> bool),
    /// A table or a plot. An earlier one is any that is still as ggmill wrote it.
    SideFile,
}

impl OutputKind<'_> {
    fn is_earlier_output(self, paths: &[PathBuf]) -> bool {
        match self {
            Self::Model(plan) => earlier::is_of_same_job(plan, paths),
            Self::EditedCopy(plan) => earlier::has_same_tensors(plan, paths),
            Self::RejectedModel(plan) => earlier::is_of_same_job(plan, paths) && earlier::has_same_keys(plan, paths),
            Self::Imatrix(recognises) => recognises(&paths[0]),
            Self::SideFile => side_file::is_unedited(&paths[0]),
        }
    }

    /// Refuses what no consent can make right.
    fn refuse_precious(self, path: &Path) -> Result<()> {
        let is_safetensors = path
            .extension()
            .is_some_and(|ending| ending.eq_ignore_ascii_case("safetensors"));
        let mut holds_weights = is_safetensors || path.ends_with("pytorch_model.bin");
        match self {
            Self::Model(plan) | Self::EditedCopy(plan) | Self::RejectedModel(plan) => swapped::check(plan, path)?,
            Self::Imatrix(_) | Self::SideFile => holds_weights |= earlier::holds_model(path),
        }
        if holds_weights {
            let problem =
                "it holds a model's weights, and the output is another kind of file; if it is to go, remove it first";
            return Err(Error::file(path, problem));
        }
        Ok(())
    }
}

/// Applies the rule to the outputs of one job. Files get their names only through it.
pub(crate) struct OverwriteGuard<'a> {
    inputs: Vec<PathBuf>,
    overwrite: bool,
    progress: &'a dyn Progress,
    /// The existing files that may go, each in the state in which it was judged.
    approved: HashMap<PathBuf, FileState>,
    /// What each file holds that goes by consent, so that the user can be told once it is gone.
    consented: HashMap<PathBuf, String>,
}

impl<'a> OverwriteGuard<'a> {
    /// `inputs` are all the files that the job reads. With `overwrite`, the caller has consented beforehand.
    pub fn new(inputs: &[PathBuf], overwrite: bool, progress: &'a dyn Progress) -> Self {
        Self {
            inputs: inputs.to_vec(),
            overwrite,
            progress,
            approved: HashMap::new(),
            consented: HashMap::new(),
        }
    }

    /// Checks that one output can be written, and may be. `paths` is its file, or all its shards.
    pub fn check(&mut self, kind: OutputKind, paths: &[PathBuf]) -> Result<()> {
        atomic::finish_interrupted(&paths[0]);
        for path in paths {
            atomic::check_target(path, &self.inputs)?;
        }
        // Only trying tells whether a folder takes new files, whatever its permissions say.
        drop(PendingFile::create(&paths[0])?);

        let mut at_stake = Vec::new();
        for path in paths {
            // An empty file, as `mktemp` leaves, holds nothing that could be lost.
            if let Some(state @ (1.., _)) = file_state(path) {
                at_stake.push((path.clone(), state));
            }
        }
        let Some((first, _)) = at_stake.first() else {
            return Ok(());
        };
        kind.refuse_precious(first)?;
        if at_stake
            .iter()
            .all(|(path, state)| self.approved.get(path) == Some(state))
        {
            return Ok(());
        }
        if !kind.is_earlier_output(paths) {
            let holds = match kind {
                OutputKind::SideFile => "text that ggmill did not write, or that has been edited since".into(),
                _ => earlier::describe(first),
            };
            if !self.overwrite && !self.progress.may_replace(first, &holds) {
                return Err(Error::WouldReplace {
                    path: first.clone(),
                    holds,
                });
            }
            self.consented.insert(first.clone(), holds);
        }
        self.approved.extend(at_stake);
        Ok(())
    }

    /// Gives whole files their names.
    pub fn commit(&mut self, kind: OutputKind, files: StagedFiles) -> Result<()> {
        self.check(kind, &files.paths)?;
        PendingFile::commit(files.pending)?;
        for path in &files.paths {
            if let Some(holds) = self.consented.remove(path) {
                self.progress
                    .note(&format!("replaced {}, which held {holds}", path.display()));
            }
        }
        Ok(())
    }

    /// Checks, writes and names the GGUF of `plan`. `stage` is what the progress calls the work.
    pub fn write(&mut self, kind: OutputKind, plan: &Plan, path: &Path, stage: &str) -> Result<()> {
        self.check(kind, &plan.paths(path)?)?;
        self.commit(kind, plan.stage(path, stage, self.progress)?)
    }

    /// Writes a Markdown or SVG file, with the mark by which a later run knows it. Returns its size.
    pub fn write_side_file(&mut self, path: &Path, text: &str) -> Result<u64> {
        let text = side_file::sealed(text);
        self.commit(OutputKind::SideFile, StagedFiles::with_contents(path, text.as_bytes())?)?;
        Ok(text.len() as u64)
    }
}
