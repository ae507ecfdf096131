//! Rounding with no search, where a block's extremes set its grid: Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0.

use half::f16;

use super::TensorType as T;
use super::codes::Codes;
pub(crate) use super::nibble_blocks::{code_count, has_offset};
use super::search::{extremes, peak};

/// 1/d, or 0 where d is 0. `None` where d is so small that 1/d overflows: its f16 form is then 0, and the codes mean
/// nothing.
#[inline(always)]
pub(super) fn reciprocal(d: f32) -> Option<f32> {
    if d == 0.0 { Some(0.0) } else { Some(1.0 / d).filter(|r| r.is_finite()) }
}

pub(crate) fn encode(ty: T, values: &[f32], bytes: &mut [u8]) {
    let mut codes = Codes::new(ty);
    for (x, block) in values.as_chunks::<32>().0.iter().zip(bytes.chunks_exact_mut(ty.block_bytes())) {
        let count = code_count(ty);
        let (d, levels) = if ty == T::Q8_0 {
            let d = peak(x).abs() / 127.0;
            (d, x.map(|x| (x * reciprocal(d).unwrap_or(0.0)).round() as i8))
        } else if has_offset(ty) {
            let (min, max) = extremes(x);
            let d = (max - min) / f32::from(count - 1);
            codes.m = f16::from_f32(min);
            (d, x.map(|x| (((x - min) * reciprocal(d).unwrap_or(0.0) + 0.5) as i8).min(count - 1)))
        } else {
            let half = count / 2;
            let d = peak(x) / -f32::from(half);
            let code = |x: f32| reciprocal(d).map_or(0, |r| (x * r + (f32::from(half) + 0.5)) as i8);
            (d, x.map(|x| code(x).min(count - 1) - half))
        };
        codes.d = f16::from_f32(d);
        codes.level[..32].copy_from_slice(&levels);
        codes.pack(block);
    }
}
