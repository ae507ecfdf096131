//! The feed-forward block: dense, routed experts, or both.

use super::{FeedForward, LayerWeights, Model};
use crate::arch::Activation;
use crate::kernels::Isa;
use crate::ops::{self, Gate, Pool, Product, Rows};

/// For each expert, the tokens that chose it, with the weight that they gave it.
pub(crate) type Routing = Vec<Vec<(usize, f32)>>;

impl Model {
    pub fn gate(&self, layer: usize) -> Gate {
        // GELU's tanh form, since (1 + tanh z)/2 = sigmoid 2z.
        let gelu = 2.0 * std::f32::consts::FRAC_2_PI.sqrt();
        let curve = match self.blueprint.family.activation {
            Activation::Silu => [1.0, 0.0],
            Activation::Gelu => [gelu, gelu * 0.044_715],
        };
        Gate { curve, clamp: self.blueprint.layers[layer].clamp }
    }

    /// `activation(gate·m) ⊙ (up·m)`, for each block and its input.
    pub fn expand(&self, pool: &Pool, layer: usize, blocks: &[(&FeedForward, &Rows)]) -> Vec<Rows> {
        let products = blocks.iter().map(|&(block, input)| Product {
            input,
            weights: &block.gate,
            gated: Some((self.gate(layer), &block.up)),
        });
        ops::multiply(pool, &Vec::from_iter(products))
    }

    pub fn feed_forward(&self, pool: &Pool, layer: &LayerWeights, m: &Rows) -> Rows {
        // Tokens are grouped by expert, so that each expert's weights are read once, and those of no other.
        let routing = self.route(pool, layer, m);
        let chosen = Vec::from_iter(layer.experts.iter().zip(&routing).filter(|(_, tokens)| !tokens.is_empty()));
        let gather = |tokens: &[(usize, f32)]| {
            (tokens.len() < m.count()).then(|| m.select(tokens.iter().map(|&(token, _)| token)))
        };
        let gathered = pool.map(&chosen, |(_, tokens)| gather(tokens));
        let experts = chosen.iter().zip(&gathered).map(|(&(expert, _), input)| (expert, input.as_ref().unwrap_or(m)));
        let blocks = Vec::from_iter(experts.chain(layer.dense.as_ref().map(|dense| (dense, m))));

        let hidden = self.expand(pool, layer.index, &blocks);
        let downs = blocks.iter().zip(&hidden).map(|((block, _), hidden)| Product::plain(&block.down, hidden));
        let mut results = ops::multiply(pool, &Vec::from_iter(downs));

        let mut sum =
            layer.dense.as_ref().and_then(|_| results.pop()).unwrap_or_else(|| Rows::zeros(m.count(), m.width()));
        for ((_, tokens), result) in chosen.iter().zip(&results) {
            for (&(token, weight), row) in tokens.iter().zip(result.rows()) {
                sum.row_mut(token).iter_mut().zip(row).for_each(|(sum, x)| *sum += weight * x);
            }
        }
        sum
    }

    /// Empty in a dense layer.
    pub fn route(&self, pool: &Pool, layer: &LayerWeights, m: &Rows) -> Routing {
        let Some((router, experts)) = layer.router.as_ref().zip(self.blueprint.layers[layer.index].experts) else {
            return Vec::new();
        };
        let (isa, mut routing) = (Isa::best(), vec![Vec::new(); experts.count]);
        for (token, scores) in router.apply(pool, m).rows_mut().enumerate() {
            let total = isa.exponentiate(scores, isa.max(scores, f32::MIN));
            let probability = |expert: usize| scores[expert] / total;
            // The bias steers the choice, but not the weights.
            let appeal =
                |expert: usize| probability(expert) + layer.router_bias.as_ref().map_or(0.0, |bias| bias[expert]);
            let mut ranked: Vec<_> = (0..experts.count).map(|expert| (appeal(expert), expert)).collect();
            ranked.select_nth_unstable_by(experts.used - 1, |a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
            let chosen = ranked[..experts.used].iter().map(|&(_, expert)| expert);
            let mass = chosen.clone().map(probability).sum::<f32>().max(1.0 / 16384.0);
            chosen.for_each(|expert| routing[expert].push((token, probability(expert) / mass)));
        }
        routing
    }
}
