//! The instruction sets, of which the best that the CPU has is chosen at run time.
//!
//! A kernel is written once against [`simd::Simd`], and compiled for each instruction set. Most put a different row,
//! or group of weights, in each lane, so that every lane does the scalar steps in the scalar order.

#![allow(unsafe_code)]

/// Runs `$body` with `$simd` bound to the instruction set, in a function that is compiled for it.
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa {
            Isa::Portable($simd) => with_simd!(@run $simd, $body),
            vector => with_simd!(@vector vector, |$simd| $body),
        }
    };
    // For a caller that has dealt with `Portable` itself, which spares compiling `$body` for it.
    (@vector $isa:expr, |$simd:ident| $body:expr) => {
        match $isa {
            Isa::Portable(_) => unreachable!("the caller has scalar code for this"),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2($simd) | Isa::AvxVnni($simd, _) => with_simd!(@run $simd, $body),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512($simd) | Isa::Vnni($simd, _) | Isa::Bf16($simd, ..) => with_simd!(@run $simd, $body),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon($simd) | Isa::Dotprod($simd, _) | Isa::I8mm($simd, ..) | Isa::Sve($simd, ..) => with_simd!(@run $simd, $body),
        }
    };
    (@run $simd:ident, $body:expr) => {
        $simd.run(#[inline(always)] || $body)
    };
}

pub(crate) use with_simd;

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
mod bf16;
#[cfg(target_arch = "aarch64")]
mod neon;
mod pair;
mod portable;
mod simd;
#[cfg(target_arch = "aarch64")]
pub(crate) mod sve;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(crate) use pair::Pair;
pub(crate) use portable::Portable;
pub(crate) use simd::{MAX_LANES, SIGNED, Simd};
#[cfg(target_arch = "x86_64")]
pub(crate) use x86::{PairSums, QuadSums, sums_in_16_bits};

/// An instruction set. Holding one proves that this CPU runs it.
///
/// Later members are extensions. Only products gain from those, so all other kernels use the first member.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    Portable(portable::Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2<false>),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(avx2::Avx2<false>, avx2::Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Vnni(avx512::Avx512<false>, avx512::Avx512<true>),
    #[cfg(target_arch = "x86_64")]
    Bf16(avx512::Avx512<false>, avx512::Avx512<true>, bf16::Bf16),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon<{ neon::PLAIN }>),
    #[cfg(target_arch = "aarch64")]
    Dotprod(neon::Neon<{ neon::PLAIN }>, neon::Neon<{ neon::DOTPROD }>),
    #[cfg(target_arch = "aarch64")]
    I8mm(
        neon::Neon<{ neon::PLAIN }>,
        neon::Neon<{ neon::DOTPROD }>,
        neon::Neon<{ neon::I8MM }>,
    ),
    #[cfg(target_arch = "aarch64")]
    Sve(neon::Neon<{ neon::PLAIN }>, neon::Neon<{ neon::DOTPROD }>, sve::Sve),
}

impl Isa {
    /// Block formats take their scalar code here, which defines what is correct.
    pub const PORTABLE: Self = Self::Portable(portable::Portable);
    /// All that this CPU runs, with the best last.
    pub fn available() -> Vec<Self> {
        let mut sets = vec![Some(Self::PORTABLE)];
        #[cfg(target_arch = "x86_64")]
        {
            let avx2 = avx2::Avx2::detect();
            let avx512 = avx512::Avx512::detect();
            let vnni = avx512.zip(avx512::Avx512::detect());
            sets.extend([
                avx2.map(Self::Avx2),
                avx2.zip(avx2::Avx2::detect()).map(|(plain, s)| Self::AvxVnni(plain, s)),
                avx512.map(Self::Avx512),
                // It costs precision, and most often in the model that others are judged against. So it must be asked for.
                (vnni.zip(bf16::Bf16::detect())).map(|((plain, vnni), s)| Self::Bf16(plain, vnni, s)),
                vnni.map(|(plain, s)| Self::Vnni(plain, s)),
            ]);
        }
        #[cfg(target_arch = "aarch64")]
        if let Some(plain) = neon::Neon::detect() {
            let dotprod = neon::Neon::detect();
            let i8mm = neon::Neon::detect();
            sets.extend([
                Some(Self::Neon(plain)),
                dotprod.map(|s| Self::Dotprod(plain, s)),
                dotprod.zip(i8mm).map(|(dotprod, s)| Self::I8mm(plain, dotprod, s)),
            ]);
            if let Some((dotprod, sve)) = dotprod.zip(sve::Sve::detect()) {
                let place = if sve.beats_neon() { sets.len() } else { 2 };
                sets.insert(place, Some(Self::Sve(plain, dotprod, sve)));
            }
        }
        sets.into_iter().flatten().collect()
    }

    /// The last of those, unless `GGMILL_ISA` names another that this CPU runs.
    pub fn best() -> Self {
        static BEST: std::sync::LazyLock<Isa> = std::sync::LazyLock::new(|| {
            let sets = Isa::available();
            let wanted = std::env::var("GGMILL_ISA").unwrap_or_default();
            *sets
                .iter()
                .find(|isa| isa.name() == wanted)
                .unwrap_or(&sets[sets.len() - 1])
        });
        *BEST
    }

    /// Whether products sum a whole block in integers, where its groups have a common unit.
    pub(crate) fn sums_blocks(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        return matches!(self, Self::Avx2(_) | Self::AvxVnni(..));
        #[cfg(not(target_arch = "x86_64"))]
        false
    }

    /// The name of the interleaved form of Q4_0 that llama.cpp uses with this instruction set.
    pub fn interleaved_layout(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) | Self::AvxVnni(..) | Self::Avx512(_) | Self::Vnni(..) | Self::Bf16(..) => "Q4_0_8_8",
            #[cfg(target_arch = "aarch64")]
            Self::I8mm(..) | Self::Sve(..) => "Q4_0_4_8",
            _ => "Q4_0_4_4",
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable(_) => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni(..) => "avxvnni",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Vnni(..) => "vnni",
            #[cfg(target_arch = "x86_64")]
            Self::Bf16(..) => "bf16",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(..) => "neon",
            #[cfg(target_arch = "aarch64")]
            Self::Dotprod(..) => "dotprod",
            #[cfg(target_arch = "aarch64")]
            Self::I8mm(..) => "i8mm",
            #[cfg(target_arch = "aarch64")]
            Self::Sve(..) => "sve",
        }
    }
}
