//! ggml's block formats, and the table that maps a GGUF type id to a format's codec.
//!
//! Each file holds one format, or a few that differ little. Its header gives the layout of a block, with the field
//! names of ggml's struct, and its code implements the traits of `format.rs`.
#![allow(non_camel_case_types)]

mod fp4;
mod interleaved;
mod iq1;
mod iq2;
mod iq3;
mod iq4_nl;
mod iq4_xs;
mod q1_0;
mod q2_k;
mod q3_k;
mod q4_0;
mod q4_k;
mod q6_k;
mod q8_0;
mod signed_entries;
mod tq1_0;
mod tq2_0;

use crate::codec::Codec;
use crate::floats::Float;

/// Returns the codec of the tensor type that has this id in a GGUF file (its `ggml_type`), or `None` if ggmill cannot
/// decode that type.
#[inline(never)] // If this were inlined into another crate, every kernel would be compiled there.
pub fn codec(id: u32) -> Option<&'static Codec> {
    Some(match id {
        0 => &const { Codec::float("F32", Float::F32) },
        1 => &const { Codec::float("F16", Float::F16) },
        2 => &const { Codec::calibrated::<q4_0::Q4_0>("Q4_0") },
        3 => &const { Codec::calibrated::<q4_0::Q4_1>("Q4_1") },
        6 => &const { Codec::calibrated::<q4_0::Q5_0>("Q5_0") },
        7 => &const { Codec::calibrated::<q4_0::Q5_1>("Q5_1") },
        8 => &const { Codec::calibrated::<q8_0::Q8_0>("Q8_0") },
        10 => &const { Codec::calibrated::<q2_k::Q2_K>("Q2_K") },
        11 => &const { Codec::calibrated::<q3_k::Q3_K>("Q3_K") },
        12 => &const { Codec::calibrated::<q4_k::Q4_K>("Q4_K") },
        13 => &const { Codec::calibrated::<q4_k::Q5_K>("Q5_K") },
        14 => &const { Codec::calibrated::<q6_k::Q6_K>("Q6_K") },
        16 => &const { signed_entries::codec::<iq2::IQ2_XXS>("IQ2_XXS") },
        17 => &const { signed_entries::codec::<iq2::IQ2_XS>("IQ2_XS") },
        18 => &const { signed_entries::codec::<iq3::IQ3_XXS>("IQ3_XXS") },
        19 => &const { Codec::read_only::<iq1::IQ1_S>("IQ1_S") },
        20 => &const { Codec::calibrated::<iq4_nl::IQ4_NL>("IQ4_NL") },
        21 => &const { signed_entries::codec::<iq3::IQ3_S>("IQ3_S") },
        22 => &const { signed_entries::codec::<iq2::IQ2_S>("IQ2_S") },
        23 => &const { Codec::calibrated::<iq4_xs::IQ4_XS>("IQ4_XS") },
        29 => &const { Codec::read_only::<iq1::IQ1_M>("IQ1_M") },
        30 => &const { Codec::float("BF16", Float::BF16) },
        31 => &const { Codec::read_only::<interleaved::Interleaved<4, 4>>("Q4_0_4_4") },
        32 => &const { Codec::read_only::<interleaved::Interleaved<4, 8>>("Q4_0_4_8") },
        33 => &const { Codec::read_only::<interleaved::Interleaved<8, 8>>("Q4_0_8_8") },
        34 => &const { Codec::writable::<tq1_0::TQ1_0>("TQ1_0") },
        35 => &const { Codec::writable::<tq2_0::TQ2_0>("TQ2_0") },
        39 => &const { Codec::writable::<fp4::MXFP4>("MXFP4") },
        40 => &const { Codec::read_only::<fp4::NVFP4>("NVFP4") },
        41 => &const { Codec::read_only::<q1_0::Q1_0>("Q1_0") },
        42 => &const { Codec::read_only::<q1_0::Q2_0>("Q2_0") },
        _ => return None,
    })
}
