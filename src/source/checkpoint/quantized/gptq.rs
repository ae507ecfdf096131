//! Reads GPTQ's matrices (Frantar et al., arXiv 2210.17323), as GPTQModel and AutoGPTQ save them.
//!
//! ```text
//! qweight  i32  [inputs · bits / 32, outputs]    the codes, packed along the inputs
//! qzeros   i32  [groups, outputs · bits / 32]    the zero points, packed along the outputs
//! scales        [groups, outputs]
//! g_idx    i32  [inputs]                         the group of each input
//! ```

use std::ops::Range;

use super::integers::{self, Shape, Storage, float_at, packed_number, word_at};
use super::{FLOAT_TYPES, Module, Tensors, check_matrix, matrix_shape, unsupported};
use crate::arch::Config;
use crate::common::error::Result;
use crate::gguf::TensorType;
use crate::source::Tensor;

/// The widths of codes that the libraries write.
const BIT_WIDTHS: [usize; 4] = [2, 3, 4, 8];

/// What `quantization_config` says. The width of the codes may differ from layer to layer, so it is not taken from here.
pub(in crate::source::checkpoint) struct Settings {
    group_size: i64,
    is_symmetric: bool,
    has_scattered_groups: bool,
    /// Whether each zero point is stored minus 1, as in the first version of the format.
    lowers_zeros: bool,
}

impl Settings {
    pub(super) fn read(settings: &Config) -> Result<Self, String> {
        let is_set = |key| Ok::<_, String>(settings.optional(key)? == Some(true));
        let format: Option<String> = settings.first_present(&["checkpoint_format", "format"])?;
        let lowers_zeros = match format.as_deref() {
            _ if is_set("is_marlin_format")? => return Err(unsupported("GPTQ (marlin)")),
            None | Some("gptq") => true,
            Some("gptq_v2") => false,
            Some(other) => return Err(unsupported(&format!("GPTQ ({other})"))),
        };
        if let Some(packing) = settings.optional::<String>("pack_dtype")?
            && !packing.ends_with("int32")
        {
            return Err(unsupported(&format!("GPTQ (packed in {packing})")));
        }
        // GPTQModel can rotate the activations, which the weights alone do not show.
        if let Some(rotation) = settings.optional::<String>("rotation")? {
            return Err(unsupported(&format!("GPTQ (with the rotation {rotation})")));
        }
        let group_size = settings.optional("group_size")?.unwrap_or(128);
        Ok(Self {
            group_size,
            is_symmetric: settings.optional("sym")?.unwrap_or(true),
            has_scattered_groups: is_set("desc_act")? && !is_set("static_groups")? && group_size > 0,
            lowers_zeros,
        })
    }

    pub(super) fn join(&self, tensors: &mut Tensors) -> Result<()> {
        Module::join_each(tensors, "qweight", |module| self.join_layer(module))
    }

    fn join_layer(&self, module: &mut Module) -> Result<Tensor> {
        let codes = module.required("qweight")?;
        let zeros = module.required("qzeros")?;
        let scales = module.required("scales")?;
        let [code_words, rows] = matrix_shape(&codes, &[TensorType::I32])?;
        let [group_count, zero_words] = matrix_shape(&zeros, &[TensorType::I32])?;
        check_matrix(&scales, FLOAT_TYPES, [group_count, rows])?;
        let Some(bits) = BIT_WIDTHS.into_iter().find(|bits| rows * bits == 32 * zero_words) else {
            return Err(zeros.error(format!("it does not hold {rows} zero points of 2, 3, 4 or 8 bits")));
        };
        let columns = 32 * code_words / bits;
        let group_list = module.optional("g_idx");
        let groups = integers::column_groups(&codes, group_list.as_ref(), columns, group_count, &[self.group_size])?;
        drop_empty_bias(module);

        let shape = Shape {
            rows,
            bits,
            groups,
            group_count,
            is_symmetric: self.is_symmetric,
            has_scattered_groups: self.has_scattered_groups,
        };
        let storage = Gptq {
            codes: codes.clone(),
            zeros,
            scales,
            bits,
            lowers_zeros: self.lowers_zeros,
        };
        Ok(integers::tensor(&codes, storage, shape))
    }
}

/// Removes the bias of zeros that AutoGPTQ saves even for a layer that has none.
fn drop_empty_bias(module: &mut Module) {
    if let Some(bias) = module.optional("bias")
        && bias.stored_bytes().iter().any(|&byte| byte != 0)
    {
        module.tensors.insert(bias.name.clone(), bias);
    }
}

struct Gptq {
    codes: Tensor,
    zeros: Tensor,
    scales: Tensor,
    bits: usize,
    lowers_zeros: bool,
}

impl Storage for Gptq {
    const NAME: &'static str = "GPTQ";

    #[inline]
    fn code(&self, row: usize, column: usize) -> u8 {
        packed_number(|word| word_at(&self.codes, word, row), column, self.bits)
    }

    fn zero(&self, row: usize, group: usize) -> i32 {
        let word = |word| word_at(&self.zeros, group, word);
        let max_code = (1u32 << self.bits) - 1;
        if !self.lowers_zeros {
            return packed_number(word, row, self.bits).into();
        }
        if !32usize.is_multiple_of(self.bits) {
            return (i32::from(packed_number(word, row, self.bits)) + 1) & max_code as i32;
        }
        // GPTQModel subtracts the ones from a whole word, so a zero point of 0 has borrowed from its neighbour.
        let ones = u32::MAX / max_code;
        packed_number(|index| word(index).wrapping_add(ones), row, self.bits).into()
    }

    fn scale(&self, row: usize, group: usize) -> f32 {
        float_at(&self.scales, group * self.scales.row_len() + row)
    }

    fn release(&self, rows: Range<usize>, row_count: usize) {
        integers::release_transposed([&self.codes, &self.zeros, &self.scales], rows, row_count);
    }
}
