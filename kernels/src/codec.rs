//! A tensor type's operations as a table of function pointers, much like ggml's type traits.
//!
//! The table in `formats/mod.rs` builds one [`Codec`] for each type, and the root crate decodes, encodes and multiplies
//! only through it. Since the pointers are not generic, the kernels behind them are compiled once, in this crate.

use crate::block::{Codes, Layout};
use crate::floats::Float;
use crate::format::{Calibrated, Format, Writable};
use crate::grid::Grid;
use crate::isa::{Isa, Simd, with_simd};
use crate::rounding::codebook_grid::CodebookFormat;
use crate::rounding::{ScalarRounder, SimdRounder};
use crate::tiles::{self, ActivationFormat, ActivationGroup};
use crate::view::ViewMut;

/// Quantizes values, with an optional importance for each column, into bytes. See [`Codec::encode`].
type Encode = fn(Isa, &[f32], Option<&[f32]>, &mut [u8]);
/// Packs one unpacked block into its bytes. See [`Codec::pack`].
type Pack = fn(&Codes, &mut [u8]);
/// Multiplies quantized weights with 8-bit activations. See [`Codec::multiply`].
type Multiply = fn(Isa, &[u8], &[ActivationGroup], &mut ViewMut);

/// A tensor type that ggmill can decode, with its operations.
pub struct Codec {
    /// ggml's name for the type, such as `Q4_K`.
    pub name: &'static str,
    pub layout: Layout,
    /// How the type is written, or `None` if ggmill only reads it.
    pub encoder: Option<Encoder>,
    storage: Storage,
}

/// How a type stores its weights, with the kernels that read them.
enum Storage {
    /// Each weight is one float.
    Floats(Float),
    /// The weights are quantized in blocks.
    Blocks {
        unpack: fn(&[u8], &mut Codes),
        activations: ActivationFormat,
        multiply: Multiply,
    },
}

/// How a type is written, and what a planner must know before it chooses the type.
pub struct Encoder {
    /// Whether an importance matrix changes the rounding.
    pub uses_importance: bool,
    /// The name of the fallback type, for rows whose length is no multiple of this type's block length.
    pub substitute: &'static str,
    /// The smallest magnitude that the type cannot hold. For a block format, this is the limit of its f16 scales.
    pub limit: f32,
    /// The levels and scales that calibration may choose from, in a type that rounds each weight on its own.
    pub grid: Option<Grid>,
    /// The entries and scales that calibration may choose from, in a type that has a codebook.
    pub codebook: Option<CodebookFormat>,
    method: Method,
}

/// How f32 values become a type's bytes.
enum Method {
    /// Each value is converted to a float type.
    Convert(Float),
    /// The values are quantized in blocks. Only a format that can be calibrated has `pack`.
    Quantize { encode: Encode, pack: Option<Pack> },
}

/// Runs the encoder of `F`, compiled for `isa`.
fn encode<F: Writable>(isa: Isa, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
    match isa {
        Isa::Portable(_) => F::encode(ScalarRounder, values, importance, bytes),
        _ => with_simd!(@vector isa, |s| F::encode(SimdRounder(s), values, importance, bytes)),
    }
}

impl Codec {
    /// Builds the codec of F32, F16 or BF16.
    pub(crate) const fn float(name: &'static str, float: Float) -> Self {
        let method = Method::Convert(float);
        let encoder = Encoder {
            uses_importance: false,
            substitute: name,
            limit: float.limit(),
            grid: None,
            codebook: None,
            method,
        };
        Self {
            name,
            layout: Layout::new(1, float.bytes(), &[]),
            encoder: Some(encoder),
            storage: Storage::Floats(float),
        }
    }

    /// Builds the codec of a block format that ggmill decodes and multiplies, but does not write.
    pub(crate) const fn read_only<F: Format>(name: &'static str) -> Self {
        let activations = ActivationFormat::for_weights(&F::LAYOUT, F::CODES);
        let storage = Storage::Blocks {
            unpack: F::unpack,
            activations,
            multiply: tiles::multiply_quantized::<F>,
        };
        Self {
            name,
            layout: F::LAYOUT,
            encoder: None,
            storage,
        }
    }

    /// Builds the codec of a block format that ggmill also writes.
    pub(crate) const fn writable<F: Writable>(name: &'static str) -> Self {
        Self::with_encoder::<F>(name, None, None, None)
    }

