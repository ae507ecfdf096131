//! IQ4_NL and IQ4_XS: 4-bit codes that index a table of unevenly spaced levels.
//!
//! ```text
//! IQ4_NL  | d: f16 | 16 nibble bytes |                              weight = d·LEVELS[code]
//! IQ4_XS  | d: f16 | 8 × 2 high scale bits | 8 × 4 low scale bits | 8 × 16 nibble bytes |
//!                                                                   weight = d·(scale − 32)·LEVELS[code]
//! ```

use half::f16;

use super::TensorType as T;
use super::codes::{Codes, nibble, read_f16, write_f16, write_nibbles};
use super::direct::reciprocal;
use super::search::{Method, Search, mean_square};

pub(crate) const LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// The code of the level nearest to `x`. A tie goes up.
#[inline(always)]
pub(super) fn nearest_code(x: f32) -> u8 {
    (0..15).map(|i| u8::from(x >= (f32::from(LEVELS[i]) + f32::from(LEVELS[i + 1])) / 2.0)).sum()
}

fn unpack_levels(nibbles: &[u8], levels: &mut [i8]) {
    for (i, level) in levels.iter_mut().enumerate() {
        *level = LEVELS[usize::from(nibble(&nibbles[i / 32 * 16..], i % 32))];
    }
}

pub(super) fn unpack_nl(block: &[u8], codes: &mut Codes) {
    codes.d = read_f16(block, 0);
    unpack_levels(&block[2..], &mut codes.level[..32]);
}

pub(super) fn pack_nl(codes: &Codes, block: &mut [u8]) {
    write_f16(block, 0, codes.d);
    write_nibbles(&std::array::from_fn(|i| nearest_code(f32::from(codes.level[i]))), &mut block[2..]);
}

pub(super) fn unpack_xs(block: &[u8], codes: &mut Codes) {
    codes.d = read_f16(block, 0);
    for (group, scale) in codes.scale[..8].iter_mut().enumerate() {
        let high = block[2 + group / 4] >> (group % 4 * 2) & 3;
        let low = block[4 + group / 2] >> (group % 2 * 4) & 15;
        *scale = (high << 4 | low) as i8 - 32;
    }
    unpack_levels(&block[8..], &mut codes.level);
}

#[inline(always)]
pub(super) fn encode(search: impl Search, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
    let groups = values.as_chunks::<32>().0;
    let mut weights = Vec::with_capacity(values.len());
    match importance {
        None => weights.extend(values.iter().map(|x| x * x)),
        Some(importance) => {
            for (x, v) in groups.iter().zip(importance.chunks_exact(32).cycle()) {
                let spread = 2.0 * mean_square(x);
                weights.extend(x.iter().zip(v).map(|(x, v)| v * (spread + x * x).sqrt()));
            }
        }
    }
    let fits = search.fit::<32>(Method::Table, values, &weights);

    for ((x, fit), block) in groups.iter().zip(fits).zip(bytes.chunks_exact_mut(T::IQ4_NL.block_bytes())) {
        let gain = reciprocal(fit.step).unwrap_or(0.0);
        let mut stored = [0; 32];
        for (code, x) in stored.iter_mut().zip(x) {
            *code = nearest_code(gain * x);
        }
        write_f16(block, 0, f16::from_f32(fit.step));
        write_nibbles(&stored, &mut block[2..]);
    }
}
