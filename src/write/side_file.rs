//! Adds a checksum to side files, which are the Markdown tables and SVG plots that validation writes beside a model.
//!
//! The overwrite check uses it to tell a file that is still as ggmill wrote it, and may be replaced silently, from one
//! that someone has edited. The checksum is a last line with the SHA-256 of all text before it, written as a comment
//! that is valid in both Markdown and SVG.

use std::path::Path;

use sha2::{Digest, Sha256};

use crate::common::text;

/// The start of the line that holds the checksum.
const CHECKSUM_PREFIX: &str = "<!-- ggmill replaces this file unless it has been edited: ";
/// No table or plot comes near this size, so a larger file need not be read.
const MAX_FILE_BYTES: u64 = 16 << 20;

/// Returns `text` followed by the line with its checksum.
pub(super) fn with_checksum(text: &str) -> String {
    let text = text.trim_end();
    let checksum = hex::encode(Sha256::digest(text));
    format!("{text}\n\n{CHECKSUM_PREFIX}{checksum} -->\n")
}

/// Returns whether the file ends with a checksum that matches its text. CRLF line ends do not count as an edit, since
/// Git may convert them.
pub(super) fn is_unedited(path: &Path) -> bool {
    if !path.metadata().is_ok_and(|file| file.len() <= MAX_FILE_BYTES) {
        return false;
    }
    let Ok(contents) = text::read(path) else {
        return false;
    };
    let Some((text, _)) = contents.rsplit_once(CHECKSUM_PREFIX) else {
        return false;
    };
    with_checksum(text) == contents
}
