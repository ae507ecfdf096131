//! Reads the matrices of the compressed-tensors library, which llm-compressor writes for vLLM.
//!
//! One checkpoint may mix several formats, so each layer's is told by its tensors:
//!
//! | Format | Codes | Beside `weight_scale` |
//! |---|---|---|
//! | `pack-quantized` | `weight_packed`: i32, packed along the inputs | `weight_shape`; perhaps `weight_zero_point` and `weight_g_idx` |
//! | `int-quantized` | `weight`: i8 | Perhaps `weight_zero_point` |
//! | `nvfp4-pack-quantized` | `weight_packed`: u8, read in `nvfp4.rs` | `weight_global_scale` |
//! | `float-quantized` | `weight`: FP8, read in `fp8.rs` | |

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::fp8::BlockShape;
use super::integers::{self, Shape, Storage, float_at, packed_number, word_at};
use super::{FLOAT_TYPES, Module, Tensors, check_matrix, floats, matrix_shape, nvfp4, release_rows, unsupported};
use crate::arch::Config;
use crate::common::error::Result;
use crate::gguf::TensorType;
use crate::source::Tensor;

/// The widths of packed codes that can be read.
const BIT_WIDTHS: [usize; 3] = [2, 4, 8];

/// What `quantization_config` says, for all its groups of layers together.
#[derive(Default)]
pub(in crate::source::checkpoint) struct Settings {
    pub(super) fp8_block_shape: Option<BlockShape>,
    /// The sizes that a group of integers may have.
    group_sizes: Vec<i64>,
}

fn unsupported_variant(variant: &str) -> String {
    unsupported(&format!("compressed-tensors ({variant})"))
}

impl Settings {
    pub(super) fn read(settings: &Config) -> Result<Self, String> {
        if settings.child("transform_config")?.entries().next().is_some() {
            return Err(unsupported_variant("with a transform_config"));
        }
        let formats = [settings.child("sparsity_config")?, settings.clone()];
        for format in formats.map(|settings| settings.optional::<String>("format")) {
            if let Some(format) = format?
                && (format.contains("sparse") || format.contains("marlin"))
            {
                return Err(unsupported_variant(&format));
            }
        }

        let groups: BTreeMap<String, Config> = settings.optional("config_groups")?.unwrap_or_default();
        let mut block_shapes = BTreeSet::new();
        let mut group_sizes = Vec::new();
        for group in groups.values() {
            let weights = group.child("weights")?;
            let number_type = weights.optional("type")?.unwrap_or_else(|| "float".to_owned());
            let bits = weights.optional("num_bits")?.unwrap_or(8usize);
            let group_size: Option<i64> = weights.optional("group_size")?;
            let block_shape: Option<BlockShape> = weights.optional("block_structure")?;
            match (&*number_type, bits, group_size) {
                ("float", 8, Some(columns @ 1..)) if block_shape.is_none() => {
                    block_shapes.insert([1, columns as usize]);
                }
                ("float", 8, _) => block_shapes.extend(block_shape),
                ("float", 4, Some(16)) => {}
                ("float", 4, _) => return Err(unsupported_variant("MXFP4")),
                ("int", ..) if BIT_WIDTHS.contains(&bits) && block_shape.is_none() => group_sizes.extend(group_size),
                _ => return Err(unsupported_variant(&format!("{number_type}{bits}"))),
            }
        }
        if block_shapes.len() > 1 {
            return Err(unsupported_variant("with blocks of several sizes"));
        }
        Ok(Self {
            fp8_block_shape: block_shapes.pop_first(),
            group_sizes,
        })
    }

    /// Joins the tensors of every layer that is not in FP8.
    pub(super) fn join(&self, tensors: &mut Tensors) -> Result<()> {
        Module::join_each(tensors, "weight_global_scale", |module| {
            // Unlike ModelOpt's, this global scale divides.
            let divisor = floats(&module.required("weight_global_scale")?, 1)?[0];
            let codes = module.required("weight_packed")?;
            nvfp4::join(codes, module.required("weight_scale")?, 1.0 / divisor)
        })?;
        Module::join_each(tensors, "weight_packed", |module| self.join_packed(module))?;
        let is_int8 = |weight: &Tensor| weight.ty == TensorType::I8;
        Module::join_where(tensors, "weight", is_int8, |module| {
            let codes = module.required("weight")?;
            let [_, columns] = matrix_shape(&codes, &[TensorType::I8])?;
            self.join_integers(module, codes, columns, 8)
        })
    }

