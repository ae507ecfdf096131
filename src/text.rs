//! Reads text, and words quantities and untrusted text, as the reports and the `ggmill` program do.

use std::path::Path;

use crate::common::error::Result;
pub use crate::common::escape::{markdown_text, printable};
use crate::common::text;
pub use crate::common::text::{count, duration, size};

/// Reads a UTF-8 file, or standard input for `-`. A byte-order mark is dropped, and CRLF becomes a plain line end.
pub fn read_text(path: &Path) -> Result<String> {
    if path == "-" {
        text::read_from(std::io::stdin(), Path::new("standard input"))
    } else {
        text::read(path)
    }
}

/// Reads a file as [`read_text`] does, but without its last line end, as llama.cpp reads a prompt.
pub fn read_prompt(path: &Path) -> Result<String> {
    let mut text = read_text(path)?;
    if text.ends_with('\n') {
        text.pop();
    }
    Ok(text)
}
