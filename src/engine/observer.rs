//! The hook by which other jobs follow a forward pass, so that none of them repeats a layer's steps.

use super::norm::Norm;
use crate::ops::{Linear, Rows};

/// Sees the input of a layer's matrices just before they multiply it, and may replace it. Routers, and the small
/// matrices that mix in a layer's own embedding, are not shown.
pub(crate) trait Observer {
    /// `input` has a row for each token that reaches the matrices, which for an expert may be none.
    fn see(&mut self, site: &Site, input: &mut Rows);

    /// If not, the pass is spared the work of showing each expert its own input.
    fn is_watching(&self) -> bool {
        true
    }
}

/// Running a model needs no observer.
impl Observer for () {
    fn see(&mut self, _site: &Site, _input: &mut Rows) {}

    fn is_watching(&self) -> bool {
        false
    }
}

/// The matrices that share one input, and their place in the layer.
pub(crate) struct Site<'a> {
    pub matrices: &'a [&'a Linear],
    pub producer: Producer<'a>,
    pub role: Role<'a>,
    /// Of all tokens, before the current step adds to it.
    pub residual: &'a Rows,
}

/// The weights that scale an input channel by channel, and scale nothing else.
#[derive(Clone, Copy)]
pub(crate) enum Producer<'a> {
    None,
    Norm(&'a Norm),
    /// Each row of `matrix` gives a channel. Each run of `head_dim` channels appears `repeats` times.
    Rows {
        matrix: &'a Linear,
        head_dim: usize,
        repeats: usize,
    },
}

#[derive(Clone, Copy)]
pub(crate) enum Role<'a> {
    /// The input is the residual, normalised.
    ReadsResidual,
    /// The result joins the residual: `directly` if it is added as it is, and nothing else is.
    JoinsResidual { directly: bool },
    /// The matrices are an expert's, and the input's tokens gave it these weights.
    InExpert { weights: &'a [f32] },
}
