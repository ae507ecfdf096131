//! Q6_K: 256 weights of 6 bits, in 16 groups with a signed 8-bit scale each.
//!
//! ```text
//! | 128 low-bit bytes | 64 bit-pair bytes (the top two bits) | 16 × scale: i8 | d: f16 |
//! weight = d·scale·(code − 32)
//! ```
//!
//! Each 64 low-bit bytes hold 64 codes in their low halves and the next 64 in their high halves.

use half::f16;

use super::TensorType as T;
use super::codes::{Codes, bit_pair, read_f16, write_bit_pairs, write_f16};
use super::search::{Method, NEGLIGIBLE, Search, nearest, peak};

pub(super) fn unpack(block: &[u8], codes: &mut Codes) {
    codes.d = read_f16(block, 208);
    codes.scale.copy_from_slice(bytemuck::cast_slice(&block[192..208]));
    codes.level = std::array::from_fn(|i| {
        let low = block[i / 128 * 64 + i % 64] >> (i / 64 % 2 * 4) & 15;
        (bit_pair(&block[128..], i) << 4 | low) as i8 - 32
    });
}

#[inline(always)]
pub(super) fn pack(codes: &Codes, block: &mut [u8]) {
    let stored = codes.level.map(|level| (level + 32) as u8);
    for (stored, low_bits) in stored.as_chunks::<128>().0.iter().zip(block.as_chunks_mut::<64>().0) {
        for (i, byte) in low_bits.iter_mut().enumerate() {
            *byte = stored[i] & 15 | stored[i + 64] << 4;
        }
    }
    write_bit_pairs(&stored, 4, &mut block[128..192]);
    block[192..208].copy_from_slice(bytemuck::cast_slice(&codes.scale));
    write_f16(block, 208, codes.d);
}

#[inline(always)]
pub(super) fn encode(search: impl Search, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
    const METHOD: Method = Method::Symmetric(32.0);
    let weights = match importance {
        None => values.iter().map(|x| x * x).collect(),
        Some(importance) => importance.repeat(values.len() / importance.len()),
    };
    let fits = search.fit::<16>(METHOD, values, &weights);

    let mut codes = Codes::new(T::Q6_K);
    let blocks = bytes.chunks_exact_mut(T::Q6_K.block_bytes());
    for ((x, fits), block) in values.as_chunks::<256>().0.iter().zip(fits.as_chunks::<16>().0).zip(blocks) {
        let largest = peak(&fits.map(|fit| fit.step));
        if largest.abs() < NEGLIGIBLE {
            block.fill(0);
            continue;
        }
        let gain = -128.0 / largest;
        codes.d = f16::from_f32(1.0 / gain);
        codes.scale = fits.map(|fit| nearest(gain * fit.step).min(127) as i8);
        let d = codes.d.to_f32();
        for (group, (x, levels)) in x.as_chunks::<16>().0.iter().zip(codes.level.as_chunks_mut::<16>().0).enumerate() {
            let step = d * f32::from(codes.scale[group]);
            if step == 0.0 {
                fits[group].levels(METHOD, x, levels);
            } else {
                search.round(x, (step, 0.0), [-32, 31], levels);
            }
        }
        pack(&codes, block);
    }
}
