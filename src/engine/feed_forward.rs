//! The feed-forward part of a layer: a dense block, routed experts, or both.

use ggmill_kernels::Isa;

use super::finder::Finder;
use super::norm::Norm;
use super::observer::{Observer, Producer, Role, Site};
use crate::arch::{Activation, Hyperparameters};
use crate::ops::{self, Gate, Linear, Pool, Product, Rows};

/// Blocks go through their products together, until they have this many tokens in all. That bounds the memory of a
/// pass over very many tokens.
const WAVE_TOKENS: usize = 4096;

pub(super) struct FeedForward {
    pub gate: Gate,
    dense: Option<Block>,
    router: Option<Router>,
    experts: Vec<Block>,
}

/// `down·(activation(gate·x) ⊙ (up·x))`
struct Block {
    gate: Linear,
    up: Linear,
    down: Linear,
}

struct Router {
    matrix: Linear,
    /// It steers the choice of experts, but not their weights.
    bias: Option<Vec<f32>>,
    used: usize,
}

/// The tokens that chose one expert, and the weight that each gave it.
#[derive(Clone, Default)]
struct Route {
    tokens: Vec<usize>,
    weights: Vec<f32>,
}

/// A block, and its tokens if it does not take them all.
type Job<'a> = (&'a Block, Option<&'a Route>);

impl Block {
    fn load(find: &Finder, suffix: &str, index: usize) -> Self {
        let [gate, up, down] = ["gate", "up", "down"].map(|part| find.matrix(&format!("ffn_{part}{suffix}"), index));
        Self { gate, up, down }
    }
}

impl Router {
    fn route(&self, pool: &Pool, input: &Rows) -> Vec<Route> {
        let isa = Isa::best();
        let count = self.matrix.rows();
        let mut routes = vec![Route::default(); count];
        for (token, scores) in self.matrix.apply(pool, input).rows_mut().enumerate() {
            let total = isa.exponentiate(scores, isa.max(scores, f32::MIN));
            let probability = |expert: usize| scores[expert] / total;
            let appeal = |expert: usize| probability(expert) + self.bias.as_ref().map_or(0.0, |bias| bias[expert]);
            let mut ranked = Vec::from_iter((0..count).map(|expert| (appeal(expert), expert)));
            ranked.select_nth_unstable_by(self.used - 1, |a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
            let chosen = ranked[..self.used].iter().map(|&(_, expert)| expert);
            let mass = chosen.clone().map(probability).sum::<f32>().max(1.0 / 16384.0);
            for expert in chosen {
                routes[expert].tokens.push(token);
                routes[expert].weights.push(probability(expert) / mass);
            }
        }
        routes
    }
}

/// `jobs` in runs of about [`WAVE_TOKENS`].
fn waves<'a, 'b>(mut jobs: &'a [Job<'b>], all_tokens: usize) -> impl Iterator<Item = &'a [Job<'b>]> {
    std::iter::from_fn(move || {
        let mut tokens = 0;
        let last = jobs.iter().position(|(_, route)| {
            tokens += route.map_or(all_tokens, |route| route.tokens.len());
            tokens >= WAVE_TOKENS
        });
        jobs.split_off(..last.map_or(jobs.len(), |last| last + 1))
            .filter(|wave| !wave.is_empty())
    })
}

impl FeedForward {
    pub fn load(find: &Finder, hyperparameters: &Hyperparameters, index: usize) -> Self {
        let shape = &hyperparameters.layers[index];
        // GELU's tanh form, since (1 + tanh z)/2 = sigmoid 2z.
        let gelu = 2.0 * std::f32::consts::FRAC_2_PI.sqrt();
        let curve = match hyperparameters.family.activation {
            Activation::Silu => [1.0, 0.0],
            Activation::Gelu => [gelu, gelu * 0.044_715],
        };
        let router = shape.experts.map(|experts| Router {
            matrix: find.matrix("ffn_gate_inp", 0),
            bias: find.optional_vector("exp_probs_b", "bias"),
            used: experts.used,
        });
        let experts = shape.experts.map_or(0, |experts| experts.count);
        Self {
            gate: Gate {
                curve,
                clamp: shape.clamp,
            },
            dense: (shape.dense_width > 0).then(|| Block::load(find, shape.dense_suffix(), 0)),
            router,
            experts: (0..experts).map(|expert| Block::load(find, "_exps", expert)).collect(),
        }
    }

    pub fn matrices(&self) -> impl Iterator<Item = &Linear> {
        let blocks = self
            .dense
            .iter()
            .chain(&self.experts)
            .flat_map(|block| [&block.gate, &block.up, &block.down]);
        blocks.chain(self.router.iter().map(|router| &router.matrix))
    }

