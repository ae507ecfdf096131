//! The feed-forward part of a layer: a dense block, routed experts, or both.

use super::norm::Norm;
use super::observer::{Observer, Producer, Role, Site};
use super::router::{Route, Router};
use super::tensor_loader::TensorLoader;
use crate::arch::{Activation, BesideExperts, Hyperparameters};
use crate::ops::{self, Gate, Linear, Pool, Product, Rows};

/// Blocks go through their products together, until they have this many tokens in all. That bounds the memory of a
/// pass over very many tokens.
const WAVE_TOKENS: usize = 4096;

pub(super) struct FeedForward {
    norm: Norm,
    pub gate: Gate,
    dense: Option<Block>,
    router: Option<Router>,
    experts: Vec<Block>,
    /// In one of two branches, for its own result.
    post_norm: Option<Norm>,
}

/// `down·(activation(gate·x) ⊙ (up·x))`
struct Block {
    gate: Linear,
    up: Linear,
    down: Linear,
}

/// A block, and its tokens if it does not take them all.
type Job<'a> = (&'a Block, Option<&'a Route>);

impl Block {
    fn load(find: &TensorLoader, suffix: &str, index: usize) -> Self {
        let stem = |part| format!("ffn_{part}{suffix}");
        let [gate, up] = if find.has(&stem("gate")) {
            ["gate", "up"].map(|part| find.matrix(&stem(part), index))
        } else if find.has(&stem("gate_up")) {
            find.equal_parts(&stem("gate_up"), index)
        } else {
            find.equal_parts(&stem("up"), index)
        };
        let down = find.matrix(&stem("down"), index);
        Self { gate, up, down }
    }
}

fn gate(activation: Activation, clamp: Option<f32>) -> Gate {
    // GELU's tanh form, since (1 + tanh z)/2 = sigmoid 2z.
    let gelu = 2.0 * std::f32::consts::FRAC_2_PI.sqrt();
    let (curve, offset) = match activation {
        Activation::Silu => (Gate::SILU, 0.0),
        Activation::Gelu => ([gelu, gelu * 0.044_715], 0.0),
        Activation::QuickGeluPlusOne => ([1.702, 0.0], 1.0),
    };
    Gate { curve, clamp, offset }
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
    /// The branches of a layer: one, or two if its experts stand apart.
    pub fn load(find: &TensorLoader, hyperparameters: &Hyperparameters, index: usize) -> Vec<Self> {
        let family = hyperparameters.family;
        let shape = &hyperparameters.layers[index];
        let branch = |norm| Self {
            norm: find.norm(norm),
            gate: gate(family.activation, shape.clamp),
            dense: None,
            router: None,
            experts: Vec::new(),
            post_norm: None,
        };
        let with_dense = Self {
            dense: (shape.dense_width > 0).then(|| Block::load(find, hyperparameters.dense_suffix(shape), 0)),
            ..branch(family.feed_forward_norm)
        };
        let Some(experts) = shape.experts else {
            return vec![with_dense];
        };
        let with_experts = |branch| Self {
            router: Some(Router::load(find, hyperparameters, experts)),
            experts: (0..experts.count)
                .map(|expert| Block::load(find, "_exps", expert))
                .collect(),
            ..branch
        };
        let normed = |branch, norm| Self {
            post_norm: Some(find.norm(norm)),
            ..branch
        };
        match family.beside_experts {
            BesideExperts::Shared => vec![with_experts(with_dense)],
            BesideExperts::SharedAndGated => {
                let mut both = with_experts(with_dense);
                both.experts.extend(both.dense.take());
                vec![both]
            }
            BesideExperts::Apart => vec![
                normed(with_dense, "post_ffw_norm_1"),
                normed(with_experts(branch("pre_ffw_norm_2")), "post_ffw_norm_2"),
            ],
        }
    }

    pub fn matrices(&self) -> impl Iterator<Item = &Linear> {
        let blocks = self
            .dense
            .iter()
            .chain(&self.experts)
            .flat_map(|block| [&block.gate, &block.up, &block.down]);
        blocks.chain(self.router.iter().flat_map(Router::matrices))
    }

    /// What joins the residual. `as_it_is` says that no norm or scale comes between.
    pub fn apply(&self, pool: &Pool, residual: &Rows, as_it_is: bool, observer: &mut dyn Observer) -> Rows {
        let norm = &self.norm;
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
            .map_or(Vec::new(), |router| router.route(pool, residual, &input));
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
        let mut sum = sum.unwrap_or_else(zeros);
        if let Some(norm) = &self.post_norm {
            norm.apply_to_rows(pool, &mut sum);
        }
        sum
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

    /// The rows of the up matrix scale the hidden channels, unless a bias, a clamp or an offset comes between.
    fn producer<'a>(&self, block: &'a Block) -> Producer<'a> {
        match (&block.up.bias, self.gate.clamp) {
            (None, None) if self.gate.offset == 0.0 => Producer::Rows {
                matrix: &block.up,
                head_dim: 1,
                repeats: 1,
            },
            _ => Producer::None,
        }
    }
}
