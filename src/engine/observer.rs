//! A hook on the inputs of a model's linear layers, much like a forward pre-hook in PyTorch.
//!
//! The importance matrix and calibration follow the forward pass through it, so that neither has to repeat a layer's
//! steps. With each input, the pass describes where in the layer it is.
//!
//! A channel is one element of a token's activation vector, and so one column of the matrix that reads it.

use super::norm::Norm;
use crate::ops::{Linear, Rows};

/// Sees the input of weight matrices just before they multiply it, and may change it. MoE routers, and the small
/// matrices of per-layer embeddings, are not shown.
pub(crate) trait Observer {
    /// Is called with the input of `site.matrices`, as `[tokens, columns]`. It has a row for each token that reaches
    /// those matrices, and for an expert there may be none.
    fn observe(&mut self, site: &Site, input: &mut Rows);

    /// Tells whether [`Self::observe`] does anything. If not, the pass is spared the work of giving each expert its own
    /// copy of the input.
    fn is_active(&self) -> bool {
        true
    }
}

/// The observer that does nothing, which plain inference uses.
pub(crate) struct NoObserver;

impl Observer for NoObserver {
    fn observe(&mut self, _site: &Site, _input: &mut Rows) {}

    fn is_active(&self) -> bool {
        false
    }
}

/// A point in the forward pass at which an [`Observer`] is called.
pub(crate) struct Site<'a> {
    /// The matrices that are about to multiply the same input, such as Q, K and V.
    pub matrices: &'a [&'a Linear],
    pub producer: Producer<'a>,
    pub role: Role<'a>,
    /// The residual stream of all tokens in the batch, before the current step adds to it. `[tokens, model width]`
    pub residual: &'a Rows,
}

/// The earlier weights that scale a site's input channel by channel, and affect nothing else.
///
/// Calibration may multiply a column of the site's matrices by a factor, and fold the inverse into these weights, which
/// leaves the model's function as it was.
#[derive(Clone, Copy)]
pub(crate) enum Producer<'a> {
    /// There are no such weights, so the input cannot be rescaled.
    None,
    /// Each element of this norm's weight scales one channel.
    Norm(&'a Norm),
    /// Each row of `matrix` scales one channel. With grouped-query attention, each head of `head_dim` rows appears
    /// `repeats` times in succession in the input; elsewhere both numbers are 1.
    Rows {
        matrix: &'a Linear,
        head_dim: usize,
        repeats: usize,
    },
}

/// How a site's matrices relate to the residual stream.
#[derive(Clone, Copy)]
pub(crate) enum Role<'a> {
    /// The input is the residual stream after a norm.
    ReadsResidual,
    /// The output is added to the residual stream. `directly` says that it is added as it is, with no norm or scale,
    /// and that this step adds nothing else.
    JoinsResidual { directly: bool },
    /// The matrices belong to an expert. `weights` has the router's weight for each row of the input.
    InExpert { weights: &'a [f32] },
}
