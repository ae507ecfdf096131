//! Q8_0: 32 weights of 8 bits.
//!
//! ```text
//! | d: f16 | 32 × i8 |      weight = d·code
//! ```

use super::codes::{Codes, read_f16, write_f16};

pub(super) fn unpack(block: &[u8], codes: &mut Codes) {
    codes.d = read_f16(block, 0);
    codes.level[..32].copy_from_slice(bytemuck::cast_slice(&block[2..]));
}

pub(super) fn pack(codes: &Codes, block: &mut [u8]) {
    write_f16(block, 0, codes.d);
    block[2..].copy_from_slice(bytemuck::cast_slice(&codes.level[..32]));
}
