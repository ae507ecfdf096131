//! One tile of work on one thread, for the best instruction set that the CPU has.
//!
//! A kernel is written once against [`simd::Simd`], and compiled for each instruction set. Most put a different row,
//! or group of weights, in each lane, so that every lane does the scalar steps in the scalar order.

#![allow(unsafe_code)]

/// Runs `$body` with `$simd` bound to the instruction set, in a function that is compiled for it.
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa {
            Isa::Portable($simd) => with_simd!(@run $simd, $body),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2($simd) => with_simd!(@run $simd, $body),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512($simd) | Isa::Vnni($simd, _) => with_simd!(@run $simd, $body),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon($simd) | Isa::Dotprod($simd, _) | Isa::I8mm($simd, ..) => with_simd!(@run $simd, $body),
        }
    };
    (@run $simd:ident, $body:expr) => {
        $simd.run(#[inline(always)] || $body)
    };
}

mod activations;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod elementwise;
mod encode;
mod float_matmul;
#[cfg(target_arch = "aarch64")]
mod neon;
mod pair;
mod portable;
mod quant_matmul;
mod search;
mod simd;
#[cfg(test)]
mod tests;
mod trials;
mod unpack;
mod view;
#[cfg(target_arch = "x86_64")]
mod x86;

use crate::quant::TensorType;
pub(crate) use activations::{ActivationFormat, QuantizedGroup};
pub(crate) use float_matmul::STRIP;
pub(crate) use trials::{Levels, Rounding, TRIALS, Trials};
pub(crate) use view::{View, ViewMut};

/// An instruction set. Holding one proves that this CPU runs it.
///
/// Later members are extensions. Only products of bytes gain from those, so all other kernels use the first member.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Isa {
    Portable(portable::Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Vnni(avx512::Avx512<false>, avx512::Avx512<true>),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon<{ neon::PLAIN }>),
    #[cfg(target_arch = "aarch64")]
    Dotprod(neon::Neon<{ neon::PLAIN }>, neon::Neon<{ neon::DOTPROD }>),
    #[cfg(target_arch = "aarch64")]
    I8mm(neon::Neon<{ neon::PLAIN }>, neon::Neon<{ neon::DOTPROD }>, neon::Neon<{ neon::I8MM }>),
}

impl Isa {
    /// All that this CPU runs, slowest first.
    pub fn available() -> Vec<Self> {
        let mut sets = vec![Some(Self::Portable(portable::Portable))];
        #[cfg(target_arch = "x86_64")]
        sets.extend([
            avx2::Avx2::detect().map(Self::Avx2),
            avx512::Avx512::detect().map(Self::Avx512),
            avx512::Avx512::detect().zip(avx512::Avx512::detect()).map(|(plain, s)| Self::Vnni(plain, s)),
        ]);
        #[cfg(target_arch = "aarch64")]
        if let Some(plain) = neon::Neon::detect() {
            let (dotprod, i8mm) = (neon::Neon::detect(), neon::Neon::detect());
            sets.extend([
                Some(Self::Neon(plain)),
                dotprod.map(|s| Self::Dotprod(plain, s)),
                dotprod.zip(i8mm).map(|(dotprod, s)| Self::I8mm(plain, dotprod, s)),
            ]);
        }
        sets.into_iter().flatten().collect()
    }

    /// The fastest, unless `GGMILL_ISA` names another that this CPU runs.
    pub fn best() -> Self {
        static BEST: std::sync::LazyLock<Isa> = std::sync::LazyLock::new(|| {
            let (sets, wanted) = (Isa::available(), std::env::var("GGMILL_ISA").unwrap_or_default());
            *sets.iter().find(|isa| isa.name() == wanted).unwrap_or(&sets[sets.len() - 1])
        });
        *BEST
    }

    /// The interleaved form of Q4_0 that llama.cpp uses with this instruction set.
    pub fn interleaved_layout(self) -> TensorType {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) | Self::Avx512(_) | Self::Vnni(..) => TensorType::Q4_0_8_8,
            #[cfg(target_arch = "aarch64")]
            Self::I8mm(..) => TensorType::Q4_0_4_8,
            _ => TensorType::Q4_0_4_4,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable(_) => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Vnni(..) => "vnni",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(..) => "neon",
            #[cfg(target_arch = "aarch64")]
            Self::Dotprod(..) => "dotprod",
            #[cfg(target_arch = "aarch64")]
            Self::I8mm(..) => "i8mm",
        }
    }
}
