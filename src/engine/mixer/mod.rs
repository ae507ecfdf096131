//! The part of a layer that mixes tokens, and the state that it keeps in each session.

mod attention;
mod batch;
mod delta_net;
mod short_convolution;
mod state;

use super::observer::Producer;
use super::tensor_loader::TensorLoader;
use crate::arch::{self, Hyperparameters};
use crate::ops::{Linear, Pool, Rows};
pub(super) use batch::{Batch, Span};
pub(super) use state::{Capacity, State};

/// A mixer works in two halves, so that tokens whose results nobody wants can drop out between them.
pub(super) trait Mixer: Send + Sync {
    /// The matrices that read the input.
    fn readers(&self) -> Vec<&Linear>;

    /// Takes the tokens into their sessions' states. Returns what [`Mixer::emit`] needs of each.
    fn absorb(&self, pool: &Pool, input: &Rows, batch: &mut Batch) -> Rows;

    /// What the output matrix reads.
    fn emit(&self, _pool: &Pool, _input: Rows, absorbed: Rows, _batch: &Batch) -> Rows {
        absorbed
    }

    /// The weights that scale the channels of that result.
    fn producer(&self) -> Producer<'_> {
        Producer::None
    }

    fn output(&self) -> &Linear;
}

/// The mixer of layer `index`.
pub(super) fn load(find: &TensorLoader, hyperparameters: &Hyperparameters, index: usize) -> Box<dyn Mixer> {
    match hyperparameters.layers[index].mixer {
        arch::Mixer::Attention(shape) => Box::new(attention::Attention::load(find, hyperparameters, shape, index)),
        arch::Mixer::DeltaNet(shape) => Box::new(delta_net::DeltaNet::load(find, shape, index)),
        arch::Mixer::Convolution { .. } => Box::new(short_convolution::ShortConvolution::load(find, index)),
    }
}
