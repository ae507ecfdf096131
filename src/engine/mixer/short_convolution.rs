//! A convolution over a few tokens, with a gate before it and one after it.

use super::{Batch, Mixer};
use crate::engine::observer::Producer;
use crate::engine::tensor_loader::TensorLoader;
use crate::ops::{self, Linear, Pool, Rows};

pub(super) struct ShortConvolution {
    layer: usize,
    /// For the gate before, the gate after, and the signal.
    readers: [Linear; 3],
    taps: Rows,
    output: Linear,
}

fn let_through(pool: &Pool, signal: &mut Rows, gates: &Rows) {
    signal.update(pool, |token, row| {
        row.iter_mut().zip(gates.row(token)).for_each(|(x, gate)| *x *= gate)
    });
}

impl ShortConvolution {
    pub fn load(find: &TensorLoader, layer: usize) -> Self {
        Self {
            layer,
            readers: find.equal_parts("shortconv.in_proj", 0),
            taps: find.taps("shortconv.conv"),
            output: find.matrix("shortconv.out_proj", 0),
        }
    }
}

impl Mixer for ShortConvolution {
    fn readers(&self) -> Vec<&Linear> {
        self.readers.iter().collect()
    }

    fn absorb(&self, pool: &Pool, input: &Rows, batch: &mut Batch) -> Rows {
        let [before, after, mut signal] = Linear::apply_all(&self.readers, pool, input);
        let [last_inputs, _] = batch.continuations(self.layer);
        let_through(pool, &mut signal, &before);
        let mut result = ops::convolve(pool, &signal, &self.taps, last_inputs);
        let_through(pool, &mut result, &after);
        result
    }

    fn producer(&self) -> Producer<'_> {
        Producer::Rows {
            matrix: &self.readers[1],
            head_dim: 1,
            repeats: 1,
        }
    }

    fn output(&self) -> &Linear {
        &self.output
    }
}
