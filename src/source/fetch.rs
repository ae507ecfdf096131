//! Downloads the weights of a source on the Hub that was opened with only its headers.
//!
//! A job first checks its options and outputs against the headers, and calls one of these methods only when it is about
//! to read weights. So a mistake is reported before gigabytes are downloaded.

use std::borrow::Cow;

use super::{Needs, Source, SourceOptions, open};
use crate::common::error::Result;
use crate::common::progress::Progress;

impl Source {
    /// Opens the source again so that it has what `needs` asks for, or borrows it if it has that already.
    fn reopened(&self, needs: Needs, progress: &dyn Progress) -> Result<Cow<'_, Self>> {
        if self.has_weights || self.options.needs == needs {
            return Ok(Cow::Borrowed(self));
        }
        let options = SourceOptions {
            needs,
            ..self.options.clone()
        };
        // The notes about the model were reported when it was first opened, so this time they are discarded.
        let source = open::open(&self.path, &options, progress, &())?;
        Ok(Cow::Owned(Self { options, ..source }))
    }

    /// Returns this source with all its weights, which are downloaded now if they are not there yet.
    pub(crate) fn with_weights(&self, progress: &dyn Progress) -> Result<Cow<'_, Self>> {
        self.reopened(Needs::Weights, progress)
    }

    /// Returns this source with the weights of its adapters. Their base model may still have only its headers.
    pub(crate) fn with_adapter_weights(&self, progress: &dyn Progress) -> Result<Cow<'_, Self>> {
        self.reopened(Needs::Adapter, progress)
    }
}
