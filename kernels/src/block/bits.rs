//! Scalar readers and writers for the bit packings that several ggml block formats share.
//!
//! The files in `formats/` call these to unpack and pack one block. A code is the few bits that are stored for one
//! weight, which ggml calls a quant.

use half::f16;

/// Reads the little-endian f16 at byte offset `at`.
#[inline(always)]
pub(crate) fn read_f16(block: &[u8], at: usize) -> f16 {
    f16::from_le_bytes([block[at], block[at + 1]])
}

/// Writes a little-endian f16 at byte offset `at`.
#[inline(always)]
pub(crate) fn write_f16(block: &mut [u8], at: usize, value: f16) {
    block[at..at + 2].copy_from_slice(&value.to_le_bytes());
}

/// Reads the `width` bits that start at bit `at`, taking `bytes` as one little-endian number. The bits must lie within
/// two bytes.
#[inline(always)]
pub(crate) fn read_bits(bytes: &[u8], at: usize, width: usize) -> u16 {
    let two_bytes = u16::from_le_bytes([bytes[at / 8], bytes[(at + width - 1) / 8]]);
    two_bytes >> (at % 8) & ((1 << width) - 1)
}

/// Writes the low `width` bits of `value` where [`read_bits`] finds them. Those bits of `bytes` must still be zero.
#[inline(always)]
pub(crate) fn write_bits(bytes: &mut [u8], at: usize, width: usize, value: u16) {
    let [low, high] = ((value & ((1 << width) - 1)) << (at % 8)).to_le_bytes();
    bytes[at / 8] |= low;
    bytes[(at + width - 1) / 8] |= high;
}

/// Reads code `i` of the 32 four-bit codes in 16 bytes, as in Q4_0's `qs`: codes 0 to 15 are the low nibbles, and codes
/// 16 to 31 the high nibbles.
#[inline(always)]
pub(crate) fn nibble(bytes: &[u8], i: usize) -> u8 {
    (bytes[i % 16] >> (i / 16 * 4)) & 15
}

/// Writes the low four bits of each code where [`nibble`] finds them.
#[inline(always)]
pub(crate) fn write_nibbles(codes: &[u8; 32], bytes: &mut [u8]) {
    for (i, byte) in bytes[..16].iter_mut().enumerate() {
        *byte = codes[i] & 15 | codes[i + 16] << 4;
    }
}

/// Reads code `i` of the 256 two-bit codes in 64 bytes, as in Q2_K's `qs`. Each 32 bytes hold 128 codes: the first 32
/// in bits 0 and 1 of the bytes, the next 32 in bits 2 and 3, and so on.
#[inline(always)]
pub(crate) fn bit_pair(bytes: &[u8], i: usize) -> u8 {
    (bytes[i / 128 * 32 + i % 32] >> (i / 32 % 4 * 2)) & 3
}

/// Writes the two bits of each code that start at bit `shift` where [`bit_pair`] finds them.
#[inline(always)]
pub(crate) fn write_bit_pairs(codes: &[u8; 256], shift: u32, bytes: &mut [u8]) {
    for (codes, bytes) in codes.as_chunks::<128>().0.iter().zip(bytes.as_chunks_mut::<32>().0) {
        for (i, byte) in bytes.iter_mut().enumerate() {
            let pair = |run: usize| (codes[32 * run + i] >> shift & 3) << (2 * run);
            *byte = pair(0) | pair(1) | pair(2) | pair(3);
        }
    }
}
