//! A model that runs: its weights, the key-value cache, and the one forward pass of all families.

mod cache;
mod feed_forward;
mod forward;
#[cfg(test)]
mod tests;
mod weights;

pub(crate) use cache::{BATCH, Cache};
pub(crate) use feed_forward::Routing;
pub(crate) use forward::{Batch, Sequence};
pub(crate) use weights::{FeedForward, LayerWeights, Model};
