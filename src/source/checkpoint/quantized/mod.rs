//! Reads checkpoints whose weights are already quantized, with a file for each scheme.
//!
//! Such a checkpoint stores a matrix as several tensors, such as codes, scales and zero points. [`Scheme::join`]
//! replaces them by one tensor `NAME.weight`, whose rows a [`PackedMatrix`] decodes when they are read. Any scheme that
//! is not listed here is refused from config.json alone, before a weight is fetched.
//!
//! The comments in these files give shapes in PyTorch's order, as the schemes' own libraries do.

mod awq;
mod bitsandbytes;
mod compressed_tensors;
mod fp8;
mod gptq;
mod integers;
mod mxfp4;
mod nvfp4;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::MODEL_CONFIG;
use crate::arch::Config;
use crate::common::error::{InFile, Result};
use crate::gguf::TensorType;
use crate::source::Tensor;
use crate::source::folder::Folder;
use crate::source::segment::{Encoding, Segment};

/// The file in which older versions of NVIDIA's ModelOpt describe their quantization, instead of in config.json.
const MODELOPT_CONFIG: &str = "hf_quant_config.json";

/// A checkpoint's tensors, by their names in the checkpoint.
type Tensors = BTreeMap<String, Tensor>;

/// A matrix in one of the forms that quantization libraries save. Every `rows` lies within the matrix.
pub(in crate::source) trait PackedMatrix: Send + Sync {
    /// Returns the scheme's name for messages, or `None` if it is so fine that rounding it again needs no consent.
    fn lossy_scheme(&self) -> Option<&'static str>;

    /// Returns the GGUF type that holds the values without loss. It is a float type if no quantized one does.
    fn exact_type(&self) -> TensorType;

    /// Dequantizes `rows` into `values`.
    fn decode(&self, rows: Range<usize>, values: &mut [f32]);

    /// Appends `rows` to `blocks`, as blocks of [`Self::exact_type`]. It is called only if that type is quantized.
    fn append_blocks(&self, _rows: Range<usize>, _blocks: &mut Vec<u8>) {
        unreachable!("the matrix has no quantized form in GGUF")
    }

    /// Drops the mapped pages of `rows`, which have been read.
    fn release(&self, rows: Range<usize>);

    /// Splits the matrix into a factor and a matrix whose exact type is quantized, if only that factor keeps it from
    /// having such a type itself.
    fn without_global_scale(&self) -> Option<(Arc<dyn PackedMatrix>, f32)> {
        None
    }
}

/// The way in which a checkpoint is quantized, with the settings that its tensors do not show.
pub(super) enum Scheme {
    /// The weights are floats, FP8 or MXFP4, which their types tell apart. It holds the size of FP8's blocks.
    ByType(Option<fp8::BlockShape>),
    BitsAndBytes,
    Gptq(gptq::Settings),
    Awq(awq::Settings),
    CompressedTensors(compressed_tensors::Settings),
    ModelOpt,
}

/// Words the refusal of the scheme `name`.
fn unsupported(name: &str) -> String {
    format!(
        "the checkpoint is already quantized with {name:.80}, which ggmill cannot decode; use the original, or a copy in FP8, \
         NVFP4, GPTQ, AWQ, compressed-tensors or 4-bit bitsandbytes"
    )
}

impl Scheme {
    /// Finds the scheme of the checkpoint in `folder`, whose config.json is `config`.
    pub fn read(folder: &Folder, config: &Config) -> Result<Self> {
        let config_path = folder.path(MODEL_CONFIG);
        if let Some(settings) = config.optional("quantization_config").in_file(&config_path)? {
            return Self::from_settings(&settings).in_file(&config_path);
        }
        if let Some(settings) = folder.read_json(MODELOPT_CONFIG)? {
            return Self::from_modelopt(&settings).in_file(&folder.path(MODELOPT_CONFIG));
        }
        Self::without_settings(config).in_file(&config_path)
    }

    /// Handles a config with no `quantization_config`. Only MLX quantizes without writing one.
    fn without_settings(config: &Config) -> Result<Self, String> {
        if config.child("quantization")?.optional::<u32>("bits")?.is_some() {
            return Err(unsupported("MLX"));
        }
        Ok(Self::ByType(None))
    }