    /// Builds the codec of a block format that ggmill writes, and whose rounding calibration can improve.
    pub(crate) const fn calibrated<F: Calibrated>(name: &'static str) -> Self {
        Self::with_encoder::<F>(name, Some(F::GRID), Some(F::pack), None)
    }

    /// Builds the codec of a block format that ggmill writes, and whose codebook entries calibration can choose.
    pub(crate) const fn with_codebook<F: Writable>(name: &'static str, codebook: CodebookFormat) -> Self {
        Self::with_encoder::<F>(name, None, None, Some(codebook))
    }

    const fn with_encoder<F: Writable>(
        name: &'static str,
        grid: Option<Grid>,
        pack: Option<Pack>,
        codebook: Option<CodebookFormat>,
    ) -> Self {
        let encoder = Encoder {
            uses_importance: F::USES_IMPORTANCE,
            substitute: F::SUBSTITUTE,
            limit: Float::F16.limit(),
            grid,
            codebook,
            method: Method::Quantize {
                encode: encode::<F>,
                pack,
            },
        };
        Self {
            encoder: Some(encoder),
            ..Self::read_only::<F>(name)
        }
    }

    /// Returns the float type of the weights, or `None` for a block format.
    #[inline]
    pub fn as_float(&self) -> Option<Float> {
        match self.storage {
            Storage::Floats(float) => Some(float),
            Storage::Blocks { .. } => None,
        }
    }

    /// Returns how activations must be quantized for [`Codec::multiply`]. A float type gives `None`, since its products
    /// go through [`Isa::multiply_floats`].
    #[inline]
    pub fn activations(&self) -> Option<ActivationFormat> {
        match self.storage {
            Storage::Floats(_) => None,
            Storage::Blocks { activations, .. } => Some(activations),
        }
    }

    /// Computes `out[token][row] = weights[row] · activations[token]` for a block format, and panics for a float type.
    ///
    /// `weights` are whole rows as they lie in the file, and `activations` come from [`Isa::quantize_activations`].
    pub fn multiply(&self, isa: Isa, weights: &[u8], activations: &[ActivationGroup], mut out: ViewMut) {
        let Storage::Blocks { multiply, .. } = self.storage else {
            panic!("{} has no blocks", self.name)
        };
        multiply(isa, weights, activations, &mut out);
    }

    /// Dequantizes `bytes` into `values`. The bytes are whole blocks of rows that are not interleaved.
    pub fn decode(&self, isa: Isa, bytes: &[u8], values: &mut [f32]) {
        let Layout {
            block_len,
            block_bytes,
            group_len,
            ..
        } = self.layout;
        assert_eq!(bytes.len(), self.layout.bytes_for(values.len()));
        match self.storage {
            Storage::Floats(float) => float.decode(isa, bytes, values),
            Storage::Blocks { unpack, .. } => {
                let mut codes = Codes::default();
                for (block, values) in bytes.chunks_exact(block_bytes).zip(values.chunks_exact_mut(block_len)) {
                    unpack(block, &mut codes);
                    codes.dequantize(group_len, values);
                }
            }
        }
    }

    /// Quantizes finite `values` into `bytes`, and panics if the type has no encoder.
    ///
    /// With `importance` (the importance matrix's entry for each column), the values are whole rows; without it, they
    /// are whole blocks.
    pub fn encode(&self, isa: Isa, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
        assert_eq!(bytes.len(), self.layout.bytes_for(values.len()));
        let Some(encoder) = &self.encoder else {
            panic!("{} is only read", self.name)
        };
        match encoder.method {
            Method::Convert(float) => float.encode(isa, values, bytes),
            Method::Quantize { encode, .. } => encode(isa, values, importance, bytes),
        }
    }

    /// Unpacks one block into its scales and levels, and panics for a float type.
    pub fn unpack(&self, block: &[u8]) -> Codes {
        let Storage::Blocks { unpack, .. } = self.storage else {
            panic!("{} has no blocks", self.name)
        };
        let mut codes = Codes::default();
        unpack(block, &mut codes);
        codes
    }

    /// Packs one block, as the inverse of [`Codec::unpack`]. It panics unless the type has an [`Encoder::grid`].
    pub fn pack(&self, codes: &Codes, block: &mut [u8]) {
        let Some(Encoder {
            method: Method::Quantize { pack: Some(pack), .. },
            ..
        }) = self.encoder
        else {
            panic!("{} is not calibrated", self.name)
        };
        pack(codes, block);
    }
}
