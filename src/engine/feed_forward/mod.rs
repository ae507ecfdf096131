//! The feed-forward part of a layer: a dense gated MLP, a mixture of experts (MoE), or both.
//!
//! ```text
//! h = norm(x)                                                     [T, E]
//! mlp(h) = down(activation(gate(h)) ⊙ up(h))                      [T, E] → [T, F] → [T, E]
//! output = dense mlp(h) + Σ router weight · expert mlp(h)         [T, E]
//! ```
//!
//! T is the number of tokens, E the model's width, and F the hidden width of an MLP. The gated MLP is that of "GLU
//! Variants Improve Transformer" (Shazeer, arXiv 2002.05202). `forward.rs` adds the output to the residual stream.
//!
//! A channel is one element of a token's activation vector, and so one column of the matrix that reads it.

mod backward;

use super::norm::Norm;
use super::observer::{Observer, Producer, Role, Site};
use super::router::{ExpertTokens, Router};
use super::tensor_loader::TensorLoader;
use crate::arch::{Activation, DenseBlockRole, Experts, Hyperparameters};
use crate::ops::{self, GatedActivation, Linear, Matmul, Pool, Rows};

/// MLPs are run together, in groups that end once they have this many tokens in all. That bounds the memory of a pass
/// over very many tokens.
const TOKENS_PER_GROUP: usize = 4096;

/// One feed-forward branch of a layer, with its own input norm.
pub(super) struct FeedForward {
    norm: Norm,
    pub activation: GatedActivation,
    /// The MLP that every token passes with a weight of 1. Beside routed experts, it is the shared expert.
    dense: Option<Mlp>,
    router: Option<Router>,
    /// The MLPs that the router weighs. A shared expert that has a gate of its own is the last of them.
    experts: Vec<Mlp>,
    /// A norm on this branch's output alone, in a layer that has two branches.
    post_norm: Option<Norm>,
}

/// The three projections of a gated MLP.
struct Mlp {
    /// The projection that goes through the activation. `[F, E]`
    gate: Linear,
    /// The projection that the activation's result multiplies. `[F, E]`
    up: Linear,
    /// The projection back to the model's width. `[E, F]`
    down: Linear,
}

/// An MLP that must run in this pass, and the tokens that it runs on.
struct MlpCall<'a> {
    mlp: &'a Mlp,
    /// The tokens that were routed to an expert. It is `None` for the dense MLP, which takes all tokens.
    routed: Option<&'a ExpertTokens>,
}

impl Mlp {
    /// Loads `ffn_gate`, `ffn_up` and `ffn_down`, each with `suffix`, such as `_exps`, after its name. `index` picks
    /// one expert from tensors that stack several.
    fn load(loader: &TensorLoader, suffix: &str, index: usize) -> Self {
        let stem = |projection| format!("ffn_{projection}{suffix}");
        let [gate, up] = if loader.has(&stem("gate")) {
            [
                loader.stacked_matrix(&stem("gate"), index),
                loader.stacked_matrix(&stem("up"), index),
            ]
        } else if loader.has(&stem("gate_up")) {
            loader.split_fused(&stem("gate_up"), index)
        } else {
            // Some families, such as Phi-3, keep the gate's rows at the start of the up tensor.
            loader.split_fused(&stem("up"), index)
        };
        let down = loader.stacked_matrix(&stem("down"), index);
        Self { gate, up, down }
    }
}

/// Expresses a family's activation in the one form that the kernel computes, `z · sigmoid(a·z + b·z³)`.
fn gated_activation(activation: Activation, clamp: Option<f32>) -> GatedActivation {
    let (coefficients, offset) = match activation {
        Activation::Silu => (GatedActivation::SILU, 0.0),
        Activation::Gelu => {
            // This is GELU's tanh approximation, since (1 + tanh z)/2 = sigmoid(2z).
            let linear = 2.0 * std::f32::consts::FRAC_2_PI.sqrt();
            ([linear, linear * 0.044_715], 0.0)
        }
        Activation::QuickGeluPlusOne => ([1.702, 0.0], 1.0),
    };
    GatedActivation {
        coefficients,
        clamp,
        offset,
    }
}

/// Returns how many of the first `calls` form the next group: enough to reach [`TOKENS_PER_GROUP`], or else all.
fn next_group_len(calls: &[MlpCall], batch_tokens: usize) -> usize {
    let mut tokens = 0;
    for (index, call) in calls.iter().enumerate() {
        tokens += call.routed.map_or(batch_tokens, |routed| routed.tokens.len());
        if tokens >= TOKENS_PER_GROUP {
            return index + 1;
        }
    }
    calls.len()
}

