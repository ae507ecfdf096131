//! Plans the projector that converting or quantizing a multimodal checkpoint writes beside the text model.

use std::path::{Path, PathBuf};

use super::report::OutputReport;
use super::{FileType, Recipe, conversion};
use crate::common::error::Result;
use crate::common::progress::Progress;
use crate::source::Source;
use crate::write::{OutputKind, OverwriteGuard, StagedFiles};

/// The file of a projector that is yet to be written.
pub(super) struct ProjectorOutput {
    source: Source,
    recipe: Recipe,
    path: PathBuf,
}

/// Returns the type of the projector for a text model of `model_type`, where `None` stands for a mix that fits a size.
///
/// A projector is small beside its model, and loses much more than the model does below 8 bits. So it is never coarser
/// than Q8_0, and a tower that was quantized in its checkpoint is not rounded again.
pub(super) fn file_type_for(projector: &Source, model_type: Option<FileType>) -> FileType {
    match model_type {
        Some(float_type @ (FileType::F32 | FileType::F16 | FileType::BF16)) => float_type,
        _ if projector.tensors.iter().any(|tensor| tensor.quantized_as().is_some()) => FileType::F16,
        Some(FileType::COPY) => FileType::F16,
        _ => FileType::Q8_0,
    }
}

impl ProjectorOutput {
    /// Plans the projector of `model`, if it has one, beside the output `model_path`.
    ///
    /// The file takes its name from that output, without any ending that names the output's `target`. So all types of one
    /// model share a projector, and two models in one folder do not.
    pub fn new(model: &Source, model_type: Option<FileType>, model_path: &Path, target: &str) -> Result<Option<Self>> {
        let Some(source) = model.projector() else {
            return Ok(None);
        };
        let file_type = file_type_for(&source, model_type);
        let file_name = model_path.file_name().unwrap_or_default().to_string_lossy();
        let mut name = without_ending(&file_name, ".gguf");
        for separator in ['-', '.', '_'] {
            name = without_ending(name, &format!("{separator}{target}"));
        }
        Ok(Some(Self {
            recipe: conversion(&source, Some(file_type), /* force */ false)?,
            path: model_path.with_file_name(format!("{}{name}-{file_type}.gguf", source.file_name_prefix())),
            source,
        }))
    }

    /// Fails if the file may not be written.
    pub fn check(&self, guard: &mut OverwriteGuard) -> Result<()> {
        guard.check(OutputKind::Model(&self.recipe.plan), std::slice::from_ref(&self.path))
    }

    /// Writes the file under a temporary name.
    pub fn stage(&self, progress: &dyn Progress) -> Result<StagedFiles> {
        self.recipe.plan.stage(&self.path, "Converting the projector", progress)
    }

    /// Gives the `staged` file its name.
    pub fn commit(&self, staged: StagedFiles, guard: &mut OverwriteGuard) -> Result<()> {
        guard.commit(OutputKind::Model(&self.recipe.plan), staged)
    }

    pub fn report(&self) -> Result<Box<OutputReport>> {
        Ok(Box::new(OutputReport::new(&self.source, &self.recipe, &self.path)?))
    }
}

/// Removes `ending` from `name`, in upper or lower case.
fn without_ending<'a>(name: &'a str, ending: &str) -> &'a str {
    match name.split_at_checked(name.len().saturating_sub(ending.len())) {
        Some((start, end)) if end.eq_ignore_ascii_case(ending) => start,
        _ => name,
    }
}
