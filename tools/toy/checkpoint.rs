//! Writes a toy checkpoint: a tiny Hugging Face model folder with seeded random weights, for tests and benchmarks.
//!
//! The weights are large enough that every part of the model shows in its output. The expected values in
//! `testdata/golden` were computed from these checkpoints, so the random draws and their order must not change.

use std::borrow::Cow;
use std::error::Error;
use std::path::Path;

use half::{bf16, f16};
use safetensors::{Dtype, View};
use serde_json::Value as Json;

use super::{layout, vocabulary};

/// The SplitMix64 generator. It is written out here because the golden files depend on every bit of it.
pub struct Random(u64);

impl Random {
    /// Seeds a generator from a tensor's name, so that its values do not depend on the other tensors.
    pub fn seeded_by(name: &str) -> Self {
        Self(name.bytes().fold(0, |seed, byte| Self(seed ^ u64::from(byte)).next()))
    }

    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// Draws a roughly normal value with mean 0 and variance 1, from the sum of four uniform draws.
    pub fn bell(&mut self) -> f32 {
        let bits = self.next();
        let sum: i32 = (0..4).map(|part| (bits >> (16 * part) & 0xffff) as i32).sum();
        // These are the mean and the standard deviation of a sum of four uniform 16-bit numbers.
        (sum - 131_070) as f32 / 37_837.0
    }
}

/// Describes one tensor of a toy. Its values are generated when they are read.
pub struct Weights {
    pub name: String,
    /// The dimensions in PyTorch's order, with the row length last.
    pub shape: Vec<usize>,
    dtype: Dtype,
    /// Whether each row of a projection matrix holds only -1, 0 and 1 times a scale.
    ternary: bool,
    /// Whether matrices are filled with edge cases for quantization, by [`extreme_value`].
    extreme: bool,
    /// Whether the family stores most norm weights minus 1, as Gemma 3 and Qwen3.5 do.
    zero_centred_norms: bool,
}

impl Weights {
    /// Generates the values in row-major order. The tensor's name decides their distribution.
    pub fn values(&self) -> impl Iterator<Item = f32> {
        let mut random = Random::seeded_by(&self.name);
        let row_len = self.shape[self.shape.len() - 1];
        let is_matrix = self.shape.len() > 1 && !self.name.ends_with("bias");
        let (mean, std_dev) = match &self.name {
            name if name.ends_with("correction_bias") => (0.0, 0.1),
            name if name.ends_with("bias") => (0.0, 0.5),
            // These decay rates let some of a delta net's heads remember for a few tokens, and some for hundreds.
            name if name.ends_with("A_log") => (-3.0, 1.5),
            name if name.ends_with("sinks") => (2.0, 1.0),
            name if !is_matrix && self.zero_centred_norms && !name.contains("linear_attn") => (0.0, 0.2),
            _ if !is_matrix => (1.0, 0.2),
            // The experts' gate and up weights are large enough to reach Maple's clamp on activations.
            name if name.contains(".experts.") && !name.contains("down_proj") => (0.0, 4.0 / (row_len as f32).sqrt()),
            name if name.contains(".experts.") => (0.0, 0.25 / (row_len as f32).sqrt()),
            _ => (0.0, 1.5 / (row_len as f32).sqrt()),
        };
        let ternary = self.ternary && is_matrix && self.name.contains("_proj");
        let extreme = self.extreme && is_matrix;
        (0..self.shape.iter().product()).map(move |index: usize| {
            let (row, column) = (index / row_len, index % row_len);
            if extreme {
                extreme_value(row, column, random.bell())
            } else if ternary {
                // Each row has one of five scales, and each weight is that scale times -1, 0 or 1.
                let scale = bf16::from_f32(std_dev * (1.0 + (row % 5) as f32 / 8.0)).to_f32();
                scale * ((random.next() % 3) as f32 - 1.0)
            } else {
                mean + std_dev * random.bell()
            }
        })
    }
}

/// Turns the random draw `bell` into a weight of a row that is hard to quantize. The rows cycle through zeros, ties,
/// constants, one sign only, and every scale from huge to subnormal.
fn extreme_value(row: usize, column: usize, bell: f32) -> f32 {
    match row % 64 {
        0 => 0.0,
        1 => (bell * 8.0).round() / 2.0,
        2 => 0.25,
        3 => -0.25,
        4 => bell.abs(),
        5 => -bell.abs(),
        6 => bell * (column / 16 % 2) as f32,
        7 => bell.signum(),
        row => (8..row).fold(bell * 16384.0, |x, _| x / 8.0),
    }
}

impl View for &Weights {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        Cow::Owned(match self.dtype {
            Dtype::F32 => self.values().flat_map(f32::to_le_bytes).collect(),
            Dtype::F16 => self.values().flat_map(|x| f16::from_f32(x).to_le_bytes()).collect(),
            _ => self.values().flat_map(|x| bf16::from_f32(x).to_le_bytes()).collect(),
        })
    }

    fn data_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }
}

/// Lists the tensors of the toy whose `config.json` is `config`.
pub fn weights(config: &Json) -> Vec<Weights> {
    let dtype = match config["torch_dtype"].as_str() {
        Some("float32") => Dtype::F32,
        Some("float16") => Dtype::F16,
        _ => Dtype::BF16,
    };
    let ternary = config["toy_ternary"] == true;
    let extreme = config["toy_extreme"] == true;
    let family = config["model_type"].as_str().unwrap_or_default();
    let zero_centred_norms = family.starts_with("qwen3_5") || family.starts_with("gemma3");
    layout::tensors(config)
        .into_iter()
        .map(|(name, shape)| Weights {
            name,
            shape,
            dtype,
            ternary,
            extreme,
            zero_centred_norms,
        })
        .collect()
}

/// Writes `config.json`, the tokenizer's files and `model.safetensors` into `folder`.
pub fn write(config: &Json, folder: &Path) -> Result<(), Box<dyn Error>> {
    std::fs::create_dir_all(folder)?;
    std::fs::write(folder.join("config.json"), format!("{config:#}"))?;
    let family = config["model_type"].as_str().unwrap_or_default();
    let tokenizer_files = if config["vocab_size"] == 8 {
        vocabulary::smallest()
    } else {
        vocabulary::files(family)
    };
    for (name, contents) in tokenizer_files {
        std::fs::write(folder.join(name), contents)?;
    }
    let weights = weights(config);
    let metadata = Some([("format".into(), "pt".into())].into());
    Ok(safetensors::serialize_to_file(
        weights.iter().map(|tensor| (&tensor.name, tensor)),
        metadata,
        &folder.join("model.safetensors"),
    )?)
}
