//! How values appear in the JSON of a report.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::Serializer;

/// A path as a string. Serde's own form fails for a name that is not UTF-8, which must not cost a finished job its report.
pub(crate) fn path<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

/// A path as a string, or null.
pub(crate) fn optional_path<S: Serializer>(found: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
    match found {
        Some(found) => path(found, serializer),
        None => serializer.serialize_none(),
    }
}

/// A value as the string that it displays as, such as `Q4_0`.
pub(crate) fn displayed<S: Serializer>(value: &impl Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}
