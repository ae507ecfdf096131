//! The tensor types of ggml (`ggml_type`), with the id, name and block layout of each.
//!
//! A type stores each row of a tensor as a sequence of *blocks*, which hold a fixed number of weights in a fixed number
//! of bytes. The code that decodes and encodes a type's blocks is its [`Codec`], in the `ggmill-kernels` crate, and the
//! rest of ggmill reaches it through [`TensorType`]. A type that has no codec can still be listed, measured and copied.

use std::fmt;
use std::str::FromStr;

use ggmill_kernels::{Codec, Encoder, Isa, Layout};

/// A ggml tensor type, such as [`TensorType::Q4_0`]. A file may also hold ids that ggmill does not know.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TensorType(u32);

/// Defines the constants of [`TensorType`] from rows of the form `NAME = id;`. A codec knows its own block layout. The
/// row of a type that has no codec gives it instead, as `NAME = id, WEIGHTS in BYTES;`.
macro_rules! tensor_types {
    ($($name:ident = $id:literal $(, $weights:literal in $bytes:literal)?;)*) => {
        impl TensorType {
            $(
                #[doc = concat!("The type `", stringify!($name), "`, which has the id ", $id, " in a file.")]
                pub const $name: Self = Self($id);
            )*

            /// Every type that ggmill knows by name, in the order of the ids.
            pub(crate) const KNOWN: &[Self] = &[$(Self::$name),*];

            fn name(self) -> Option<&'static str> {
                match self.0 {
                    $($id => Some(stringify!($name)),)*
                    _ => None,
                }
            }

            /// Returns the layout of a type that has no codec. An unknown type gets blocks of one weight and no bytes.
            fn layout_without_codec(self) -> &'static Layout {
                match self.0 {
                    $($($id => &const { Layout::new($weights, $bytes, &[]) },)?)*
                    _ => &const { Layout::new(1, 0, &[]) },
                }
            }
        }
    };
}

tensor_types! {
    F32 = 0;
    F16 = 1;
    Q4_0 = 2;
    Q4_1 = 3;
    Q5_0 = 6;
    Q5_1 = 7;
    Q8_0 = 8;
    Q8_1 = 9, 32 in 36;
    Q2_K = 10;
    Q3_K = 11;
    Q4_K = 12;
    Q5_K = 13;
    Q6_K = 14;
    Q8_K = 15, 256 in 292;
    IQ2_XXS = 16;
    IQ2_XS = 17;
    IQ3_XXS = 18;
    IQ1_S = 19;
    IQ4_NL = 20;
    IQ3_S = 21;
    IQ2_S = 22;
    IQ4_XS = 23;
    I8 = 24, 1 in 1;
    I16 = 25, 1 in 2;
    I32 = 26, 1 in 4;
    I64 = 27, 1 in 8;
    F64 = 28, 1 in 8;
    IQ1_M = 29;
    BF16 = 30;
    Q4_0_4_4 = 31;
    Q4_0_4_8 = 32;
    Q4_0_8_8 = 33;
    TQ1_0 = 34;
    TQ2_0 = 35;
    MXFP4 = 39;
    NVFP4 = 40;
    Q1_0 = 41;
    Q2_0 = 42;
    F8_E4M3 = 43, 1 in 1;
}

impl TensorType {
    /// Returns the type that `id` stands for in a file. The id need not be one that ggmill knows.
    pub const fn from_id(id: u32) -> Self {
        Self(id)
    }

    /// Returns the number that stands for this type in a file.
    pub const fn id(self) -> u32 {
        self.0
    }

    /// Whether ggmill knows the type's name and block layout.
    pub(crate) fn is_known(self) -> bool {
        self.name().is_some()
    }

    /// Whether the type has a codec, so that its weights can be decoded.
    pub(crate) fn is_readable(self) -> bool {
        ggmill_kernels::codec(self.0).is_some()
    }