impl FeedForward {
    /// Loads the branches of layer `index`. There is one, except in Gemma 4's MoE layers, where the dense MLP and the
    /// experts each have norms of their own.
    pub fn load_branches(loader: &TensorLoader, hyperparameters: &Hyperparameters, index: usize) -> Vec<Self> {
        let family = hyperparameters.family;
        let layer = &hyperparameters.layers[index];
        let activation = gated_activation(family.activation, layer.clamp);

        let mut main = Self::empty(loader.norm(family.feed_forward_norm), activation);
        if layer.dense_width > 0 {
            main.dense = Some(Mlp::load(loader, hyperparameters.dense_suffix(layer), 0));
        }
        let Some(experts) = layer.experts else {
            return vec![main];
        };
        match family.dense_block_role {
            DenseBlockRole::Shared => {
                main.load_experts(loader, hyperparameters, experts);
                vec![main]
            }
            DenseBlockRole::SharedAndGated => {
                main.load_experts(loader, hyperparameters, experts);
                // The router computes this shared expert's weight, so it runs as one more expert.
                if let Some(shared_expert) = main.dense.take() {
                    main.experts.push(shared_expert);
                }
                vec![main]
            }
            DenseBlockRole::Apart => {
                main.post_norm = Some(loader.norm("post_ffw_norm_1"));
                let mut moe = Self::empty(loader.norm("pre_ffw_norm_2"), activation);
                moe.load_experts(loader, hyperparameters, experts);
                moe.post_norm = Some(loader.norm("post_ffw_norm_2"));
                vec![main, moe]
            }
        }
    }

    /// Returns a branch that has no MLP yet.
    fn empty(norm: Norm, activation: GatedActivation) -> Self {
        Self {
            norm,
            activation,
            dense: None,
            router: None,
            experts: Vec::new(),
            post_norm: None,
        }
    }

    /// Gives this branch the layer's router and routed experts.
    fn load_experts(&mut self, loader: &TensorLoader, hyperparameters: &Hyperparameters, experts: Experts) {
        self.router = Some(Router::load(loader, hyperparameters, experts));
        self.experts = (0..experts.count)
            .map(|expert| Mlp::load(loader, "_exps", expert))
            .collect();
    }

    /// Returns the weight matrices of the dense MLP, if the branch has one.
    pub fn dense_matrices(&self) -> Vec<&Linear> {
        self.dense
            .iter()
            .flat_map(|mlp| [&mlp.gate, &mlp.up, &mlp.down])
            .collect()
    }

    /// Returns the weight matrices of the dense MLP, the experts and the router, in that order.
    pub fn matrices(&self) -> Vec<&Linear> {
        let mut matrices = Vec::new();
        for mlp in self.dense.iter().chain(&self.experts) {
            matrices.extend([&mlp.gate, &mlp.up, &mlp.down]);
        }
        if let Some(router) = &self.router {
            matrices.extend(router.matrices());
        }
        matrices
    }

    /// Computes the branch's output from the residual stream. Both are `[T, E]`.
    ///
    /// `is_added_unchanged` says that the caller adds the output to the residual stream with no norm or scale between.
    /// Only the observer needs to know that.
    pub fn apply(&self, pool: &Pool, residual: &Rows, is_added_unchanged: bool, observer: &mut dyn Observer) -> Rows {
        let mut sum = self.sum_of_mlps(pool, residual, is_added_unchanged, observer);
        if let Some(norm) = &self.post_norm {
            norm.apply_in_place(pool, &mut sum);
        }
        sum
    }

    /// Computes the output of [`Self::apply`] as it is before the branch's own post-norm.
    fn sum_of_mlps(&self, pool: &Pool, residual: &Rows, is_added_unchanged: bool, observer: &mut dyn Observer) -> Rows {
        let mut input = self.norm.apply(pool, residual); // [T, E]
        self.observe_dense_input(&mut input, residual, observer);

        let routing = match &self.router {
            Some(router) => router.route(pool, residual, &input),
            None => Vec::new(),
        };
        let calls = self.calls(&routing, observer.is_active());

        let zeros = || Rows::zeros(residual.count(), residual.width());
        let mut sum = None;
        let mut remaining = &calls[..];
        while !remaining.is_empty() {
            let (group, rest) = remaining.split_at(next_group_len(remaining, residual.count()));
            remaining = rest;

            // hidden = activation(gate(h)) ⊙ up(h), as [the call's tokens, F] for each call
            let mut hidden = self.gate_and_up(pool, group, &input, residual, observer);
            if remaining.is_empty() {
                // Free the input, since an observer of very many tokens needs the most memory at the down projection.
                input = Rows::zeros(0, input.width());
            }
            for (call, hidden) in group.iter().zip(&mut hidden) {
                self.observe_hidden(call, hidden, residual, is_added_unchanged, observer);
            }

            // output = down(hidden), as [the call's tokens, E] for each call
            let down_projections: Vec<Matmul> = group
                .iter()
                .zip(&hidden)
                .map(|(call, hidden)| Matmul::new(&call.mlp.down, hidden))
                .collect();
            for (call, output) in group.iter().zip(ops::matmul_batch(pool, &down_projections)) {
                match call.routed {
                    Some(routed) => routed.scatter_add(&output, sum.get_or_insert_with(zeros)),
                    // The dense MLP is always the first call, so its output can start the sum.
                    None => sum = Some(output),
                }
            }
        }

        sum.unwrap_or_else(zeros)
    }

