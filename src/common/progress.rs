//! How a job tells its caller what it is doing. The library itself never prints.

use std::path::Path;

use super::diagnostic::Diagnostic;
use super::error::{Error, Result};

/// What the steps of a stage count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unit {
    /// Bytes of a file.
    Bytes,
    /// Equal pieces of work, such as chunks of text or layers.
    Steps,
}

/// Receives a job's progress, possibly from several threads. `&()` ignores it all.
pub trait Progress: Sync {
    /// A stage of `total` units begins.
    fn begin(&self, _stage: &str, _total: u64, _unit: Unit) {}
    /// The current stage has done `amount` more units.
    fn advance(&self, _amount: u64) {}
    /// The current stage is over.
    fn end(&self) {}
    /// Something that the user should know, though it does not stop the job.
    fn note(&self, _message: &str) {}
    /// A note that names options. By default it goes to [`Self::note`], with the library's names for them.
    fn advise(&self, message: &Diagnostic) {
        self.note(&message.to_string());
    }
    /// Asked before any work, if an output would replace a file that is not an earlier output of the same job. `holds`
    /// describes that file. Unless the answer is true, the job ends with [`Error::WouldReplace`].
    fn may_replace(&self, _path: &Path, _holds: &str) -> bool {
        false
    }
    /// How far a long job has come, for a caller that keeps a log instead of showing each step.
    fn milestone(&self, _message: &str) {}
    /// Asked after each step. Once it is true, the job ends with [`Error::Cancelled`], and leaves any older output as it was.
    fn is_cancelled(&self) -> bool {
        false
    }
}

impl dyn Progress + '_ {
    /// Advances, and ends the job if it is cancelled.
    pub(crate) fn step(&self, amount: u64) -> Result<()> {
        self.advance(amount);
        if self.is_cancelled() {
            Err(Error::Cancelled)
        } else {
            Ok(())
        }
    }
}

impl Progress for () {}
