//! TQ2_0 and TQ1_0: 256 weights that are each −d, 0 or d. TQ1_0 is read but not written.
//!
//! ```text
//! TQ2_0  | 64 bit-pair bytes | d: f16 |                                      weight = d·(code − 1)
//! TQ1_0  | 32 × 5 trits | 16 × 5 trits | 4 × 4 trits | d: f16 |
//! ```
//!
//! A TQ1_0 byte is a base-3 fraction of 256. Each run of bytes gives all its first digits, then all its second ones.

use half::f16;

use super::TensorType as T;
use super::codes::{Codes, bit_pair, read_f16, write_bit_pairs, write_f16};
use super::direct::reciprocal;

pub(super) fn unpack_tq2_0(block: &[u8], codes: &mut Codes) {
    codes.d = read_f16(block, 64);
    codes.level = std::array::from_fn(|i| bit_pair(block, i) as i8 - 1);
}

#[inline(always)]
pub(super) fn pack_tq2_0(codes: &Codes, block: &mut [u8]) {
    write_bit_pairs(&codes.level.map(|level| (level + 1) as u8), 0, &mut block[..64]);
    write_f16(block, 64, codes.d);
}

pub(super) fn unpack_tq1_0(block: &[u8], codes: &mut Codes) {
    codes.d = read_f16(block, 52);
    let trits = [(0..32, 5), (32..48, 5), (48..52, 4)].into_iter().flat_map(|(run, digits)| {
        let digit_of = |byte: u8, digit: u32| (u16::from(byte.wrapping_mul(3u8.pow(digit))) * 3) >> 8;
        (0..digits).flat_map(move |digit| block[run.clone()].iter().map(move |&byte| digit_of(byte, digit)))
    });
    for (level, trit) in codes.level.iter_mut().zip(trits) {
        *level = trit as i8 - 1;
    }
}

#[inline(always)]
pub(super) fn encode(values: &[f32], bytes: &mut [u8]) {
    let mut codes = Codes::new(T::TQ2_0);
    for (x, block) in values.as_chunks::<256>().0.iter().zip(bytes.chunks_exact_mut(T::TQ2_0.block_bytes())) {
        // Magnitudes order as their bits do, and a maximum of integers compiles to vector code.
        let d = f32::from_bits(x.iter().fold(0, |max, x| x.abs().to_bits().max(max)));
        let gain = reciprocal(d).unwrap_or(0.0);
        for (level, x) in codes.level.iter_mut().zip(x) {
            *level = i8::from(x * gain >= 0.5) - i8::from(x * gain <= -0.5);
        }
        codes.d = f16::from_f32(d);
        pack_tq2_0(&codes, block);
    }
}
