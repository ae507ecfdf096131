//! A file for each block format and its close kin, and the one table that gives them their ids.
#![allow(non_camel_case_types)]

mod interleaved;
mod iq4_nl;
mod iq4_xs;
mod q2_k;
mod q3_k;
mod q4_0;
mod q4_k;
mod q6_k;
mod q8_0;
mod tq1_0;
mod tq2_0;

use crate::codec::Codec;
use crate::floats::Float;

/// The codec of the type that has this id in a GGUF file.
#[inline(never)] // Inlined into another crate, it would have every kernel compiled there.
pub fn codec(id: u32) -> Option<&'static Codec> {
    Some(match id {
        0 => &const { Codec::float("F32", Float::F32) },
        1 => &const { Codec::float("F16", Float::F16) },
        2 => &const { Codec::writable::<q4_0::Q4_0>("Q4_0") },
        3 => &const { Codec::writable::<q4_0::Q4_1>("Q4_1") },
        6 => &const { Codec::writable::<q4_0::Q5_0>("Q5_0") },
        7 => &const { Codec::writable::<q4_0::Q5_1>("Q5_1") },
        8 => &const { Codec::writable::<q8_0::Q8_0>("Q8_0") },
        10 => &const { Codec::read_only::<q2_k::Q2_K>("Q2_K") },
        11 => &const { Codec::read_only::<q3_k::Q3_K>("Q3_K") },
        12 => &const { Codec::writable::<q4_k::Q4_K>("Q4_K") },
        13 => &const { Codec::writable::<q4_k::Q5_K>("Q5_K") },
        14 => &const { Codec::writable::<q6_k::Q6_K>("Q6_K") },
        20 => &const { Codec::writable::<iq4_nl::IQ4_NL>("IQ4_NL") },
        23 => &const { Codec::read_only::<iq4_xs::IQ4_XS>("IQ4_XS") },
        30 => &const { Codec::float("BF16", Float::BF16) },
        31 => &const { Codec::read_only::<interleaved::Interleaved<4, 4>>("Q4_0_4_4") },
        32 => &const { Codec::read_only::<interleaved::Interleaved<4, 8>>("Q4_0_4_8") },
        33 => &const { Codec::read_only::<interleaved::Interleaved<8, 8>>("Q4_0_8_8") },
        34 => &const { Codec::read_only::<tq1_0::TQ1_0>("TQ1_0") },
        35 => &const { Codec::writable::<tq2_0::TQ2_0>("TQ2_0") },
        _ => return None,
    })
}
