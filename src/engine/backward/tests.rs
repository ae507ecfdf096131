//! Checks the backward pass against finite differences of the forward pass, on a tiny random model of each family.
//!
//! The loss is the dot product of the final hidden states with fixed noise. Moving a matrix by Δ changes it by
//! `Σ over tokens of gradient·(Δ·input)`, so each matrix's gradient is checked through all the layers after it.

use super::*;
use crate::engine::StreamedModel;
use crate::source::Tensor;
use crate::tokenizer::Token;
use crate::toy;

/// The change in the loss that a step aims at. Rounding the KV cache to F16 adds noise of a few hundredths.
const WANTED_CHANGE: f64 = 1.0;

fn noise(random: &mut fastrand::Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| 12f32.sqrt() * (random.f32() - 0.5)).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// The gradient of the weights of each tensor, by its name.
struct WeightGradients<'a> {
    source: &'a Source,
    by_tensor: indexmap::IndexMap<String, Vec<f32>>,
}

impl GradientObserver for WeightGradients<'_> {
    fn observe(&mut self, input: &Rows, products: &[Product]) {
        for Product { matrix, d_output, .. } in products {
            let len = self.source.tensor(&matrix.name).unwrap().weight_count();
            let sums = self.by_tensor.entry(matrix.name.clone()).or_insert(vec![0.0; len]);
            let (input, gradient) = (input.transposed(), d_output.transposed());
            let rows = sums[matrix.first_row * matrix.columns..].chunks_exact_mut(matrix.columns);
            for (sums, d_output) in rows.zip(gradient.rows()) {
                for (sum, x) in sums.iter_mut().zip(input.rows()) {
                    *sum += ggmill_kernels::Isa::best().dot(d_output, x);
                }
            }
        }
    }
}

struct Problem {
    pool: Pool,
    texts: Vec<Vec<Token>>,
    /// The gradient of the loss with respect to the final hidden states.
    d_hidden: Rows,
}

impl Problem {
    fn new(random: &mut fastrand::Rng, text_lens: &[usize], width: usize) -> Self {
        let mut texts = Vec::new();
        for &len in text_lens {
            texts.push((0..len).map(|_| random.u32(..290)).collect());
        }
        Self {
            pool: Pool::new(1),
            texts,
            d_hidden: Rows::from_values(noise(random, text_lens.iter().sum::<usize>() * width), width),
        }
    }

    /// The loss of `source` with the tensor `name` moved by `factor` times `direction`.
    fn loss_after_step(&self, source: &Source, name: &str, direction: &[f32], factor: f32) -> f64 {
        let mut tensors = source.tensors.clone();
        let tensor = tensors.iter_mut().find(|tensor| tensor.name == name).unwrap();
        let mut values = tensor.values(0..tensor.row_count());
        for (value, change) in values.iter_mut().zip(direction) {
            *value += factor * change;
        }
        *tensor = Tensor::from_values(name, &tensor.shape, &values, tensor.file.clone());
        let moved = Source::new(&source.path, source.metadata.clone(), tensors, Vec::new()).unwrap();

        let model = StreamedModel::new(&moved).unwrap();
        let mut sessions = model.sessions(&self.texts).unwrap();
        let mut pass = model.begin(&self.pool, &mut sessions, &self.texts);
        for index in 0..model.layer_count() {
            pass.layer(&model.layer(index), &mut NoObserver);
        }
        dot(&pass.end(&mut NoObserver), &self.d_hidden)
    }

