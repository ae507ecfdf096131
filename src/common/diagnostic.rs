//! Error messages and notes that mention options, such as "raise it with `-c`".
//!
//! The library does not know whether its caller spells an option as a command-line flag, a Python keyword or a struct
//! field. So a [`Diagnostic`] keeps each option as a [`Setting`], apart from the text around it, until the message is
//! shown.

use std::fmt;

use super::setting::Setting;

/// One piece of a [`Diagnostic`]: either literal text, or an option whose name is filled in later.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Text(String),
    Option(Setting),
}

/// A message for the user that may mention options. [`Display`](fmt::Display) gives each option the library's name for
/// it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Diagnostic(Vec<Part>);

impl Diagnostic {
    /// Renders the message, with `spell` supplying the name of each option.
    pub fn spelled(&self, spell: impl Fn(Setting) -> String) -> String {
        let mut text = String::new();
        for part in &self.0 {
            match part {
                Part::Text(words) => text += words,
                Part::Option(setting) => text += &spell(*setting),
            }
        }
        text
    }

    /// Renders the message, with each option named by its flag in the `ggmill` program.
    pub fn with_flags(&self) -> String {
        self.spelled(|setting| setting.flag().into())
    }

    /// Iterates over the options that the message mentions, in order.
    pub fn options(&self) -> impl Iterator<Item = Setting> {
        self.0.iter().filter_map(|part| match part {
            Part::Text(_) => None,
            Part::Option(setting) => Some(*setting),
        })
    }

    /// Concatenates messages, with nothing between them. The `diagnostic!` macro expands to this.
    pub(crate) fn join(pieces: Vec<Self>) -> Self {
        Self(pieces.into_iter().flat_map(|piece| piece.0).collect())
    }
}

/// Concatenates strings, [`Setting`]s and other messages into a [`Diagnostic`], as in
/// `diagnostic!["raise it with ", Setting::Context]`.
macro_rules! diagnostic {
    ($($piece:expr),* $(,)?) => {
        $crate::common::diagnostic::Diagnostic::join(vec![$($crate::common::diagnostic::Diagnostic::from($piece)),*])
    };
}
pub(crate) use diagnostic;

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.spelled(|setting| setting.to_string()))
    }
}

/// Serializes the message as a string in which options are named by the program's flags, so that a report's JSON is the
/// same whoever asks for it.
impl serde::Serialize for Diagnostic {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.with_flags())
    }
}

impl From<String> for Diagnostic {
    fn from(text: String) -> Self {
        Self(vec![Part::Text(text)])
    }
}

impl From<&String> for Diagnostic {
    fn from(text: &String) -> Self {
        text.clone().into()
    }
}

impl From<&str> for Diagnostic {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<Setting> for Diagnostic {
    fn from(setting: Setting) -> Self {
        Self(vec![Part::Option(setting)])
    }
}
