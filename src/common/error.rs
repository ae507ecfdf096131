//! The one error type, and the helpers that attach a file's name to a problem.

use std::io;
use std::path::{Path, PathBuf};

/// Why a job failed. The message names the file, the cause and, where there is one, the way out.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The system refused an operation on a file.
    #[error("{}: cannot {action}: {source}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What was tried, such as "read".
        action: &'static str,
        /// The system's reason.
        source: io::Error,
    },
    /// A file is damaged, or cannot be used for the job.
    #[error("{}: {problem}", path.display())]
    #[non_exhaustive]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// The request cannot be met, through no fault of one file.
    #[error("{0}")]
    Request(String),
    /// The job's [`Progress`](crate::Progress) asked for its end.
    #[error("the job was cancelled")]
    Cancelled,
}

/// The result of a job.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn not_finite(model: &Path) -> Self {
        Self::file(
            model,
            "the model's output is NaN or infinite; `ggmill check` looks for the cause",
        )
    }

    pub(crate) fn file(path: &Path, problem: impl Into<String>) -> Self {
        Self::File {
            path: path.to_owned(),
            problem: problem.into(),
        }
    }
}

/// Lower layers describe a problem in words; the layer that knows the file adds its name.
pub(crate) trait InFile<T> {
    fn in_file(self, path: &Path) -> Result<T>;
}

impl<T> InFile<T> for Result<T, String> {
    fn in_file(self, path: &Path) -> Result<T> {
        self.map_err(|problem| Error::file(path, problem))
    }
}

/// Says which operation on which file the system refused.
pub(crate) trait Doing<T> {
    fn doing(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|source| Error::Io {
            path: path.to_owned(),
            action,
            source: source.into(),
        })
    }
}
