//! Logits as probabilities.

use ggmill_kernels::Isa;

/// The softmax of a row of logits, short of its last division.
pub(crate) struct Softmax {
    /// Probabilities, times `mass`.
    pub odds: Vec<f32>,
    pub mass: f64,
    /// The greatest logit.
    pub top: f32,
    /// A logit less this is a log-probability.
    pub offset: f32,
}

impl Softmax {
    pub fn of(logits: &[f32]) -> Self {
        let isa = Isa::best();
        let mut odds = logits.to_vec();
        let top = isa.max(logits, f32::MIN);
        // Sums of f32 are kept short, so that they lose nothing that shows.
        let parts = odds.chunks_mut(1024);
        let mass: f64 = parts.map(|part| f64::from(isa.exponentiate(part, top))).sum();
        let offset = top + mass.ln() as f32;
        Self {
            odds,
            mass,
            top,
            offset,
        }
    }
}
