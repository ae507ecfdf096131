//! Conversations, and the templates that turn them into prompts.

mod python;
mod sandbox;
mod template;
#[cfg(test)]
mod tests;

pub(crate) use template::{ChatTemplate, Message};
