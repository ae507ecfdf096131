//! What the AVX2 and AVX-512 code have in common: the two ways in which x86-64 multiplies bytes, as extensions of
//! [`Simd`].
//!
//! Both multiply unsigned bytes with signed ones. The quantized matrix products pass the weights' codes (ggml's quants)
//! as one operand, and a word of four 8-bit activations as the other.

use super::Pair;
use super::simd::{SIGNED, Simd};

/// An instruction set that multiplies bytes with `vpmaddubsw`, which adds each two adjacent products into 16 bits. A
/// 32-bit lane so holds two sums.
pub(crate) trait Maddubs: Simd {
    /// Adds to the 16-bit `sums` the products of the unsigned bytes of `codes` with the four signed bytes of `word`.
    /// The addition wraps.
    fn add_maddubs(self, sums: Self::I, codes: Self::I, word: u32) -> Self::I;
    /// Copies the low 16 bits of each lane into its high 16 bits.
    fn duplicate_low_i16(self, a: Self::I) -> Self::I;
}

impl<S: Maddubs> Maddubs for Pair<S> {
    #[inline(always)]
    fn add_maddubs(self, sums: Self::I, codes: Self::I, word: u32) -> Self::I {
        [
            self.0.add_maddubs(sums[0], codes[0], word),
            self.0.add_maddubs(sums[1], codes[1], word),
        ]
    }

    #[inline(always)]
    fn duplicate_low_i16(self, a: Self::I) -> Self::I {
        [self.0.duplicate_low_i16(a[0]), self.0.duplicate_low_i16(a[1])]
    }
}

/// An instruction set with VNNI, whose `vpdpbusd` multiplies four bytes and adds them to a 32-bit sum in one step.
pub(crate) trait VnniDot: Simd {
    /// Adds to each lane of `sums` the dot product of that lane's four `unsigned` and four `signed` bytes.
    fn dpbusd(self, sums: Self::I, unsigned: Self::I, signed: Self::I) -> Self::I;

    /// Computes [`Simd::dot`] for `T` tokens. Their instructions are interleaved, since each one must wait for the
    /// previous one of the same token.
    #[inline(always)]
    fn dot_tokens<const T: usize>(self, max_code: u8, codes: &[Self::I], tokens: [&[u32]; T]) -> [Self::I; T] {
        let mut start = self.splat_bits(0);
        let plus_128 = self.splat_bits(0x8080_8080);
        // One operand must be unsigned, so signed codes are multiplied with the activations plus 128. That adds 128·Σ
        // codes for every token alike, so the sums start at minus that amount.
        if max_code == SIGNED {
            for &w in codes {
                start = self.dpbusd(start, plus_128, w);
            }
            start = self.mul_ints(start, self.splat_bits(u32::MAX));
        }
        let mut totals = [start; T];
        for (i, &w) in codes.iter().enumerate() {
            for (total, token) in totals.iter_mut().zip(tokens) {
                let a = self.splat_bits(token[i]);
                let (unsigned, signed) = if max_code == SIGNED {
                    (self.xor(a, plus_128), w)
                } else {
                    (w, a)
                };
                *total = self.dpbusd(*total, unsigned, signed);
            }
        }
        totals
    }
}

impl<S: VnniDot> VnniDot for Pair<S> {
    #[inline(always)]
    fn dpbusd(self, sums: Self::I, unsigned: Self::I, signed: Self::I) -> Self::I {
        [
            self.0.dpbusd(sums[0], unsigned[0], signed[0]),
            self.0.dpbusd(sums[1], unsigned[1], signed[1]),
        ]
    }
}

/// Returns how many results of `vpmaddubsw`, for codes up to `max_code`, can be added without overflowing an i16.
pub(crate) const fn max_i16_additions(max_code: u8) -> usize {
    if max_code == SIGNED {
        1
    } else {
        i16::MAX as usize / (2 * 127 * max_code as usize)
    }
}

/// Returns `address`, with its origin hidden from the optimizer. When rows are read side by side, the optimizer would
/// otherwise keep one offset for each row, which is more than there are registers, and load one from the stack before
/// every load of weights.
#[inline(always)]
pub(super) fn opaque(address: *const u8) -> *const u8 {
    let mut number = address.addr();
    // SAFETY: there is no instruction, so the value stays what it was.
    unsafe { std::arch::asm!("/* {} */", inout(reg) number, options(pure, nomem, nostack, preserves_flags)) };
    address.with_addr(number)
}
