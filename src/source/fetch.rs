//! Fetches the weights of a source that was opened with only its headers, so that a job can check everything else first.

use std::borrow::Cow;

use super::{Needs, Source, SourceOptions, open};
use crate::common::error::Result;
use crate::common::progress::Progress;

impl Source {
    fn reopened(&self, needs: Needs, progress: &dyn Progress) -> Result<Cow<'_, Self>> {
        if self.has_weights || self.options.needs == needs {
            return Ok(Cow::Borrowed(self));
        }
        let options = SourceOptions {
            needs,
            ..self.options.clone()
        };
        // The notes on the model were given when it was first opened.
        let source = open::open(&self.path, &options, progress, &())?;
        Ok(Cow::Owned(Self { options, ..source }))
    }

    /// This source with all its weights, which are downloaded now if they are not there yet.
    pub(crate) fn with_weights(&self, progress: &dyn Progress) -> Result<Cow<'_, Self>> {
        self.reopened(Needs::Weights, progress)
    }

    /// This source with the weights of its adapters, but perhaps only the headers of their base.
    pub(crate) fn with_adapter_weights(&self, progress: &dyn Progress) -> Result<Cow<'_, Self>> {
        self.reopened(Needs::Adapter, progress)
    }
}