    /// Reads `quantization_config`.
    fn from_settings(settings: &Config) -> Result<Self, String> {
        match settings.optional::<String>("quant_method")?.as_deref() {
            Some("fp8" | "fbgemm_fp8") => Ok(Self::ByType(settings.optional("weight_block_size")?)),
            Some("mxfp4") => Ok(Self::ByType(None)),
            Some("bitsandbytes") if settings.optional("load_in_8bit")? == Some(true) => {
                Err(unsupported("bitsandbytes (LLM.int8)"))
            }
            Some("bitsandbytes") => Ok(Self::BitsAndBytes),
            Some("gptq") => Ok(Self::Gptq(gptq::Settings::read(settings)?)),
            Some("awq") => Ok(Self::Awq(awq::Settings::read(settings)?)),
            Some("compressed-tensors") => Ok(Self::CompressedTensors(compressed_tensors::Settings::read(settings)?)),
            Some("modelopt") => Self::from_modelopt(settings),
            Some(method) => Err(unsupported(method)),
            None if settings.optional::<String>("quant_algo")?.is_some() => Self::from_modelopt(settings),
            // MLX repeats its settings here, and names no method.
            None if settings.optional::<u32>("bits")?.is_some() => Err(unsupported("MLX")),
            None => Err(unsupported("an unnamed method")),
        }
    }

    /// Reads ModelOpt's settings, which its own file has under `quantization`.
    fn from_modelopt(settings: &Config) -> Result<Self, String> {
        let nested: Option<Config> = settings.optional("quantization")?;
        let algorithm: Option<String> = nested.as_ref().unwrap_or(settings).optional("quant_algo")?;
        match algorithm.as_deref() {
            None | Some("NVFP4" | "W4A16_NVFP4" | "FP8") => Ok(Self::ModelOpt),
            Some(other) => Err(unsupported(&format!("ModelOpt ({other})"))),
        }
    }

    /// Replaces the parts of each quantized matrix in `tensors` by one tensor.
    pub fn join(&self, tensors: &mut Tensors) -> Result<()> {
        let mut fp8_block_shape = None;
        match self {
            Self::ByType(block_shape) => fp8_block_shape = *block_shape,
            Self::BitsAndBytes => bitsandbytes::join(tensors)?,
            Self::Gptq(settings) => settings.join(tensors)?,
            Self::Awq(settings) => settings.join(tensors)?,
            Self::CompressedTensors(settings) => {
                settings.join(tensors)?;
                fp8_block_shape = settings.fp8_block_shape;
            }
            Self::ModelOpt => nvfp4::join_modelopt(tensors)?,
        }
        // NVFP4's scales are FP8 tensors too, so they must have been taken by now.
        fp8::join(tensors, fp8_block_shape)?;
        mxfp4::join(tensors)
    }
}

/// If the tensor `name` holds the shape of a packed matrix, returns the name of the tensor with that matrix's codes. A
/// model cannot be checked without these few bytes, so they are fetched with a file's header.
#[cfg(feature = "hub")]
pub(in crate::source) fn codes_described_by(name: &str) -> Option<String> {
    if let Some((weight, _)) = name.split_once(".quant_state.") {
        return Some(weight.into());
    }
    Some(format!("{}.weight_packed", name.strip_suffix(".weight_shape")?))
}

/// The tensors of one quantized linear layer, which a scheme takes out of the checkpoint's one by one.
struct Module<'a> {
    tensors: &'a mut Tensors,
    /// The start of the tensors' names, such as `model.layers.0.mlp.up_proj`.
    path: String,
    /// The tensor by which the layer was found. Messages about missing parts name it.
    found_by: Tensor,
}

