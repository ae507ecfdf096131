//! Ways of packing codes into bytes that several formats share.

use half::f16;

#[inline(always)]
pub(crate) fn read_f16(block: &[u8], at: usize) -> f16 {
    f16::from_le_bytes([block[at], block[at + 1]])
}

#[inline(always)]
pub(crate) fn write_f16(block: &mut [u8], at: usize, value: f16) {
    block[at..at + 2].copy_from_slice(&value.to_le_bytes());
}

/// The `width` bits that start at bit `at` of `bytes`, which are one little-endian number. They span at most two bytes.
#[inline(always)]
pub(crate) fn read_bits(bytes: &[u8], at: usize, width: usize) -> u16 {
    let two = u16::from_le_bytes([bytes[at / 8], bytes[(at + width - 1) / 8]]);
    two >> (at % 8) & ((1 << width) - 1)
}

/// The inverse of [`read_bits`], for the low `width` bits of `value`. Those bits of `bytes` must still be zero.
#[inline(always)]
pub(crate) fn write_bits(bytes: &mut [u8], at: usize, width: usize, value: u16) {
    let [low, high] = ((value & ((1 << width) - 1)) << (at % 8)).to_le_bytes();
    bytes[at / 8] |= low;
    bytes[(at + width - 1) / 8] |= high;
}

/// Code `i` of 32 in 16 bytes: the first 16 codes take the low halves, the others the high halves.
#[inline(always)]
pub(crate) fn nibble(bytes: &[u8], i: usize) -> u8 {
    (bytes[i % 16] >> (i / 16 * 4)) & 15
}

/// The inverse of [`nibble`], for the low four bits of each code.
#[inline(always)]
pub(crate) fn write_nibbles(codes: &[u8; 32], bytes: &mut [u8]) {
    for (i, byte) in bytes[..16].iter_mut().enumerate() {
        *byte = codes[i] & 15 | codes[i + 16] << 4;
    }
}

/// Code `i` of 256 two-bit codes: each run of 32 bytes holds four runs of 32 codes, lowest bits first.
#[inline(always)]
pub(crate) fn bit_pair(bytes: &[u8], i: usize) -> u8 {
    (bytes[i / 128 * 32 + i % 32] >> (i / 32 % 4 * 2)) & 3
}

/// The inverse of [`bit_pair`], for the two bits of each code that start at bit `shift`.
#[inline(always)]
pub(crate) fn write_bit_pairs(codes: &[u8; 256], shift: u32, bytes: &mut [u8]) {
    for (codes, bytes) in codes.as_chunks::<128>().0.iter().zip(bytes.as_chunks_mut::<32>().0) {
        for (i, byte) in bytes.iter_mut().enumerate() {
            let pair = |run: usize| (codes[32 * run + i] >> shift & 3) << (2 * run);
            *byte = pair(0) | pair(1) | pair(2) | pair(3);
        }
    }
}
