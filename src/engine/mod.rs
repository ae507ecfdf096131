//! Runs models: weights that are shared, sessions that each own their state, and the one forward pass of all families.

pub(crate) mod decoder;
mod feed_forward;
mod footprint;
mod forward;
mod instance;
mod layer;
mod logprobs;
mod lora;
mod mixer;
mod model;
mod norm;
mod observer;
mod reply;
mod router;
mod sampler;
#[cfg(feature = "server")]
pub(crate) mod scheduler;
mod session;
mod stops;
mod streamed;
mod tensor_loader;
#[cfg(test)]
mod tests;

pub(crate) use footprint::RunSettings;
pub(crate) use forward::{Pass, SequenceInput, Step};
pub(crate) use instance::Engine;
pub(crate) use layer::Layer;
pub(crate) use logprobs::Logprobs;
pub(crate) use model::Model;
pub(crate) use norm::Norm;
pub(crate) use observer::{Observer, Producer, Role, Site};
pub(crate) use reply::{Conversation, Reply};
pub(crate) use sampler::{BANNED, Sampler, Sampling};
pub(crate) use session::Session;
pub(crate) use streamed::StreamedModel;

/// The most tokens of a lasting session in one pass. More would not be faster, and would need larger buffers.
pub(crate) const BATCH: usize = 256;