    /// Returns the type's codec. It panics unless the type [is readable](Self::is_readable).
    pub(crate) fn codec(self) -> &'static Codec {
        ggmill_kernels::codec(self.0).expect("the type was checked to be readable")
    }

    /// Quantizes `values` into `bytes`, with the best instruction set of this CPU. See [`Codec::encode`].
    pub(crate) fn encoder(self) -> Option<&'static Encoder> {
        ggmill_kernels::codec(self.0)?.encoder.as_ref()
    }

    /// Returns the layout of one block.
    pub(crate) fn layout(self) -> &'static Layout {
        match ggmill_kernels::codec(self.0) {
            Some(codec) => &codec.layout,
            None => self.layout_without_codec(),
        }
    }

    /// The number of weights in one block, which is 1 for the types that are not quantized.
    pub(crate) fn block_len(self) -> usize {
        self.layout().block_len
    }

    /// The size of one block, in bytes.
    pub(crate) fn block_bytes(self) -> usize {
        self.layout().block_bytes
    }

    /// Returns the size in bytes of a number of weights, which must fill whole blocks.
    pub(crate) fn bytes_for(self, weights: usize) -> usize {
        self.layout().bytes_for(weights)
    }

    /// Whether a row of `row_len` weights divides into whole blocks.
    pub(crate) fn fits(self, row_len: usize) -> bool {
        row_len.is_multiple_of(self.block_len())
    }

    pub(crate) fn is_quantized(self) -> bool {
        self.block_len() > 1
    }

    /// Whether this is one of the three float types that ggmill computes with.
    pub(crate) fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// Whether the type stores each weight as -1, 0 or 1, times a scale.
    pub(crate) fn is_ternary(self) -> bool {
        matches!(self, Self::TQ1_0 | Self::TQ2_0)
    }

    /// Whether an importance matrix (imatrix) changes how weights are rounded to this type.
    pub(crate) fn uses_importance(self) -> bool {
        self.encoder().is_some_and(|encoder| encoder.uses_importance)
    }

    /// Whether ggmill writes this type by taking four or eight weights at a time from a codebook, as in IQ2 and IQ3.
    pub(crate) fn has_codebook(self) -> bool {
        self.encoder().is_some_and(|encoder| encoder.codebook.is_some())
    }

    /// The number of rows whose blocks are interleaved with each other. It is 1 except in Q4_0_4_4, Q4_0_4_8 and
    /// Q4_0_8_8.
    pub(crate) fn interleaved_rows(self) -> usize {
        self.layout().interleaved_rows()
    }

    pub(crate) fn is_interleaved(self) -> bool {
        self.interleaved_rows() > 1
    }

    /// Returns the type that holds the same values without interleaving. All interleaved types are forms of Q4_0.
    pub(crate) fn plain(self) -> Self {
        if self.is_interleaved() { Self::Q4_0 } else { self }
    }

    /// Dequantizes whole blocks into `values`, with the best instruction set of this CPU. See [`Codec::decode`].
    pub(crate) fn decode(self, bytes: &[u8], values: &mut [f32]) {
        self.codec().decode(Isa::best(), bytes, values);
    }

    /// See [`Codec::encode`].
    pub(crate) fn encode(self, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
        self.codec().encode(Isa::best(), values, importance, bytes);
    }

    /// Returns the index of the first weight in `bytes` that is NaN or infinite, or whose block has such a scale.
    pub(crate) fn first_non_finite(self, bytes: &[u8]) -> Option<usize> {
        match ggmill_kernels::codec(self.0).and_then(Codec::as_float) {
            Some(float) => float.first_non_finite(bytes),
            None => self.layout().first_non_finite_scale(bytes),
        }
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.pad(name),
            None => f.pad(&format!("UNKNOWN_{}", self.0)),
        }
    }
}

impl fmt::Debug for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl serde::Serialize for TensorType {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl FromStr for TensorType {
    type Err = crate::Error;

    /// Parses a type's name, in upper or lower case.
    fn from_str(name: &str) -> crate::Result<Self> {
        for &ty in Self::KNOWN {
            if ty.name().is_some_and(|known| known.eq_ignore_ascii_case(name)) {
                return Ok(ty);
            }
        }
        Err(crate::Error::Request(format!("{name:?} is not a tensor type")))
    }
}
