//! What the AVX2 and AVX-512 code have in common.

use super::simd::SIGNED;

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
