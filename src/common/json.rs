//! Serializers for the fields of reports, for use with `#[serde(serialize_with = "...")]`. They decide how paths and
//! types appear in the output of `--json`.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::Serializer;

/// Serializes a path as a string, replacing any bytes that are not UTF-8. Serde's own serializer fails on such a path,
/// which would leave a finished job without its report.
pub(crate) fn path<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

/// Serializes a path as [`path()`] does, and `None` as null.
pub(crate) fn optional_path<S: Serializer>(value: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
    match value {
        Some(value) => path(value, serializer),
        None => serializer.serialize_none(),
    }
}

/// Serializes a value as the string that its `Display` gives, such as `Q4_0`.
pub(crate) fn displayed<S: Serializer>(value: &impl Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}
