//! Marks the tables and plots that ggmill writes, so that a later run can tell whether anyone has edited them.
//!
//! The mark is a last line with the SHA-256 of all text before it. It is a comment in both Markdown and SVG.

use std::path::Path;

use sha2::{Digest, Sha256};

use crate::common::text;

const MARK: &str = "<!-- ggmill replaces this file unless it has been edited: ";
/// No table or plot comes near this size, so a larger file need not be read.
const MAX_BYTES: u64 = 16 << 20;

/// `text` with the mark after it.
pub(super) fn sealed(text: &str) -> String {
    let text = text.trim_end();
    format!("{text}\n\n{MARK}{} -->\n", hex::encode(Sha256::digest(text)))
}

/// Whether the file is as ggmill wrote it. Line ends do not count, since Git may convert them.
pub(super) fn is_unedited(path: &Path) -> bool {
    if !path.metadata().is_ok_and(|file| file.len() <= MAX_BYTES) {
        return false;
    }
    let contents = text::read(path).unwrap_or_default();
    contents
        .rsplit_once(MARK)
        .is_some_and(|(text, _)| sealed(text) == contents)
}