    fn join_packed(&self, module: &mut Module) -> Result<Tensor> {
        let codes = module.required("weight_packed")?;
        let shape = module.required("weight_shape")?;
        let [_, words] = matrix_shape(&codes, &[TensorType::I32])?;
        let columns = match (shape.ty, &shape.shape[..]) {
            (TensorType::I32, [2]) => word_at(&shape, 0, 1) as usize,
            (TensorType::I64, [2]) => u64::from_le_bytes(shape.stored_bytes().as_chunks().0[1]) as usize,
            _ => return Err(shape.error("it must hold two integers")),
        };
        let fits = |&bits: &usize| columns.saturating_mul(bits).div_ceil(32) == words;
        let Some(bits) = BIT_WIDTHS.into_iter().find(fits) else {
            return Err(codes.error(format!("its rows do not hold {columns} codes of 2, 4 or 8 bits")));
        };
        self.join_integers(module, codes, columns, bits)
    }

    /// Joins `codes`, whose rows have `columns` codes of `bits` bits, to the layer's scales and zero points.
    fn join_integers(&self, module: &mut Module, codes: Tensor, columns: usize, bits: usize) -> Result<Tensor> {
        let rows = codes.row_count();
        let scales = module.required("weight_scale")?;
        let is_per_tensor = scales.ty.is_float() && scales.weight_count() == 1;
        let group_count = scales.row_len();
        if !is_per_tensor {
            check_matrix(&scales, FLOAT_TYPES, [rows, group_count])?;
        }
        let zeros = module.optional("weight_zero_point");
        if let Some(zeros) = &zeros
            && (zeros.ty != TensorType::I8 || zeros.shape != scales.shape)
        {
            check_matrix(zeros, &[TensorType::I32], [(rows * bits).div_ceil(32), group_count])?;
        }
        let group_list = module.optional("weight_g_idx");
        let groups = integers::column_groups(&codes, group_list.as_ref(), columns, group_count, &self.group_sizes)?;
        let shape = Shape {
            rows,
            bits,
            groups,
            group_count,
            is_symmetric: zeros.is_none(),
            has_scattered_groups: group_list.is_some(),
        };
        let storage = CompressedIntegers {
            codes: codes.clone(),
            zeros,
            scales,
            scales_per_row: if is_per_tensor { 0 } else { group_count },
            bits,
        };
        Ok(integers::tensor(&codes, storage, shape))
    }
}

/// The library's integers are signed. It packs them with half their range added, and they are read in that form.
struct CompressedIntegers {
    codes: Tensor,
    /// Either packed along the outputs, or one signed byte for each scale.
    zeros: Option<Tensor>,
    scales: Tensor,
    /// It is 0 if one scale serves the whole matrix.
    scales_per_row: usize,
    bits: usize,
}

impl Storage for CompressedIntegers {
    const NAME: &'static str = "quantized to integers";

    #[inline]
    fn code(&self, row: usize, column: usize) -> u8 {
        if self.codes.ty == TensorType::I8 {
            return self.codes.stored_bytes()[row * self.codes.row_len() + column] ^ 0x80;
        }
        packed_number(|word| word_at(&self.codes, row, word), column, self.bits)
    }

    fn zero(&self, row: usize, group: usize) -> i32 {
        let middle = 1 << (self.bits - 1);
        match &self.zeros {
            None => middle,
            Some(zeros) if zeros.ty == TensorType::I8 => {
                middle + i32::from(zeros.stored_bytes()[row * self.scales_per_row + group].cast_signed())
            }
            Some(zeros) => packed_number(|word| word_at(zeros, word, group), row, self.bits).into(),
        }
    }

    fn scale(&self, row: usize, group: usize) -> f32 {
        float_at(&self.scales, row * self.scales_per_row + group)
    }

    fn release(&self, rows: Range<usize>, row_count: usize) {
        release_rows(&self.codes, &rows, row_count);
        release_rows(&self.scales, &rows, row_count);
        if let Some(zeros) = &self.zeros {
            release_rows(zeros, &rows, row_count);
        }
    }
}
