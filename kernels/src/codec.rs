//! A type's operations as plain function pointers, so that their code is compiled once, in this crate.

use crate::block::{Codes, Layout};
use crate::floats::Float;
use crate::format::{Calibrated, Format, Writable};
use crate::grid::Grid;
use crate::isa::{Isa, Simd, with_simd};
use crate::rounding::{Lanes, Scalar};
use crate::tiles::{self, ActivationFormat, QuantizedGroup};
use crate::view::ViewMut;

type Encode = fn(Isa, &[f32], Option<&[f32]>, &mut [u8]);
type Pack = fn(&Codes, &mut [u8]);
type Multiply = fn(Isa, &[u8], &[QuantizedGroup], &mut ViewMut);

/// A tensor type that ggmill can decode.
pub struct Codec {
    pub name: &'static str,
    pub layout: Layout,
    /// `None` for a type that is only read.
    pub encoder: Option<Encoder>,
    storage: Storage,
}

enum Storage {
    Floats(Float),
    Blocks {
        unpack: fn(&[u8], &mut Codes),
        activations: ActivationFormat,
        multiply: Multiply,
    },
}

/// How a type is written.
pub struct Encoder {
    /// Whether an importance matrix changes the rounding.
    pub uses_importance: bool,
    /// The name of the type that stands in for this one in rows that its blocks do not divide.
    pub substitute: &'static str,
    /// The smallest magnitude that the type cannot hold.
    pub limit: f32,
    /// `None` for a type that is not calibrated.
    pub grid: Option<Grid>,
    method: Method,
}

enum Method {
    Narrow(Float),
    Round { encode: Encode, pack: Option<Pack> },
}

fn encode<F: Writable>(isa: Isa, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
    match isa {
        Isa::Portable(_) => F::encode(Scalar, values, importance, bytes),
        _ => with_simd!(@vector isa, |s| F::encode(Lanes(s), values, importance, bytes)),
    }
}

impl Codec {
    pub(crate) const fn float(name: &'static str, float: Float) -> Self {
        let method = Method::Narrow(float);
        let encoder = Encoder {
            uses_importance: false,
            substitute: name,
            limit: float.limit(),
            grid: None,
            method,
        };
        Self {
            name,
            layout: Layout::new(1, float.bytes(), &[]),
            encoder: Some(encoder),
            storage: Storage::Floats(float),
        }
    }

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

    pub(crate) const fn writable<F: Writable>(name: &'static str) -> Self {
        Self::with_encoder::<F>(name, None, None)
    }

    pub(crate) const fn calibrated<F: Calibrated>(name: &'static str) -> Self {
        Self::with_encoder::<F>(name, Some(F::GRID), Some(F::pack))
    }

    const fn with_encoder<F: Writable>(name: &'static str, grid: Option<Grid>, pack: Option<Pack>) -> Self {
        let encoder = Encoder {
            uses_importance: F::USES_IMPORTANCE,
            substitute: F::SUBSTITUTE,
            limit: Float::F16.limit(),
            grid,
            method: Method::Round {
                encode: encode::<F>,
                pack,
            },
        };
        Self {
            encoder: Some(encoder),
            ..Self::read_only::<F>(name)
        }
    }

    /// `None` for a block format.
    #[inline]
    pub fn as_float(&self) -> Option<Float> {
        match self.storage {
            Storage::Floats(float) => Some(float),
            Storage::Blocks { .. } => None,
        }
    }

    /// How [`Codec::multiply`] wants its activations. `None` for floats, which go through [`Isa::multiply_floats`].
    #[inline]
    pub fn activations(&self) -> Option<ActivationFormat> {
        match self.storage {
            Storage::Floats(_) => None,
            Storage::Blocks { activations, .. } => Some(activations),
        }
    }

    /// `out[token][row] = weights[row] · activations[token]`, for a block format.
    pub fn multiply(&self, isa: Isa, weights: &[u8], activations: &[QuantizedGroup], mut out: ViewMut) {
        let Storage::Blocks { multiply, .. } = self.storage else {
            panic!("{} has no blocks", self.name)
        };
        multiply(isa, weights, activations, &mut out);
    }

    /// Decodes whole blocks of plain rows.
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
                    codes.values(group_len, values);
                }
            }
        }
    }

    /// Encodes finite `values` as a type that has an encoder. With `importance` (one entry for each column), they are
    /// whole rows; without, whole blocks.
    pub fn encode(&self, isa: Isa, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
        assert_eq!(bytes.len(), self.layout.bytes_for(values.len()));
        let Some(encoder) = &self.encoder else {
            panic!("{} is only read", self.name)
        };
        match encoder.method {
            Method::Narrow(float) => float.encode(isa, values, bytes),
            Method::Round { encode, .. } => encode(isa, values, importance, bytes),
        }
    }

    /// One block of a block format.
    pub fn unpack(&self, block: &[u8]) -> Codes {
        let Storage::Blocks { unpack, .. } = self.storage else {
            panic!("{} has no blocks", self.name)
        };
        let mut codes = Codes::default();
        unpack(block, &mut codes);
        codes
    }

    /// The inverse of [`Codec::unpack`], for a format that has a grid.
    pub fn pack(&self, codes: &Codes, block: &mut [u8]) {
        let Some(Encoder {
            method: Method::Round { pack: Some(pack), .. },
            ..
        }) = self.encoder
        else {
            panic!("{} is not calibrated", self.name)
        };
        pack(codes, block);
    }
}
