//! The [`Simd`] operations in plain Rust, for CPUs that have none of the supported instruction sets. A vector is an
//! array of four lanes.
//!
//! The float kernels and the codebook search run on this implementation. The other encoders and the quantized matrix
//! product have scalar code of their own.

use std::array::from_fn;

use half::{bf16, f16};

use super::simd::Simd;

/// The instruction set that every CPU supports.
#[derive(Clone, Copy, Debug)]
pub struct Portable;

/// Defines methods whose result is computed lane by lane, by a closure that takes the lane's index.
macro_rules! lanewise {
    ($(fn $name:ident($($argument:ident: $ty:ty),*) -> $result:ty { |$lane:pat_param| $body:expr })*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $ty),*) -> $result {
            from_fn(|$lane| $body)
        }
    )*};
}

type F = [f32; 4];
type I = [u32; 4];

impl Simd for Portable {
    const LANES: usize = 4;
    const TILE_VECTORS: usize = 2;
    type F = F;
    type I = I;
    type Mask = [bool; 4];

    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    lanewise! {
        fn splat(x: f32) -> F { |_| x }
        fn add(a: F, b: F) -> F { |i| a[i] + b[i] }
        fn sub(a: F, b: F) -> F { |i| a[i] - b[i] }
        fn mul(a: F, b: F) -> F { |i| a[i] * b[i] }
        fn div(a: F, b: F) -> F { |i| a[i] / b[i] }
        fn mul_add(a: F, b: F, c: F) -> F { |i| a[i] * b[i] + c[i] }
        fn min(a: F, b: F) -> F { |i| if a[i] < b[i] { a[i] } else { b[i] } }
        fn max(a: F, b: F) -> F { |i| if a[i] > b[i] { a[i] } else { b[i] } }
        fn round(a: F) -> F { |i| a[i].round_ties_even() }
        fn less(a: F, b: F) -> [bool; 4] { |i| a[i] < b[i] }
        fn select(mask: [bool; 4], yes: F, no: F) -> F { |i| if mask[i] { yes[i] } else { no[i] } }
        fn truncate(a: F) -> I { |i| a[i] as i32 as u32 }
        fn to_float(a: I) -> F { |i| a[i] as i32 as f32 }
        fn splat_bits(bits: u32) -> I { |_| bits }
        fn and(a: I, b: I) -> I { |i| a[i] & b[i] }
        fn or(a: I, b: I) -> I { |i| a[i] | b[i] }
        fn xor(a: I, b: I) -> I { |i| a[i] ^ b[i] }
        fn even_lanes(a: I, b: I) -> I { |i| [a, b][i / 2][i % 2 * 2] }
        fn odd_lanes(a: I, b: I) -> I { |i| [a, b][i / 2][i % 2 * 2 + 1] }
        fn widen_low_u16(a: I) -> I { |i| a[i / 2] >> (i % 2 * 16) & 0xffff }
        fn add_ints(a: I, b: I) -> I { |i| a[i].wrapping_add(b[i]) }
        fn mul_ints(a: I, b: I) -> I { |i| a[i].wrapping_mul(b[i]) }
        fn shift_left(a: I, bits: u32) -> I { |i| a[i] << bits }
        fn shift_right(a: I, bits: u32) -> I { |i| a[i] >> bits }
        fn low_f16(a: I) -> F { |i| f16::from_bits(a[i] as u16).to_f32() }
    }

    fn any(self, mask: [bool; 4]) -> bool {
        mask.contains(&true)
    }

    fn look_up(self, bytes: I, table: [i8; 16]) -> I {
        bytemuck::cast(bytemuck::cast::<I, [u8; 16]>(bytes).map(|byte| table[usize::from(byte)]))
    }

    fn dot(self, _max_code: u8, codes: &[I], activations: &[u32]) -> I {
        let mut sums = [0i32; 4];
        for (&codes, &activations) in codes.iter().zip(activations) {
            let (codes, activations): ([i8; 16], [i8; 4]) = (bytemuck::cast(codes), bytemuck::cast(activations));
            for (i, code) in codes.into_iter().enumerate() {
                sums[i / 4] += i32::from(code) * i32::from(activations[i % 4]);
            }
        }
        bytemuck::cast(sums)
    }

    #[inline(always)]
    unsafe fn read_transposed(self, first: *const u8, stride: usize) -> [I; 4] {
        // SAFETY: the caller guarantees that 16 bytes of each row can be read.
        from_fn(|j| from_fn(|row| unsafe { first.add(row * stride + 4 * j).cast::<u32>().read_unaligned() }))
    }

    #[inline(always)]
    unsafe fn read_quads(self, first: *const u8, _near: usize, _far: usize) -> I {
        // SAFETY: the caller guarantees that 16 bytes can be read.
        unsafe { first.cast::<I>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn read_f16(self, from: *const u8) -> F {
        // SAFETY: the caller guarantees that four numbers can be read.
        unsafe { from.cast::<[f16; 4]>().read_unaligned() }.map(f16::to_f32)
    }

    #[inline(always)]
    unsafe fn read_bf16(self, from: *const u8) -> F {
        // SAFETY: the caller guarantees that four numbers can be read.
        unsafe { from.cast::<[bf16; 4]>().read_unaligned() }.map(bf16::to_f32)
    }

    #[inline(always)]
    fn store_bytes(self, a: I, to: &mut [i8]) {
        to[..4].copy_from_slice(&a.map(|lane| lane as i8));
    }

    #[inline(always)]
    fn store_f16(self, a: F, to: &mut [[u8; 2]]) {
        to[..4].copy_from_slice(&a.map(|x| f16::from_f32(x).to_le_bytes()));
    }
}
