//! The id, name and size of every ggml tensor type.

use std::fmt;
use std::str::FromStr;

/// A ggml tensor type, such as [`TensorType::Q4_0`]. A file may also hold ids that ggmill does not know.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TensorType(u32);

macro_rules! tensor_types {
    ($($name:ident = $id:literal, $weights:literal in $bytes:literal;)*) => {
        impl TensorType {
            $(
                #[doc = concat!("Id ", $id, ": blocks of ", $weights, " in ", $bytes, " bytes.")]
                pub const $name: Self = Self($id);
            )*

            pub(crate) const KNOWN: &[Self] = &[$(Self::$name),*];

            /// The name, and the weights and bytes of one block.
            const fn facts(self) -> Option<(&'static str, usize, usize)> {
                match self.0 {
                    $($id => Some((stringify!($name), $weights, $bytes)),)*
                    _ => None,
                }
            }
        }
    };
}

tensor_types! {
    F32 = 0, 1 in 4;
    F16 = 1, 1 in 2;
    Q4_0 = 2, 32 in 18;
    Q4_1 = 3, 32 in 20;
    Q5_0 = 6, 32 in 22;
    Q5_1 = 7, 32 in 24;
    Q8_0 = 8, 32 in 34;
    Q8_1 = 9, 32 in 36;
    Q2_K = 10, 256 in 84;
    Q3_K = 11, 256 in 110;
    Q4_K = 12, 256 in 144;
    Q5_K = 13, 256 in 176;
    Q6_K = 14, 256 in 210;
    Q8_K = 15, 256 in 292;
    IQ2_XXS = 16, 256 in 66;
    IQ2_XS = 17, 256 in 74;
    IQ3_XXS = 18, 256 in 98;
    IQ1_S = 19, 256 in 50;
    IQ4_NL = 20, 32 in 18;
    IQ3_S = 21, 256 in 110;
    IQ2_S = 22, 256 in 82;
    IQ4_XS = 23, 256 in 136;
    I8 = 24, 1 in 1;
    I16 = 25, 1 in 2;
    I32 = 26, 1 in 4;
    I64 = 27, 1 in 8;
    F64 = 28, 1 in 8;
    IQ1_M = 29, 256 in 56;
    BF16 = 30, 1 in 2;
    Q4_0_4_4 = 31, 32 in 18;
    Q4_0_4_8 = 32, 32 in 18;
    Q4_0_8_8 = 33, 32 in 18;
    TQ1_0 = 34, 256 in 54;
    TQ2_0 = 35, 256 in 66;
    MXFP4 = 39, 32 in 17;
    NVFP4 = 40, 64 in 36;
    Q1_0 = 41, 128 in 18;
    Q2_0 = 42, 64 in 18;
    F8_E4M3 = 43, 1 in 1;
}

impl TensorType {
    /// The type that a file means by `id`.
    pub const fn from_id(id: u32) -> Self {
        Self(id)
    }

    /// The number that stands for this type in a file.
    pub const fn id(self) -> u32 {
        self.0
    }

    pub(crate) const fn is_known(self) -> bool {
        self.facts().is_some()
    }

    /// Weights in one block; 1 for an unknown type.
    pub(crate) const fn block_len(self) -> usize {
        if let Some((_, weights, _)) = self.facts() { weights } else { 1 }
    }

    /// Bytes of one block; 0 for an unknown type.
    pub(crate) const fn block_bytes(self) -> usize {
        if let Some((_, _, bytes)) = self.facts() { bytes } else { 0 }
    }

    /// Bytes of `weights` weights, which fill whole blocks.
    pub(crate) const fn bytes_for(self, weights: usize) -> usize {
        weights / self.block_len() * self.block_bytes()
    }

    pub(crate) const fn fits(self, row_len: usize) -> bool {
        row_len.is_multiple_of(self.block_len())
    }

    pub(crate) const fn is_quantized(self) -> bool {
        self.block_len() > 1
    }

    pub(crate) const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.facts() {
            Some((name, ..)) => f.pad(name),
            None => f.pad(&format!("UNKNOWN_{}", self.0)),
        }
    }
}

impl fmt::Debug for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for TensorType {
    type Err = crate::Error;

    /// Accepts a name in any case.
    fn from_str(name: &str) -> crate::Result<Self> {
        let found = Self::KNOWN.iter().find(|ty| ty.to_string().eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| crate::Error::Request(format!("{name:?} is not a tensor type")))
    }
}