impl Module<'_> {
    /// Calls `join` for each layer that has the tensor `PATH.{marker}`, and adds the result as `PATH.weight`.
    fn join_each(tensors: &mut Tensors, marker: &str, join: impl Fn(&mut Module) -> Result<Tensor>) -> Result<()> {
        Self::join_where(tensors, marker, |_| true, join)
    }

    /// Does the work of [`Self::join_each`], for only those layers whose tensor `PATH.{marker}` passes `is_wanted`.
    fn join_where(
        tensors: &mut Tensors,
        marker: &str,
        is_wanted: impl Fn(&Tensor) -> bool,
        join: impl Fn(&mut Module) -> Result<Tensor>,
    ) -> Result<()> {
        let suffix = format!(".{marker}");
        let marked: Vec<Tensor> = tensors
            .values()
            .filter(|tensor| tensor.name.ends_with(&suffix) && is_wanted(tensor))
            .cloned()
            .collect();
        for found_by in marked {
            let path = found_by.name[..found_by.name.len() - suffix.len()].to_owned();
            let name = format!("{path}.weight");
            let mut joined = join(&mut Module {
                tensors,
                path,
                found_by,
            })?;
            joined.name = name.clone();
            if let Some(duplicate) = tensors.insert(name, joined) {
                return Err(duplicate.error("the checkpoint also has it in a quantized form"));
            }
        }
        Ok(())
    }

    /// Takes the tensor `PATH.{part}`, if there is one.
    fn optional(&mut self, part: &str) -> Option<Tensor> {
        self.tensors.remove(&format!("{}.{part}", self.path))
    }

    /// Takes the tensor `PATH.{part}`, which must exist.
    fn required(&mut self, part: &str) -> Result<Tensor> {
        let missing = self.found_by.error(format!("its layer has no tensor {part}"));
        self.optional(part).ok_or(missing)
    }
}

/// The types that scales may have.
const FLOAT_TYPES: &[TensorType] = &[TensorType::F32, TensorType::F16, TensorType::BF16];

/// Returns the shape `[rows, columns]` of a matrix that is not empty, and has one of `types`.
fn matrix_shape(tensor: &Tensor, types: &[TensorType]) -> Result<[usize; 2]> {
    match tensor.shape[..] {
        [columns, rows] if columns > 0 && rows > 0 && types.contains(&tensor.ty) => Ok([rows, columns]),
        _ => Err(tensor.error("it does not have the type or the dimensions that its quantization scheme calls for")),
    }
}

/// Fails unless `tensor` is a matrix of the shape `expected`, with one of `types`.
fn check_matrix(tensor: &Tensor, types: &[TensorType], expected: [usize; 2]) -> Result<()> {
    let shape = matrix_shape(tensor, types)?;
    if shape != expected {
        return Err(tensor.error(format!(
            "it has the shape {shape:?}, but the layer's other tensors call for {expected:?}"
        )));
    }
    Ok(())
}

/// Reads a tensor that holds exactly `len` floats.
fn floats(tensor: &Tensor, len: usize) -> Result<Vec<f32>> {
    if !tensor.ty.is_float() || tensor.weight_count() != len {
        return Err(tensor.error(format!("it must hold {len} floating-point numbers")));
    }
    let values = tensor.values(0..tensor.row_count());
    tensor.stored_bytes().release();
    Ok(values)
}

/// Builds the tensor that reads `matrix`. `codes` is the largest of its stored tensors, and `shape` is in GGUF's order.
fn packed_tensor(codes: &Tensor, shape: Vec<usize>, matrix: Arc<dyn PackedMatrix>) -> Tensor {
    Tensor {
        ty: matrix.exact_type(),
        segments: vec![Segment {
            bytes: codes.stored_bytes().clone(),
            encoding: Encoding::Packed {
                matrix,
                row_len: shape.first().copied().unwrap_or(1),
                first_row: 0,
                stride: 1,
            },
        }],
        shape,
        ..codes.clone()
    }
}

/// Reads one of the 4-bit codes in `group`, where each byte holds two neighbours, with the first in its low half.
#[inline]
fn fp4_code(group: &[u8], index: usize) -> u8 {
    (group[index / 2] >> (index % 2 * 4)) & 0x0f
}

/// Appends the `N` bytes of such a `group` in GGUF's order, where byte `j` has code `j` in its low half and code `j + N`
/// in its high half.
fn append_fp4_codes<const N: usize>(group: &[u8; N], blocks: &mut Vec<u8>) {
    blocks.extend((0..N).map(|j| fp4_code(group, j) | (fp4_code(group, j + N) << 4)));
}

/// Drops the mapped pages of `rows`, in a tensor that stores `row_count` rows one after another.
fn release_rows(tensor: &Tensor, rows: &Range<usize>, row_count: usize) {
    let bytes = tensor.stored_bytes();
    let row_bytes = bytes.len() / row_count;
    bytes.slice(rows.start * row_bytes..rows.end * row_bytes).release();
}
