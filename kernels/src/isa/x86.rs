//! What the AVX2 and AVX-512 code have in common.

use super::Pair;
use super::simd::{SIGNED, Simd};

/// For an instruction set that multiplies bytes into sums of 16 bits, two to a lane.
pub(crate) trait PairSums: Simd {
    /// `sums` plus the products of the unsigned bytes of `codes` with the four signed ones of `word`. It wraps.
    fn add_pairs(self, sums: Self::I, codes: Self::I, word: u32) -> Self::I;
    /// The low half of each lane, in both halves.
    fn twice_low_half(self, a: Self::I) -> Self::I;
}

impl<S: PairSums> PairSums for Pair<S> {
    #[inline(always)]
    fn add_pairs(self, sums: Self::I, codes: Self::I, word: u32) -> Self::I {
        [
            self.0.add_pairs(sums[0], codes[0], word),
            self.0.add_pairs(sums[1], codes[1], word),
        ]
    }

    #[inline(always)]
    fn twice_low_half(self, a: Self::I) -> Self::I {
        [self.0.twice_low_half(a[0]), self.0.twice_low_half(a[1])]
    }
}

/// For an instruction set with VNNI, which multiplies bytes and sums them in one step.
pub(crate) trait QuadSums: Simd {
    /// `sums` plus the products of each lane's four bytes.
    fn add_quads(self, sums: Self::I, unsigned: Self::I, signed: Self::I) -> Self::I;

    /// [`Simd::dot`] for `T` tokens, whose steps take turns, since each waits for the last.
    #[inline(always)]
    fn dots<const T: usize>(self, top: u8, codes: &[Self::I], tokens: [&[u32]; T]) -> [Self::I; T] {
        let mut start = self.splat_bits(0);
        let raise = self.splat_bits(0x8080_8080);
        // One side must be unsigned, so signed codes meet activations that are raised by 128. What that adds is the
        // same for every token, and the sum starts as far below zero.
        if top == SIGNED {
            for &w in codes {
                start = self.add_quads(start, raise, w);
            }
            start = self.mul_ints(start, self.splat_bits(u32::MAX));
        }
        let mut totals = [start; T];
        for (i, &w) in codes.iter().enumerate() {
            for (total, token) in totals.iter_mut().zip(tokens) {
                let a = self.splat_bits(token[i]);
                let (unsigned, signed) = if top == SIGNED { (self.xor(a, raise), w) } else { (w, a) };
                *total = self.add_quads(*total, unsigned, signed);
            }
        }
        totals
    }
}

impl<S: QuadSums> QuadSums for Pair<S> {
    #[inline(always)]
    fn add_quads(self, sums: Self::I, unsigned: Self::I, signed: Self::I) -> Self::I {
        [
            self.0.add_quads(sums[0], unsigned[0], signed[0]),
            self.0.add_quads(sums[1], unsigned[1], signed[1]),
        ]
    }
}

/// How many `maddubs` results, of codes up to `top`, add up without passing 16 bits.
pub(crate) const fn sums_in_16_bits(top: u8) -> usize {
    if top == SIGNED {
        1
    } else {
        i16::MAX as usize / (2 * 127 * top as usize)
    }
}

/// `address`, with its origin hidden from the optimizer. That would otherwise keep one offset for each of a strip's
/// rows, more than there are registers, and load one from the stack before every load of weights.
#[inline(always)]
pub(super) fn opaque(address: *const u8) -> *const u8 {
    let mut number = address.addr();
    // SAFETY: there is no instruction, so the value stays what it was.
    unsafe { std::arch::asm!("/* {} */", inout(reg) number, options(pure, nomem, nostack, preserves_flags)) };
    address.with_addr(number)
}
