//! The [`Error`] type that every fallible call of the library returns, and the traits that build one.
//!
//! A *job* is one library call that does the work of a command, such as quantizing or validating a model. Low-level
//! code, such as a parser, does not know which file it is reading, so it reports a problem as a `String` or a
//! [`Problem`]. The caller that knows the path adds it with [`InFile::in_file`], or with [`IoContext::io_context`] for
//! an I/O error.

use std::io;
use std::path::{Path, PathBuf};

use super::diagnostic::{Diagnostic, diagnostic};
use super::setting::Setting;
use super::text::size;

/// The reason why a job failed. The message names the file, the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system failed an operation on a file.
    #[error("{}: cannot {action}: {source}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file or folder that was operated on.
        path: PathBuf,
        /// The operation that failed, such as "read".
        action: &'static str,
        /// The error that the operating system reported.
        source: io::Error,
    },
    /// A file is damaged, or cannot be used for the job.
    #[error("{}: {problem}", path.display())]
    #[non_exhaustive]
    File {
        /// The file or folder that has the problem.
        path: PathBuf,
        /// A description of what is wrong with the file.
        problem: String,
    },
    /// The job was refused as it was requested, but a change to one of the [options](Error::options) that the message
    /// names would let it run.
    #[error("{}", self.message())]
    #[non_exhaustive]
    Refused {
        /// The reason for the refusal, in a form that a caller can match on.
        reason: Refusal,
        /// The file or folder that the reason is about, if there is one.
        path: Option<PathBuf>,
        /// The explanation for the user, including the remedy.
        message: Diagnostic,
    },
    /// An output would replace a file that is not an earlier output of the same job. Nothing was written.
    #[error("{}", self.message())]
    #[non_exhaustive]
    WouldReplace {
        /// The existing file that would be replaced.
        path: PathBuf,
        /// A description of what that file holds, such as "another model (Smol, Q8_0, 138.10 MiB)".
        holds: String,
    },
    /// The disk has no room for an output. Nothing was written.
    #[error("{}: it needs {}, but the disk has {} free", path.display(), size(*needed), size(*free))]
    #[non_exhaustive]
    DiskFull {
        /// The output file that does not fit.
        path: PathBuf,
        /// The size of the output, in bytes.
        needed: u64,
        /// The free space on the output's disk, in bytes.
        free: u64,
    },
    /// The job would take more memory than is available, so it did not start.
    #[error("{}", self.message())]
    #[non_exhaustive]
    OutOfMemory {
        /// A description of what needs the memory, which names any option that sets its size.
        what: Diagnostic,
        /// The memory that is needed, in bytes.
        needed: u64,
        /// The memory that is available, in bytes.
        available: u64,
    },
    /// No mix of tensor types makes the output as small as the target size.
    #[error("{}: no mix of types meets the target; the smallest possible takes {smallest}", path.display())]
    #[non_exhaustive]
    TargetTooSmall {
        /// The model that was to be quantized.
        path: PathBuf,
        /// The size of the smallest file that can be made from the model, in bytes.
        smallest_bytes: u64,
        /// The smallest target that can be met, as text, in the same unit as the target that was requested.
        smallest: String,
    },
    /// A prompt has more tokens than the context holds.
    #[error("{}", self.message())]
    #[non_exhaustive]
    ContextFull {
        /// The number of tokens in the prompt.
        needed: usize,
        /// The context length, in tokens.
        context: usize,
    },
    /// The job needs a chat template, and the model has none.
    #[error("{}: it has no chat template", path.display())]
    #[non_exhaustive]
    NoChatTemplate {
        /// The model that lacks a template.
        path: PathBuf,
    },
    /// A server cannot open its port, for example because another program is using it.
    #[error("cannot listen on {host}, port {port}: {source}")]
    #[non_exhaustive]
    CannotListen {
        /// The address or host name that the server was to listen on.
        host: String,
        /// The port that the server was to listen on.
        port: u16,
        /// The error that the operating system reported.
        source: io::Error,
    },
    /// The request cannot be met, for a reason that is not about any one file. The string explains why.
    #[error("{0}")]
    Request(String),
    /// The caller cancelled the job through its [`Progress`](crate::Progress).
    #[error("the job was cancelled")]
    Cancelled,
}

