//! A gated delta net: a short convolution, then the delta rule, then a gated norm for each head.

use ggmill_kernels::Isa;

use super::{Batch, Mixer};
use crate::arch;
use crate::engine::norm::Norm;
use crate::engine::tensor_loader::TensorLoader;
use crate::ops::{self, DeltaInputs, Gate, Linear, Pool, Rows};

pub(super) struct DeltaNet {
    layer: usize,
    shape: arch::DeltaNet,
    /// For the convolution's channels, the output's gate, the steps and the strengths.
    readers: [Linear; 4],
    taps: Rows,
    /// For each value head: what is added to its step, and the logarithm of its decay over a step of 1.
    step_biases: Vec<f32>,
    decay_rates: Vec<f32>,
    norm: Norm,
    output: Linear,
}

/// `ln(1 + eᶻ)`, in a form that does not overflow.
fn softplus(z: f32) -> f32 {
    z.max(0.0) + (-z.abs()).exp().ln_1p()
}

impl DeltaNet {
    pub fn load(find: &TensorLoader, shape: arch::DeltaNet, layer: usize) -> Self {
        Self {
            layer,
            shape,
            readers: ["attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta"].map(|stem| find.matrix(stem, 0)),
            taps: find.taps("ssm_conv1d"),
            step_biases: find.vector("ssm_dt.bias"),
            decay_rates: find.vector("ssm_a"),
            norm: find.norm("ssm_norm"),
            output: find.matrix("ssm_out", 0),
        }
    }
}

impl Mixer for DeltaNet {
    fn readers(&self) -> Vec<&Linear> {
        self.readers.iter().collect()
    }

    fn absorb(&self, pool: &Pool, input: &Rows, batch: &mut Batch) -> Rows {
        let isa = Isa::best();
        let [projected, mut gates, mut decays, mut strengths] = Linear::apply_all(&self.readers, pool, input);
        let [last_inputs, matrices] = batch.continuations(self.layer);
        let mut channels = ops::convolve(pool, &projected, &self.taps, last_inputs);
        drop(projected);
        let ones = vec![1.0; channels.width()];
        channels.update(pool, |_, row| isa.gate(Gate::SILU, row, &ones));

        decays.update(pool, |_, steps| {
            for ((step, bias), rate) in steps.iter_mut().zip(&self.step_biases).zip(&self.decay_rates) {
                *step = (rate * softplus(*step + bias)).exp();
            }
        });
        strengths.iter_mut().for_each(|z| *z = ops::sigmoid(*z));
        let inputs = DeltaInputs {
            net: self.shape,
            channels: &channels,
            decays: &decays,
            strengths: &strengths,
            epsilon: self.norm.epsilon,
        };
        let mut heads = ops::delta_rule(pool, &inputs, matrices);
        self.norm.apply_to_rows(pool, &mut heads);
        gates.update(pool, |token, row| isa.gate(Gate::SILU, row, heads.row(token)));
        gates
    }

    fn output(&self) -> &Linear {
        &self.output
    }
}
