//! Conversations, and the templates that turn them into prompts.

mod json;
mod python;
mod sandbox;
mod template;
#[cfg(test)]
mod tests;
mod thought;

pub(crate) use template::{ChatTemplate, Message};