    /// Runs the code under test.
    fn weight_gradients<'a>(&self, source: &'a Source) -> WeightGradients<'a> {
        let model = StreamedModel::new(source).unwrap();
        let layers: Vec<_> = (0..model.layer_count())
            .map(|index| DifferentiableLayer::new(source, model.layer(index)))
            .collect();
        let mut sessions = model.sessions(&self.texts).unwrap();
        let mut pass = model.begin(&self.pool, &mut sessions, &self.texts);
        let mut checkpoints = Vec::new();
        for layer in &layers {
            for &step in layer.layer.steps() {
                checkpoints.push((layer, step, pass.residual().clone()));
                pass.step(&layer.layer, step, &mut NoObserver);
            }
            pass.release_unshared_state(layer.layer.index);
        }
        let mut gradients = WeightGradients {
            source,
            by_tensor: Default::default(),
        };
        let mut pass = BackwardPass::begin(pass, |_| self.d_hidden.clone());
        for (layer, step, residual) in checkpoints.into_iter().rev() {
            pass.step(layer, step, &residual, &mut gradients).unwrap();
        }
        gradients
    }

    /// Moves each tensor that `is_checked` selects in a random direction, and compares the change in the loss with
    /// the gradient's prediction. `steps` bounds the move, relative to the weights. Returns the number of tensors.
    fn check(&self, family: &str, source: &Source, steps: [f64; 2], is_checked: impl Fn(&str) -> bool) -> usize {
        let mut random = fastrand::Rng::with_seed(1);
        let mut gradients = self.weight_gradients(source).by_tensor;
        gradients.retain(|name, _| is_checked(name));
        for (name, gradient) in &gradients {
            let tensor = source.tensor(name).unwrap();
            let weights = tensor.values(0..tensor.row_count());
            let [least, most] = steps.map(|step| step * (dot(&weights, &weights) / weights.len() as f64).sqrt());
            // The slope along a random direction is typically as large as the gradient is long.
            let typical_slope = dot(gradient, gradient).sqrt();
            let factor = (WANTED_CHANGE / typical_slope).clamp(least, most) as f32;
            let direction = noise(&mut random, weights.len());
            let [up, down] = [factor, -factor].map(|factor| self.loss_after_step(source, name, &direction, factor));
            let measured = (up - down) / f64::from(2.0 * factor);
            let error = (measured - dot(gradient, &direction)).abs() / typical_slope;
            assert!(
                error < 0.1,
                "{family}, {name}: off by {error:.3} of the gradient's length"
            );
        }
        gradients.len()
    }
}

/// Opens a toy of `family`, whose configuration `change` may edit, and passes it to `check` with its width.
fn with_toy(family: &str, change: impl Fn(&mut serde_json::Value), check: impl FnOnce(&Source, usize)) {
    let folder = tempfile::tempdir().unwrap();
    let mut config = toy::config(family);
    // Some CPUs round the activations to BF16 for weights of that type, which would drown the differences.
    config["torch_dtype"] = "float32".into();
    change(&mut config);
    toy::checkpoint::write(&config, folder.path()).unwrap();
    let source = Source::open(folder.path(), &()).unwrap();
    check(&source, source.hyperparameters().unwrap().width);
}

/// Sends each token to all experts. The loss jumps wherever a step changes the choice of experts.
fn use_all_experts(config: &mut serde_json::Value) {
    let counts = ["num_experts", "num_local_experts", "moe_num_experts"];
    let Some(count) = counts.iter().find_map(|key| config.get(key).cloned()) else {
        return;
    };
    for key in ["num_experts_per_tok", "top_k_experts", "moe_k"] {
        if let Some(used) = config.get_mut(key) {
            *used = count.clone();
        }
    }
}

#[test]
fn every_matrix_of_every_family_gets_the_gradient_that_finite_differences_give() {
    for entry in std::fs::read_dir("testdata/configs").unwrap() {
        let path = entry.unwrap().path();
        let family = path.file_stem().unwrap().to_str().unwrap();
        with_toy(family, use_all_experts, |source, width| {
            // The first text is longer than a tile of attention, than the toys' sliding windows, and than the interval
            // between the delta rule's checkpoints.
            let problem = Problem::new(&mut fastrand::Rng::with_seed(0), &[70, 3], width);
            let is_matrix = |tensor: &&Tensor| {
                tensor.name.starts_with("blk.") && tensor.name.ends_with(".weight") && tensor.row_count() > 1
            };
            let matrices = source.tensors.iter().filter(is_matrix);
            let count = matrices.filter(|tensor| !tensor.name.contains("conv1d") && !tensor.name.contains(".conv."));
            assert!(
                problem.check(family, source, [0.01, 0.1], |_| true) >= count.count(),
                "{family}"
            );
        });
    }
}

#[test]
fn the_weights_of_a_few_chosen_experts_are_differentiated() {
    for family in ["qwen3moe", "gemma4-moe", "ernie4_5-moe", "gpt-oss"] {
        with_toy(
            family,
            |_| (),
            |source, width| {
                // No KV cache comes after the last router, so the step can be too small to change the choice of experts.
                let last_layer = format!("blk.{}.ffn", source.hyperparameters().unwrap().layers.len() - 1);
                let problem = Problem::new(&mut fastrand::Rng::with_seed(0), &[8], width);
                assert!(problem.check(family, source, [0.001, 0.001], |name| name.starts_with(&last_layer)) >= 3);
            },
        );
    }
}