/// The reasons for [`Error::Refused`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refusal {
    /// The source is quantized already, and quantizing it again loses quality.
    AlreadyQuantized,
    /// The type has too few bits to be used without an importance matrix or calibration.
    NeedsImportance,
    /// A ternary type was asked for, but the weights are not ternary.
    NotTernary,
    /// A tensor's rows do not divide into the blocks of its type, and the options forbid a fallback type.
    TypeSubstituted,
    /// The options contradict each other, or one of them does not apply to this model.
    InvalidOptions,
    /// The text is too short for the chunks that it is to be cut into.
    TextTooShort,
    /// A plain text has the chat template's turn markers, which may be meant as control tokens or as text.
    AmbiguousText,
    /// An edit would break the tokenizer or the chat template.
    BreaksTokenizer,
    /// The shards of a model seem to come from two different files.
    MixedShards,
    /// The source is a LoRA adapter, and its base model is not known or cannot be opened.
    NeedsBaseModel,
    /// A folder holds both weights and an adapter, and it is not known whether the adapter is merged into them.
    MaybeMerged,
    /// Calibration rescaled the model's channels, so adapters do not fit it.
    Rescaled,
    /// GGUF would give plain English other token ids than the checkpoint's own tokenizer does.
    TokenizerMismatch,
    /// The checkpoint's pre-tokenizer is not one that ggmill knows.
    UnknownPreTokenizer,
    /// The checkpoint has added tokens with no row in its embedding.
    ExtraTokens,
    /// The file is repacked with interleaved rows, in a way that this model cannot be run from.
    Repacked,
}

/// The result of a library call, whose error is an [`Error`] unless another type is given.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Returns the message that [`Display`](std::fmt::Display) gives, in a form that lets the caller name each option
    /// in its own way.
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

    /// Returns the options that would get past this error, or that caused it.
    pub fn options(&self) -> Vec<Setting> {
        self.message().options().collect()
    }

    /// Makes an [`Error::Refused`] that is about the file at `path`.
    pub(crate) fn refused(reason: Refusal, path: &Path, message: Diagnostic) -> Self {
        Self::Refused {
            reason,
            path: Some(path.to_owned()),
            message,
        }
    }

    /// Makes the error for options that contradict each other, or that do not apply to the model.
    pub(crate) fn invalid_options(message: Diagnostic) -> Self {
        Self::Refused {
            reason: Refusal::InvalidOptions,
            path: None,
            message,
        }
    }

    /// Makes the error for a model whose forward pass gave NaN or infinity.
    pub(crate) fn not_finite(model: &Path) -> Self {
        Self::file(
            model,
            "the model's output is NaN or infinite; `ggmill check` looks for the cause",
        )
    }

    /// Makes an [`Error::File`], which says that the file at `path` is damaged or unusable.
    pub(crate) fn file(path: &Path, problem: impl Into<String>) -> Self {
        Self::File {
            path: path.to_owned(),
            problem: problem.into(),
        }
    }
}

/// Turns a problem that low-level code described without knowing the file into an [`Error`] that names the file.
pub(crate) trait InFile<T> {
    fn in_file(self, path: &Path) -> Result<T>;
}

impl<T> InFile<T> for Result<T, String> {
    fn in_file(self, path: &Path) -> Result<T> {
        self.map_err(|problem| Error::file(path, problem))
    }
}

/// The error of low-level code that does not know the file's path, and that must tell a bad file from a refusal that an
/// option can override. [`InFile::in_file`] turns it into an [`Error`].
#[derive(Debug)]
pub(crate) enum Problem {
    /// The file is damaged or unusable. This becomes an [`Error::File`].
    Fault(String),
    /// An option would get past the problem. This becomes an [`Error::Refused`].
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

/// Turns an I/O error into an [`Error::Io`] that names the file and the operation.
pub(crate) trait IoContext<T> {
    /// `action` completes the message "PATH: cannot ...", so it is a verb, such as "read".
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
