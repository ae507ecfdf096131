//! Conversations, the templates that turn them into prompts, and the thoughts and tool calls in a reply.

#[cfg(feature = "server")]
pub(crate) mod calls;
pub(crate) mod formats;
#[cfg(feature = "server")]
pub(crate) mod grammar;
mod instrument;
mod markers;
mod message;
mod python;
mod sandbox;
#[cfg(feature = "server")]
pub(crate) mod schema_limits;
mod source;
mod template;
#[cfg(test)]
mod tests;
pub(crate) mod thought;

pub(crate) use markers::piece_of_reply;
pub(crate) use message::Message;
pub use source::TemplateSource;
pub(crate) use template::ChatTemplate;
