//! Reads text, and words quantities and untrusted text, as the reports and the `ggmill` program do.

pub use crate::common::escape::{markdown_text, printable};
pub use crate::common::text::{count, duration, size};
pub use crate::evaluate::texts::{read_prompt, read_text};