    /// What joins the residual. `as_it_is` says that no norm comes between.
    pub fn apply(
        &self,
        pool: &Pool,
        residual: &Rows,
        norm: &Norm,
        as_it_is: bool,
        observer: &mut dyn Observer,
    ) -> Rows {
        let is_dense = self.router.is_none();
        let mut input = norm.apply(pool, residual);
        if let Some(dense) = &self.dense {
            let producer = if is_dense { Producer::Norm(norm) } else { Producer::None };
            let site = Site {
                matrices: &[&dense.gate, &dense.up],
                producer,
                role: Role::ReadsResidual,
                residual,
            };
            observer.see(&site, &mut input);
        }

        // Tokens are grouped by expert, so that each expert's weights are read once, and those of no other.
        let routes = self
            .router
            .as_ref()
            .map_or(Vec::new(), |router| router.route(pool, &input));
        let experts = self
            .experts
            .iter()
            .zip(&routes)
            .filter(|(_, route)| !route.tokens.is_empty() || observer.is_watching());
        let mut jobs = Vec::from_iter(self.dense.iter().map(|dense| (dense, None)));
        jobs.extend(experts.map(|(expert, route)| (expert, Some(route))));

        let mut sum = None;
        let zeros = || Rows::zeros(residual.count(), residual.width());
        let mut waves = waves(&jobs, input.count()).peekable();
        while let Some(wave) = waves.next() {
            let mut hidden = self.expand(pool, wave, &input, residual, observer);
            // An observer of very many tokens needs the most memory at the down matrix.
            if waves.peek().is_none() {
                input = Rows::zeros(0, input.width());
            }
            for (&(block, route), hidden) in wave.iter().zip(&mut hidden) {
                let role = match route {
                    Some(route) => Role::InExpert {
                        weights: &route.weights,
                    },
                    None => Role::JoinsResidual {
                        directly: is_dense && as_it_is,
                    },
                };
                observer.see(
                    &Site {
                        matrices: &[&block.down],
                        producer: self.producer(block),
                        role,
                        residual,
                    },
                    hidden,
                );
            }
            let downs = wave
                .iter()
                .zip(&hidden)
                .map(|((block, _), hidden)| Product::plain(&block.down, hidden));
            for (&(_, route), result) in wave.iter().zip(ops::multiply(pool, &Vec::from_iter(downs))) {
                match route {
                    Some(route) => route.add(&result, sum.get_or_insert_with(zeros)),
                    None => sum = Some(result),
                }
            }
        }
        sum.unwrap_or_else(zeros)
    }

    /// What each job's down matrix reads.
    fn expand(
        &self,
        pool: &Pool,
        jobs: &[Job],
        input: &Rows,
        residual: &Rows,
        observer: &mut dyn Observer,
    ) -> Vec<Rows> {
        // Experts that take all tokens share the input, and so its rounding; unless an observer might change it.
        let may_share = !observer.is_watching();
        let mut gathered = pool.map(jobs, |(_, route)| {
            let route = route.filter(|route| !may_share || route.tokens.len() < input.count())?;
            Some(input.select(route.tokens.iter().copied()))
        });
        for (&(block, route), gathered) in jobs.iter().zip(&mut gathered) {
            if let Some((route, gathered)) = route.zip(gathered.as_mut()) {
                let role = Role::InExpert {
                    weights: &route.weights,
                };
                let site = Site {
                    matrices: &[&block.gate, &block.up],
                    producer: Producer::None,
                    role,
                    residual,
                };
                observer.see(&site, gathered);
            }
        }
        let products = jobs.iter().zip(&gathered).map(|((block, _), gathered)| Product {
            input: gathered.as_ref().unwrap_or(input),
            weights: &block.gate,
            gated: Some((self.gate, &block.up)),
        });
        ops::multiply(pool, &Vec::from_iter(products))
    }

    /// The rows of the up matrix scale the hidden channels, unless a bias or a clamp comes between.
    fn producer<'a>(&self, block: &'a Block) -> Producer<'a> {
        match (&block.up.bias, self.gate.clamp) {
            (None, None) => Producer::Rows {
                matrix: &block.up,
                head_dim: 1,
                repeats: 1,
            },
            _ => Producer::None,
        }
    }
}

impl Route {
    /// Adds the expert's `result` to the rows of its tokens.
    fn add(&self, result: &Rows, sum: &mut Rows) {
        for ((&token, weight), row) in self.tokens.iter().zip(&self.weights).zip(result.rows()) {
            sum.row_mut(token)
                .iter_mut()
                .zip(row)
                .for_each(|(sum, x)| *sum += weight * x);
        }
    }
}
