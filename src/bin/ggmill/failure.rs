//! Describes why a command failed, in the program's words.

use ggmill::text::printable;

use crate::terminal;

/// Holds the message that follows `error:`. The library's errors become one with their options spelled as flags.
#[derive(Debug)]
pub(super) struct Failure(pub String);

pub(super) type Result<T, E = Failure> = std::result::Result<T, E>;

impl From<&ggmill::Error> for Failure {
    fn from(error: &ggmill::Error) -> Self {
        let mut message = error.message().with_flags();
        if let ggmill::Error::NoChatTemplate { .. } = error {
            message += "; `ggmill run --raw` continues a text without one";
        }
        Self(message)
    }
}

impl From<ggmill::Error> for Failure {
    fn from(error: ggmill::Error) -> Self {
        Self::from(&error)
    }
}

impl Failure {
    /// Prints the message to standard error.
    pub fn report(&self) {
        terminal::print_stderr(&format!("error: {}", printable(&self.0)));
    }
}
