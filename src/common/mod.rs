//! What every other module uses: errors, progress, and the wording of messages.

pub(crate) mod diagnostic;
pub(crate) mod error;
pub(crate) mod escape;
pub(crate) mod json;
pub(crate) mod progress;
pub(crate) mod ranges;
pub(crate) mod setting;
pub(crate) mod text;
