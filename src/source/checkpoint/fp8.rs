//! FP8 weights (E4M3), each multiplied by the scale of the rectangle that it lies in.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};

use crate::arch::Config;

/// Rows and columns that share a scale, if the checkpoint names them. Refuses any other kind of quantized checkpoint.
pub(super) fn scale_block(config: &Config) -> Result<Option<[usize; 2]>, String> {
    let refusal = |method: &str| {
        format!(
            "the checkpoint is already quantized with {method}, which ggmill cannot decode; use the original, or an FP8 copy"
        )
    };
    if config.child("quantization")?.optional::<u32>("bits")?.is_some() {
        return Err(refusal("MLX"));
    }
    let Some(settings) = config.optional::<Config>("quantization_config")? else {
        return Ok(None);
    };
    match settings.optional::<String>("quant_method")?.as_deref() {
        Some("fp8" | "fbgemm_fp8") => settings.optional("weight_block_size"),
        Some("mxfp4") => Ok(None),
        Some("compressed-tensors") => {
            compressed_block(&settings).map_err(|kind| refusal(&format!("compressed-tensors ({kind})")))
        }
        method => Err(refusal(method.unwrap_or("an unnamed method"))),
    }
}

/// That one label covers many ways to store weights. The error says which this is.
fn compressed_block(settings: &Config) -> Result<Option<[usize; 2]>, String> {
    if settings.child("transform_config")?.entries().next().is_some() {
        return Err("with a transform_config".into());
    }
    let groups: BTreeMap<String, Config> = settings.optional("config_groups")?.unwrap_or_default();
    let mut blocks = BTreeSet::new();
    for weights in groups.values().map(|group| group.child("weights")) {
        let weights = weights?;
        let kind = weights.optional("type")?.unwrap_or_else(|| "float".to_owned());
        let bits = weights.optional("num_bits")?.unwrap_or(8u32);
        if (&*kind, bits) != ("float", 8) {
            return Err(format!("{kind}{bits}"));
        }
        let in_groups = weights
            .optional("group_size")?
            .filter(|&columns: &i64| columns > 0)
            .map(|columns| [1, columns as usize]);
        blocks.extend(weights.optional("block_structure")?.or(in_groups));
    }
    if blocks.len() > 1 {
        Err("with blocks of several sizes".into())
    } else {
        Ok(blocks.pop_first())
    }
}

/// One sign bit, four of exponent with a bias of 7, three of mantissa. There is no infinity, and all ones is NaN.
static E4M3: LazyLock<[f32; 256]> = LazyLock::new(|| {
    std::array::from_fn(|byte| {
        let magnitude = match (byte >> 3 & 15, (byte & 7) as f32) {
            (15, 7.0) => f32::NAN,
            (0, mantissa) => mantissa / 512.0,
            (exponent, mantissa) => (8.0 + mantissa) * 2f32.powi(exponent as i32 - 10),
        };
        if byte < 128 { magnitude } else { -magnitude }
    })
});

#[derive(Clone)]
pub(in crate::source) struct Fp8 {
    scales: Arc<[f32]>,
    /// Rows and columns that share a scale.
    block: [usize; 2],
    row_len: usize,
    first_row: usize,
}

impl Fp8 {
    /// Without a `block`, there is one scale for the matrix or one for each row.
    pub(super) fn new(
        scales: Vec<f32>,
        block: Option<[usize; 2]>,
        rows: usize,
        row_len: usize,
    ) -> Result<Self, String> {
        let block = match (scales.len(), block) {
            (1, _) => [rows, row_len],
            (_, Some(block)) => block,
            (_, None) => [1, row_len],
        };
        if block.contains(&0) || scales.len() != rows.div_ceil(block[0]) * row_len.div_ceil(block[1]) {
            return Err(format!(
                "{} scales do not cover {rows} × {row_len} weights in blocks of {block:?}",
                scales.len()
            ));
        }
        Ok(Self {
            scales: scales.into(),
            block,
            row_len,
            first_row: 0,
        })
    }

    pub fn skip_rows(&self, rows: usize) -> Self {
        Self {
            first_row: self.first_row + rows,
            ..self.clone()
        }
    }

    pub fn decode(&self, bytes: &[u8], values: &mut [f32]) {
        let table = &*E4M3;
        let [block_rows, block_columns] = self.block;
        for (row, (bytes, values)) in bytes
            .chunks(self.row_len)
            .zip(values.chunks_mut(self.row_len))
            .enumerate()
        {
            let scales = &self.scales[(self.first_row + row) / block_rows * self.row_len.div_ceil(block_columns)..];
            for ((bytes, values), scale) in bytes
                .chunks(block_columns)
                .zip(values.chunks_mut(block_columns))
                .zip(scales)
            {
                for (value, &byte) in values.iter_mut().zip(bytes) {
                    *value = table[usize::from(byte)] * scale;
                }
            }
        }
    }
}
