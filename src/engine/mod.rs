//! Runs models: weights that are shared, sessions that each own their state, and the one forward pass of all families.

mod adapted;
mod feed_forward;
mod finder;
mod footprint;
mod forward;
mod layer;
mod mixer;
mod model;
mod norm;
mod observer;
mod odds;
mod paged;
mod reply;
mod router;
mod sampler;
#[cfg(feature = "server")]
pub(crate) mod scheduler;
mod session;
mod shared;
mod stops;
#[cfg(test)]
mod tests;
pub(crate) mod writer;

pub(crate) use footprint::Usage;
pub(crate) use forward::{Pass, Sequence, Step};
pub(crate) use layer::Layer;
pub(crate) use model::Model;
pub(crate) use norm::Norm;
pub(crate) use observer::{Observer, Producer, Role, Site};
pub(crate) use odds::Odds;
pub(crate) use paged::Paged;
pub(crate) use reply::{Conversation, Reply};
pub(crate) use sampler::{BANNED, Sampler, Sampling};
pub(crate) use session::Session;
pub(crate) use shared::Engine;

/// The most tokens of a lasting session in one pass. More would not be faster, and would need larger buffers.
pub(crate) const BATCH: usize = 256;
