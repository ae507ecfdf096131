//! The small things that every other module uses: the error type, progress reporting, messages that name options, and
//! helpers for text, JSON and ranges. This is the lowest layer, and imports from no other module of ggmill.

pub(crate) mod diagnostic;
pub(crate) mod error;
pub(crate) mod escape;
pub(crate) mod json;
pub(crate) mod progress;
pub(crate) mod ranges;
pub(crate) mod setting;
pub(crate) mod text;
