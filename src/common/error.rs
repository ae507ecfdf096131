//! The one error type, and the helpers that attach a file's name to a problem.

use std::io;
use std::path::{Path, PathBuf};

use super::diagnostic::{Diagnostic, diagnostic};
use super::setting::Setting;
use super::text::size;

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
    /// The job will not go on as it was asked to, but would with one of the [options](Error::options) that this names.
    #[error("{}", self.message())]
    #[non_exhaustive]
    Refused {
        /// Why the job stopped.
        reason: Refusal,
        /// The file or folder that the reason is about, if there is one.
        path: Option<PathBuf>,
        /// The reason in words, with the way out.
        message: Diagnostic,
    },
    /// An output would replace a file that is not an earlier output of the same job. Nothing was written.
    #[error("{}", self.message())]
    #[non_exhaustive]
    WouldReplace {
        /// The file that is in the way.
        path: PathBuf,
        /// What it holds, such as "another model (Smol, Q8_0, 138.10 MiB)".
        holds: String,
    },
    /// The disk has no room for an output. Nothing was written.
    #[error("{}: it needs {}, but the disk has {} free", path.display(), size(*needed), size(*free))]
    #[non_exhaustive]
    DiskFull {
        /// The output.
        path: PathBuf,
        /// Its size, in bytes.
        needed: u64,
        /// The bytes that are free on its disk.
        free: u64,
    },
    /// The job would take more memory than is available, so it did not start.
    #[error("{}", self.message())]
    #[non_exhaustive]
    OutOfMemory {
        /// What would take the memory, with any option that sets its size.
        what: Diagnostic,
        /// The bytes that it would take.
        needed: u64,
        /// The bytes that are available.
        available: u64,
    },
    /// No mix of types makes a file as small as its target.
    #[error("{}: no mix of types meets the target; the smallest possible takes {smallest}", path.display())]
    #[non_exhaustive]
    TargetTooSmall {
        /// The model.
        path: PathBuf,
        /// The size of the smallest file that can be made of it, in bytes.
        smallest_bytes: u64,
        /// The smallest target that can be met, in words and in the unit of the one that was given.
        smallest: String,
    },
    /// A prompt has more tokens than the context holds.
    #[error("{}", self.message())]
    #[non_exhaustive]
    ContextFull {
        /// The tokens in the prompt.
        needed: usize,
        /// The tokens that the context holds.
        context: usize,
    },
    /// The job needs a chat template, and the model has none.
    #[error("{}: it has no chat template", path.display())]
    #[non_exhaustive]
    NoChatTemplate {
        /// The model.
        path: PathBuf,
    },
    /// A server cannot open its port, as when another program has it.
    #[error("cannot listen on {host}, port {port}: {source}")]
    #[non_exhaustive]
    CannotListen {
        /// The address or name that was asked for.
        host: String,
        /// The port that was asked for.
        port: u16,
        /// The system's reason.
        source: io::Error,
    },
    /// The request cannot be met, through no fault of one file.
    #[error("{0}")]
    Request(String),
    /// The job's [`Progress`](crate::Progress) asked for its end.
    #[error("the job was cancelled")]
    Cancelled,
}

/// The reasons for [`Error::Refused`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refusal {
    /// The source is quantized already, and rounding it again loses quality.
    AlreadyQuantized,
    /// The type has too few bits to be used without an importance matrix or calibration.
    NeedsImportance,
    /// A ternary type was asked for, but the weights are not ternary.
    NotTernary,
    /// A tensor's rows do not divide into the blocks of its type, and no other type may stand in.
    TypeSubstituted,
    /// The options contradict each other, or one of them does not apply to this model.
    InvalidOptions,
    /// The text is too short for the chunks that it is to be cut into.
    TextTooShort,
    /// An edit would break the tokenizer or the chat template.
    BreaksTokenizer,
    /// The shards of a model seem to come from two different files.
    MixedShards,
    /// The source is an adapter, and the model that it is for is not known or cannot be opened.
    NeedsBaseModel,
    /// A folder holds both weights and an adapter, which may or may not be merged into them.
    MaybeMerged,
    /// Calibration rescaled the model's channels, so adapters do not fit it.
    Rescaled,
    /// GGUF would give plain English other token ids than the checkpoint's own tokenizer does.
    TokenizerMismatch,
    /// The checkpoint's pre-tokenizer is not one that ggmill knows.
    UnknownPreTokenizer,
    /// The checkpoint has added tokens with no row in its embedding.
    ExtraTokens,
    /// The file is repacked in a way that this model cannot be run from.
    Repacked,
}

/// The result of a job.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// The same words as [`Display`](std::fmt::Display) gives, in a form that lets the caller spell each option.
    pub fn message(&self) -> Diagnostic {
        match self {
            Self::Refused {
                path: Some(path),
                message,
                ..
            } => diagnostic![format!("{}: ", path.display()), message.clone()],
            Self::Refused { message, .. } => message.clone(),
            Self::WouldReplace { path, holds } => diagnostic![
                format!(
                    "{}: it holds {holds}, so it stays as it was, and nothing was written; ",
                    path.display()
                ),
                "choose another name, or give ",
                Setting::Overwrite,
                " to replace it"
            ],
            Self::OutOfMemory {
                what,
                needed,
                available,
            } => diagnostic![
                what.clone(),
                format!(
                    " needs {} of memory, but {} is available",
                    size(*needed),
                    size(*available)
                )
            ],
            Self::ContextFull { needed, context } => diagnostic![
                format!("the context is full: the prompt has {needed} tokens, and the context holds {context}; "),
                "raise it with ",
                Setting::Context
            ],
            other => other.to_string().into(),
        }
    }

    /// The options that would get past this error, or that caused it.
    pub fn options(&self) -> Vec<Setting> {
        self.message().options().collect()
    }

    /// A refusal that is about the file at `path`.
    pub(crate) fn refused(reason: Refusal, path: &Path, message: Diagnostic) -> Self {
        Self::Refused {
            reason,
            path: Some(path.to_owned()),
            message,
        }
    }

    pub(crate) fn invalid_options(message: Diagnostic) -> Self {
        Self::Refused {
            reason: Refusal::InvalidOptions,
            path: None,
            message,
        }
    }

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

/// A problem from a layer that does not know the file, where some problems have an option that gets past them.
#[derive(Debug)]
pub(crate) enum Problem {
    /// It becomes an [`Error::File`].
    Fault(String),
    /// It becomes an [`Error::Refused`].
    Refused(Refusal, Diagnostic),
}

impl From<String> for Problem {
    fn from(problem: String) -> Self {
        Self::Fault(problem)
    }
}

impl<T> InFile<T> for Result<T, Problem> {
    fn in_file(self, path: &Path) -> Result<T> {
        self.map_err(|problem| match problem {
            Problem::Fault(problem) => Error::file(path, problem),
            Problem::Refused(reason, message) => Error::refused(reason, path, message),
        })
    }
}

/// Says which operation on which file the system refused.
pub(crate) trait IoContext<T> {
    fn io_context(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn io_context(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|source| Error::Io {
            path: path.to_owned(),
            action,
            source: source.into(),
        })
    }
}
