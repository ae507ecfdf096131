//! Q2_K and Q3_K, which ggmill reads but does not write: 256 weights in 16 groups.
//!
//! ```text
//! Q2_K  | 16 × (4 offset bits, 4 scale bits) | 64 bit-pair bytes | d: f16 | m: f16 |
//!                                                            weight = d·scale·code − m·offset
//! Q3_K  | 32 third-bit bytes | 64 bit-pair bytes | 8 low scale bytes | 4 high scale bytes | d: f16 |
//!                                                            weight = d·(scale − 32)·(code − 4)
//! ```

use super::codes::{Codes, bit_pair, read_f16};

pub(super) fn unpack_q2_k(block: &[u8], codes: &mut Codes) {
    (codes.d, codes.m) = (read_f16(block, 80), read_f16(block, 82));
    codes.scale = std::array::from_fn(|group| (block[group] & 15) as i8);
    codes.offset = std::array::from_fn(|group| -((block[group] >> 4) as i8));
    codes.level = std::array::from_fn(|i| bit_pair(&block[16..], i) as i8);
}

pub(super) fn unpack_q3_k(block: &[u8], codes: &mut Codes) {
    codes.d = read_f16(block, 108);
    codes.scale = std::array::from_fn(|group| {
        let low = block[96 + group % 8] >> (group / 8 * 4) & 15;
        let high = block[104 + group % 4] >> (group / 4 * 2) & 3;
        (high << 4 | low) as i8 - 32
    });
    codes.level = std::array::from_fn(|i| ((block[i % 32] >> (i / 32) & 1) << 2 | bit_pair(&block[32..], i)) as i8 - 4);
}
