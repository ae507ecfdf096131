//! Which experts each token meets, and with what weight.

use ggmill_kernels::Isa;

use super::norm::Norm;
use super::tensor_loader::TensorLoader;
use crate::arch::{Experts, Hyperparameters};
use crate::ops::{self, Linear, Pool, Rows};

pub(super) struct Router {
    matrix: Linear,
    /// If it has one, it reads the residual through it, and not the experts' input.
    norm: Option<Norm>,
    /// It steers the choice of experts, but not their weights.
    bias: Option<Vec<f32>>,
    /// For each expert, what its weights are multiplied by once they add up to 1.
    scales: Option<Vec<f32>>,
    used: usize,
    /// Weighs one more expert, which every token meets.
    shared_gate: Option<Linear>,
}

/// The tokens that chose one expert, and the weight that each gave it.
#[derive(Clone, Default)]
pub(super) struct Route {
    pub tokens: Vec<usize>,
    pub weights: Vec<f32>,
}

impl Router {
    pub fn load(find: &TensorLoader, hyperparameters: &Hyperparameters, experts: Experts) -> Self {
        let norm = find.optional_vector("ffn_gate_inp.scale").map(|scales| Norm {
            weight: scales
                .iter()
                .map(|scale| scale / (hyperparameters.width as f32).sqrt())
                .collect(),
            ..find.plain_norm(0)
        });
        Self {
            matrix: find.matrix("ffn_gate_inp", 0),
            norm,
            bias: find.optional_vector("exp_probs_b.bias"),
            scales: find.optional_vector("ffn_down_exps.scale"),
            used: experts.used,
            shared_gate: find.optional_matrix("ffn_gate_inp_shexp"),
        }
    }

    pub fn matrices(&self) -> impl Iterator<Item = &Linear> {
        [&self.matrix].into_iter().chain(&self.shared_gate)
    }

    /// A route for each expert. That of a gated shared expert comes last.
    pub fn route(&self, pool: &Pool, residual: &Rows, input: &Rows) -> Vec<Route> {
        let isa = Isa::best();
        let count = self.matrix.rows();
        let own_input = self.norm.as_ref().map(|norm| norm.apply(pool, residual));
        let mut all_scores = self.matrix.apply(pool, own_input.as_ref().unwrap_or(input));
        let mut routes = vec![Route::default(); count];
        for (token, scores) in all_scores.rows_mut().enumerate() {
            let total = isa.exponentiate(scores, isa.max(scores, f32::MIN));
            let probability = |expert: usize| scores[expert] / total;
            let appeal = |expert: usize| probability(expert) + self.bias.as_ref().map_or(0.0, |bias| bias[expert]);
            let mut ranked = Vec::from_iter((0..count).map(|expert| (appeal(expert), expert)));
            ranked.select_nth_unstable_by(self.used - 1, |a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
            let chosen = ranked[..self.used].iter().map(|&(_, expert)| expert);
            let mass = chosen.clone().map(probability).sum::<f32>().max(1.0 / 16384.0);
            for expert in chosen {
                let scale = self.scales.as_ref().map_or(1.0, |scales| scales[expert]);
                routes[expert].tokens.push(token);
                routes[expert].weights.push(probability(expert) / mass * scale);
            }
        }
        routes.extend(self.shared_gate.iter().map(|gate| Route {
            tokens: (0..input.count()).collect(),
            weights: gate.apply(pool, input).iter().copied().map(ops::sigmoid).collect(),
        }));
        routes
    }
}

impl Route {
    /// Adds the expert's `result` to the rows of its tokens.
    pub fn add(&self, result: &Rows, sum: &mut Rows) {
        for ((&token, weight), row) in self.tokens.iter().zip(&self.weights).zip(result.rows()) {
            sum.row_mut(token)
                .iter_mut()
                .zip(row)
                .for_each(|(sum, x)| *sum += weight * x);
        }
    }
}
