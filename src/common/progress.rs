//! The callbacks through which a long-running library call (a *job*) reports progress, gives warnings and is cancelled.
//!
//! The library itself never prints. The `ggmill` program implements [`Progress`] with progress bars and messages.

use std::path::Path;

use super::diagnostic::Diagnostic;
use super::error::{Error, Result};

/// The unit in which the progress of a stage is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unit {
    /// The stage counts the bytes of a file.
    Bytes,
    /// The stage counts equal pieces of work, such as chunks of text or layers.
    Steps,
}

/// Receives a job's progress, possibly from several threads at once. A job is a sequence of stages, each of which calls
/// [`begin`](Self::begin), [`advance`](Self::advance) and [`end`](Self::end). Pass `&()` to ignore it all.
pub trait Progress: Sync {
    /// Called when a stage of `total` units begins.
    fn begin(&self, _stage: &str, _total: u64, _unit: Unit) {}
    /// Called when the current stage has done `amount` more units.
    fn advance(&self, _amount: u64) {}
    /// Called when the current stage is over.
    fn end(&self) {}
    /// Called with a message that the user should see, though it does not stop the job.
    fn note(&self, _message: &str) {}
    /// Called with a note that mentions options. By default it goes to [`Self::note`], with the library's names for
    /// them.
    fn advise(&self, message: &Diagnostic) {
        self.note(&message.to_string());
    }
    /// Called before any work is done, if an output would replace a file that is not an earlier output of the same job.
    /// `holds` describes that file. Unless this returns true, the job ends with [`Error::WouldReplace`].
    fn may_replace(&self, _path: &Path, _holds: &str) -> bool {
        false
    }
    /// Called with a line that says how far a long job has come, for a caller that keeps a log instead of showing each
    /// step.
    fn milestone(&self, _message: &str) {}
    /// Called after each step. Once it returns true, the job ends with [`Error::Cancelled`], and leaves any older
    /// output as it was.
    fn is_cancelled(&self) -> bool {
        false
    }
}

impl dyn Progress + '_ {
    /// Reports `amount` more units of progress, and returns [`Error::Cancelled`] if the caller has cancelled the job.
    pub(crate) fn step(&self, amount: u64) -> Result<()> {
        self.advance(amount);
        if self.is_cancelled() {
            Err(Error::Cancelled)
        } else {
            Ok(())
        }
    }
}

/// Ignores all progress, never cancels, and never agrees to replace a file.
impl Progress for () {}
