//! Reads AWQ's matrices (Lin et al., arXiv 2306.00978), in the layout that AutoAWQ calls GEMM.
//!
//! ```text
//! qweight  i32  [inputs, outputs / 8]    the 4-bit codes, packed along the outputs
//! qzeros   i32  [groups, outputs / 8]    the zero points, packed likewise
//! scales        [groups, outputs]
//! ```

use std::ops::Range;

use super::integers::{self, Shape, Storage, float_at, word_at};
use super::{FLOAT_TYPES, Module, Tensors, check_matrix, matrix_shape, unsupported};
use crate::arch::Config;
use crate::common::error::Result;
use crate::gguf::TensorType;
use crate::source::Tensor;

/// For each of the eight outputs that share a word, the position of its four bits, counted from the lowest.
const NIBBLE_OF_OUTPUT: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// What `quantization_config` says.
pub(in crate::source::checkpoint) struct Settings {
    group_size: i64,
    is_symmetric: bool,
}

impl Settings {
    pub(super) fn read(settings: &Config) -> Result<Self, String> {
        for key in ["version", "format", "checkpoint_format"] {
            if let Some(layout) = settings.optional::<String>(key)?
                && !layout.eq_ignore_ascii_case("gemm")
            {
                return Err(unsupported(&format!("AWQ ({layout})")));
            }
        }
        if settings.optional::<String>("backend")?.as_deref() == Some("llm-awq") {
            return Err(unsupported("AWQ (llm-awq)"));
        }
        let bits: u32 = settings.first_present(&["bits", "w_bit"])?.unwrap_or(4);
        if bits != 4 {
            return Err(unsupported(&format!("AWQ ({bits} bits)")));
        }
        Ok(Self {
            group_size: settings.first_present(&["group_size", "q_group_size"])?.unwrap_or(128),
            is_symmetric: settings.optional("zero_point")? == Some(false),
        })
    }

    pub(super) fn join(&self, tensors: &mut Tensors) -> Result<()> {
        Module::join_each(tensors, "qweight", |module| self.join_layer(module))
    }

    fn join_layer(&self, module: &mut Module) -> Result<Tensor> {
        let codes = module.required("qweight")?;
        let zeros = module.required("qzeros")?;
        let scales = module.required("scales")?;
        let [columns, words] = matrix_shape(&codes, &[TensorType::I32])?;
        let [group_count, _] = matrix_shape(&scales, FLOAT_TYPES)?;
        let rows = NIBBLE_OF_OUTPUT.len() * words;
        check_matrix(&scales, FLOAT_TYPES, [group_count, rows])?;
        check_matrix(&zeros, &[TensorType::I32], [group_count, words])?;
        let groups = integers::column_groups(&codes, /* list */ None, columns, group_count, &[self.group_size])?;
        let shape = Shape {
            rows,
            bits: 4,
            groups,
            group_count,
            is_symmetric: self.is_symmetric,
            has_scattered_groups: false,
        };
        let storage = Awq {
            codes: codes.clone(),
            zeros,
            scales,
        };
        Ok(integers::tensor(&codes, storage, shape))
    }
}

struct Awq {
    codes: Tensor,
    zeros: Tensor,
    scales: Tensor,
}

/// Reads the four bits of `output` in one row of a packed matrix.
#[inline]
fn nibble(packed: &Tensor, stored_row: usize, output: usize) -> u8 {
    let word = word_at(packed, stored_row, output / 8);
    (word >> (4 * NIBBLE_OF_OUTPUT[output % 8])) as u8 & 0x0f
}

impl Storage for Awq {
    const NAME: &'static str = "AWQ";

    #[inline]
    fn code(&self, row: usize, column: usize) -> u8 {
        nibble(&self.codes, column, row)
    }

    fn zero(&self, row: usize, group: usize) -> i32 {
        nibble(&self.zeros, group, row).into()
    }

    fn scale(&self, row: usize, group: usize) -> f32 {
        float_at(&self.scales, group * self.scales.row_len() + row)
    }

    fn release(&self, rows: Range<usize>, row_count: usize) {
        integers::release_transposed([&self.codes, &self.zeros, &self.scales], rows, row_count);
    }
}
