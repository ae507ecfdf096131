//! Messages that name options. The library does not know how its caller spells an option (as a flag, a keyword or a
//! field), so a message keeps each one apart from the text around it until it is shown.

use std::fmt;

use super::setting::Setting;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Text(String),
    Option(Setting),
}

/// Words for a person, in which some are the names of options. [`Display`](fmt::Display) gives the library's names.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Diagnostic(Vec<Part>);

impl Diagnostic {
    /// The text, with each option named as `spell` names it.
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

    /// The text, with each option under the name of the `ggmill` program's flag.
    pub fn with_flags(&self) -> String {
        self.spelled(|setting| setting.flag().into())
    }

    /// The options that it names, in order.
    pub fn options(&self) -> impl Iterator<Item = Setting> {
        self.0.iter().filter_map(|part| match part {
            Part::Text(_) => None,
            Part::Option(setting) => Some(*setting),
        })
    }

    pub(crate) fn join(pieces: Vec<Self>) -> Self {
        Self(pieces.into_iter().flat_map(|piece| piece.0).collect())
    }
}

/// Joins strings, settings and other messages into a [`Diagnostic`].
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

/// A report's JSON is the same whoever asks for it, so there an option always goes by the program's flag.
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
