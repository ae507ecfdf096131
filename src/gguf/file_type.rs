//! `general.file_type`: a mix of tensor types, with llama-quantize's name and id.

use std::fmt;
use std::str::FromStr;

use crate::common::error::Error;
use crate::gguf::TensorType as T;

macro_rules! file_types {
    ($($(#[$doc:meta])* $name:ident $(= $id:literal, $base:ident)?;)*) => {
        /// A type of file that ggmill writes. It parses from llama-quantize's names, in any case, and from its ids.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(non_camel_case_types)]
        #[non_exhaustive]
        pub enum FileType {
            $($(#[$doc])* $name,)*
        }

        impl FileType {
            pub(crate) const ALL: &[Self] = &[$(Self::$name),*];

            /// The value of `general.file_type`, and the type of most tensors.
            pub(crate) fn id_and_base(self) -> Option<(u32, T)> {
                match self {
                    $(Self::$name => [$(Some(($id, T::$base)),)? None][0],)*
                }
            }
        }
    };
}

// A new type goes last, since a caller can cast these to numbers.
file_types! {
    /// 32-bit floats.
    F32 = 0, F32;
    /// 16-bit floats.
    F16 = 1, F16;
    /// 16-bit floats with F32's range.
    BF16 = 32, BF16;
    /// 4.5 bits for each weight.
    Q4_0 = 2, Q4_0;
    /// 5 bits for each weight.
    Q4_1 = 3, Q4_1;
    /// 5.5 bits for each weight.
    Q5_0 = 8, Q5_0;
    /// 6 bits for each weight.
    Q5_1 = 9, Q5_1;
    /// 8.5 bits for each weight.
    Q8_0 = 7, Q8_0;
    /// 4.5 bits for each weight, with unevenly spaced levels.
    IQ4_NL = 25, IQ4_NL;
    /// Q4_K, with a few tensors in Q5_K.
    Q4_K_S = 14, Q4_K;
    /// Q4_K, with half of the most sensitive tensors in Q6_K.
    Q4_K_M = 15, Q4_K;
    /// Q5_K throughout.
    Q5_K_S = 16, Q5_K;
    /// Q5_K, with half of the most sensitive tensors in Q6_K.
    Q5_K_M = 17, Q5_K;
    /// 6.56 bits for each weight.
    Q6_K = 18, Q6_K;
    /// 2.06 bits for each weight, for ternary models only.
    TQ2_0 = 37, TQ2_0;
    /// Q4_0, interleaved 4 rows by 4 bytes. Today's llama.cpp does not open this or the next two.
    Q4_0_4_4 = 33, Q4_0_4_4;
    /// Q4_0, interleaved 4 rows by 8 bytes.
    Q4_0_4_8 = 34, Q4_0_4_8;
    /// Q4_0, interleaved 8 rows by 8 bytes.
    Q4_0_8_8 = 35, Q4_0_8_8;
    /// Every tensor keeps its type.
    COPY;
    /// 4.25 bits for each weight, with unevenly spaced levels.
    IQ4_XS = 30, IQ4_XS;
    /// Q3_K throughout: 3.44 bits for each weight.
    Q3_K_S = 11, Q3_K;
    /// Q3_K, with the more sensitive tensors in Q4_K.
    Q3_K_M = 12, Q3_K;
    /// Q3_K, with the more sensitive tensors in Q5_K.
    Q3_K_L = 13, Q3_K;
    /// 2.63 bits for each weight, with the more sensitive tensors in Q3_K.
    Q2_K = 10, Q2_K;
    /// Q2_K, with a few tensors in Q4_K.
    Q2_K_S = 21, Q2_K;
    /// IQ3_S, with some tensors in Q4_K.
    IQ3_M = 27, IQ3_S;
    /// 3.44 bits for each weight, from a codebook.
    IQ3_S = 26, IQ3_S;
    /// IQ3_S, with the less sensitive tensors in IQ3_XXS.
    IQ3_XS = 22, IQ3_S;
    /// 3.06 bits for each weight, from a codebook.
    IQ3_XXS = 23, IQ3_XXS;
    /// 2.56 bits for each weight, from a codebook.
    IQ2_M = 29, IQ2_S;
    /// IQ2_XS, with the more sensitive tensors in IQ3_S.
    IQ2_S = 28, IQ2_XS;
    /// 2.31 bits for each weight, from a codebook.
    IQ2_XS = 20, IQ2_XS;
    /// 2.06 bits for each weight, from a codebook.
    IQ2_XXS = 19, IQ2_XXS;
    /// 1.69 bits for each weight, for ternary models only.
    TQ1_0 = 36, TQ1_0;
    /// Experts in floats of 4 bits, and the rest in Q8_0.
    MXFP4_MOE = 38, MXFP4;
}

/// llama-quantize's other file types.
const OTHERS: &[(u32, &str)] = &[
    (24, "IQ1_S"),
    (31, "IQ1_M"),
    (39, "NVFP4"),
    (40, "Q1_0"),
    (41, "Q2_0"),
    (42, "F8_E4M3"),
];

impl FileType {
    pub(crate) const KEY: &str = "general.file_type";

    /// The names of all the types that ggmill writes, with commas between them.
    pub fn all_names() -> String {
        let names: Vec<String> = Self::ALL.iter().map(Self::to_string).collect();
        names.join(", ")
    }

    pub(crate) fn from_id(id: u32) -> Option<Self> {
        Self::ALL
            .iter()
            .copied()
            .find(|ty| ty.id_and_base().is_some_and(|(own, _)| own == id))
    }

    /// The name of any file type, written by ggmill or not.
    pub(crate) fn name_of(id: u32) -> Option<String> {
        let other = || OTHERS.iter().find(|other| other.0 == id).map(|other| other.1.into());
        Self::from_id(id).map(|ty| ty.to_string()).or_else(other)
    }

    /// The id that llama.cpp gives a file that is mostly of type `base`.
    pub(crate) fn id_for(base: T) -> Option<u32> {
        let (id, _) = base.to_string().parse::<Self>().ok()?.id_and_base()?;
        Some(id)
    }

    /// Whether `word` is meant as a file type, even if one that ggmill cannot write.
    pub fn is_named_by(word: &str) -> bool {
        word.parse::<Self>().is_ok()
            || OTHERS
                .iter()
                .any(|(id, name)| name.eq_ignore_ascii_case(word) || word.parse() == Ok(*id))
    }
}

impl fmt::Display for FileType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl FromStr for FileType {
    type Err = Error;

    fn from_str(word: &str) -> Result<Self, Error> {
        let name = word
            .parse()
            .ok()
            .and_then(Self::name_of)
            .unwrap_or_else(|| word.to_uppercase());
        let named = |name: &str| Self::ALL.iter().copied().find(|ty| ty.to_string() == name);
        // Q3_K, Q4_K and Q5_K stand for their middle sizes.
        let middle = || named(&format!("{name}_M")).filter(|_| name.ends_with("_K"));
        named(&name).or_else(middle).ok_or_else(|| {
            let problem = if OTHERS.iter().any(|other| other.1 == name) {
                format!("ggmill cannot write {name}")
            } else {
                format!("{word:?} is not a type")
            };
            Error::Request(format!(
                "{problem}; the types that ggmill writes are {}",
                Self::all_names()
            ))
        })
    }
}