    /// Lists the MLPs to run: the dense one first, and then the experts. Tokens are grouped by expert, so that a chosen
    /// expert's weights are read once, and the others' not at all. An observer is shown even the experts with no
    /// tokens.
    fn calls<'a>(&'a self, routing: &'a [ExpertTokens], is_observed: bool) -> Vec<MlpCall<'a>> {
        let mut calls = Vec::new();
        if let Some(mlp) = &self.dense {
            calls.push(MlpCall { mlp, routed: None });
        }
        for (mlp, routed) in self.experts.iter().zip(routing) {
            if !routed.tokens.is_empty() || is_observed {
                calls.push(MlpCall {
                    mlp,
                    routed: Some(routed),
                });
            }
        }
        calls
    }

    /// Computes `activation(gate(h)) ⊙ up(h)` for each of `calls`, where h is the rows of `input` that the call takes.
    fn gate_and_up(
        &self,
        pool: &Pool,
        calls: &[MlpCall],
        input: &Rows,
        residual: &Rows,
        observer: &mut dyn Observer,
    ) -> Vec<Rows> {
        // An expert that takes all tokens, as in decode, reads `input` itself, which is then quantized only once. But
        // an observer might change an expert's input, so under one each expert gets a copy.
        let may_share_input = !observer.is_active();
        let mut gathered_inputs: Vec<Option<Rows>> = pool.map(calls, |call| {
            let routed = call.routed?;
            if may_share_input && routed.tokens.len() == input.count() {
                return None;
            }
            Some(input.select(routed.tokens.iter().copied()))
        });

        for (call, gathered) in calls.iter().zip(&mut gathered_inputs) {
            if let Some(routed) = call.routed
                && let Some(gathered) = gathered
            {
                let site = Site {
                    matrices: &[&call.mlp.gate, &call.mlp.up],
                    producer: Producer::None,
                    role: Role::InExpert {
                        weights: &routed.weights,
                    },
                    residual,
                };
                observer.observe(&site, gathered);
            }
        }

        let mut matmuls = Vec::with_capacity(calls.len());
        for (call, gathered) in calls.iter().zip(&gathered_inputs) {
            matmuls.push(Matmul {
                input: gathered.as_ref().unwrap_or(input),
                weights: &call.mlp.gate,
                fused_up: Some((self.activation, &call.mlp.up)),
            });
        }
        ops::matmul_batch(pool, &matmuls)
    }

    /// Shows `observer` the input of the dense MLP's gate and up projections, if the branch has a dense MLP.
    fn observe_dense_input(&self, input: &mut Rows, residual: &Rows, observer: &mut dyn Observer) {
        let Some(dense) = &self.dense else { return };
        // A router and its experts read the norm's output too, so a scale could not then be folded into the norm.
        let producer = match self.router {
            Some(_) => Producer::None,
            None => Producer::Norm(&self.norm),
        };
        let site = Site {
            matrices: &[&dense.gate, &dense.up],
            producer,
            role: Role::ReadsResidual,
            residual,
        };
        observer.observe(&site, input);
    }

    /// Shows `observer` the input of one call's down projection.
    fn observe_hidden(
        &self,
        call: &MlpCall,
        hidden: &mut Rows,
        residual: &Rows,
        is_added_unchanged: bool,
        observer: &mut dyn Observer,
    ) {
        let role = match call.routed {
            Some(routed) => Role::InExpert {
                weights: &routed.weights,
            },
            None => Role::JoinsResidual {
                directly: self.router.is_none() && is_added_unchanged,
            },
        };
        let site = Site {
            matrices: &[&call.mlp.down],
            producer: self.hidden_producer(call.mlp),
            role,
            residual,
        };
        observer.observe(&site, hidden);
    }

    /// Returns the weights into which a scale on each hidden channel of `mlp` can be folded. Each row of the up
    /// projection scales one channel, unless a bias, a clamp or an offset comes between.
    fn hidden_producer<'a>(&self, mlp: &'a Mlp) -> Producer<'a> {
        if mlp.up.bias.is_some() || self.activation.clamp.is_some() || self.activation.offset != 0.0 {
            return Producer::None;
        }
        Producer::Rows {
            matrix: &mlp.up,
            head_dim: 1,
            repeats: 1,
        }
    }
}
