//! A loaded model, with its tokenizer and its threads.

use std::path::PathBuf;

use ggmill_kernels::Isa;

use super::{Model, Session};
use crate::common::error::{Error, InFile, Result};
use crate::ops::Pool;
use crate::source::Source;
use crate::sys::mapped;
use crate::tokenizer::Tokenizer;

/// All that conversations with one model share.
pub(crate) struct Engine {
    pub model: Model,
    pub tokenizer: Tokenizer,
    pub pool: Pool,
    files: Vec<PathBuf>,
}

impl Engine {
    pub fn new(source: &Source) -> Result<Self> {
        let model = Model::load(source)?;
        let tokenizer = Tokenizer::new(&source.metadata).in_file(&source.path)?;
        Ok(Self {
            model,
            tokenizer,
            pool: Pool::like_rayon(),
            files: source.files.clone(),
        })
    }

    /// A new conversation. As in llama.cpp, a context of 0 is the model's own.
    pub fn session(&self, context: Option<usize>) -> Result<Session> {
        let hyperparameters = &self.model.hyperparameters;
        Session::new(hyperparameters, hyperparameters.context_for(context))
    }

    /// For an engine that lives long: reads the model's files once, so that a later `touch` is not taken for a change.
    pub fn remember_files(&self) {
        mapped::remember_contents(&self.files);
    }

    /// A reply counts only if no other program has written into the model's files.
    pub fn check_files(&self) -> Result<()> {
        mapped::check_unchanged(&self.files)
    }

    pub(super) fn check_finite(&self, logits: &[f32]) -> Result<()> {
        match Isa::best().largest_magnitude(logits).is_finite() {
            true => Ok(()),
            false => Err(Error::not_finite(&self.model.path)),
        }
    }
}
