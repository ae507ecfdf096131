//! The vector operations that the kernels need from an instruction set.
//!
//! Everything that takes a `Simd` must be `#[inline(always)]`, closures too. Otherwise it is compiled without the
//! instruction set, and each operation becomes a call.

use bytemuck::Pod;

/// The most lanes that any instruction set has.
pub(crate) const MAX_LANES: usize = 32;

/// As the `top` of [`Simd::dot`]: the codes are signed bytes.
pub(crate) const SIGNED: u8 = 255;

pub(crate) trait Simd: Copy {
    const LANES: usize;
    /// How many vectors wide a float tile of six rows can be, with all its sums in registers.
    const TILE_VECTORS: usize;
    /// Whether registers remain for that tile to take four steps at a time.
    const UNROLLS_TILE: bool = true;
    /// Whether a shift by a constant saves more than unrolling the loops that unpack costs in registers.
    const UNROLLS_RUNS: bool = false;
    /// Whether [`Simd::dot_two`] is faster than two of [`Simd::dot`].
    const TOKENS_IN_TWOS: bool = false;
    /// Whether a quantized product has the registers for two vectors of rows: with many tokens, and with one.
    const PAIRS_FOR_MANY: bool = false;
    const PAIRS_FOR_ONE: bool = false;
    /// Whether a word of [`Simd::multiply_add_words`] is two i16. If not, it is an f32.
    const MULTIPLIES_HALVES: bool = false;
    /// `LANES` × f32.
    type F: Pod;
    /// `LANES` × 32 bits.
    type I: Pod;
    type Mask: Copy;

    /// Calls `kernel` from a function that is compiled for this instruction set.
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, x: f32) -> Self::F;
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a·b + c`, fused where the CPU can. Not for encoders.
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// `b` if either is NaN.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    /// `b` if either is NaN.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// To the nearest integer, ties to even.
    fn round(self, a: Self::F) -> Self::F;
    fn less(self, a: Self::F, b: Self::F) -> Self::Mask;
    fn any(self, mask: Self::Mask) -> bool;
    fn select(self, mask: Self::Mask, yes: Self::F, no: Self::F) -> Self::F;
    /// Toward zero. The lanes are within i32's range.
    fn truncate(self, a: Self::F) -> Self::I;
    fn to_float(self, a: Self::I) -> Self::F;

    fn splat_bits(self, bits: u32) -> Self::I;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    fn xor(self, a: Self::I, b: Self::I) -> Self::I;
    fn add_ints(self, a: Self::I, b: Self::I) -> Self::I;
    /// Modulo 2³².
    fn mul_ints(self, a: Self::I, b: Self::I) -> Self::I;
    fn shift_left(self, a: Self::I, bits: u32) -> Self::I;
    fn shift_right(self, a: Self::I, bits: u32) -> Self::I;
    /// Replaces each byte, which is below 16, by that entry of `table`.
    fn look_up(self, bytes: Self::I, table: [i8; 16]) -> Self::I;
    /// The f16 in the low half of each lane.
    fn low_f16(self, a: Self::I) -> Self::F;

    /// In each quad of lanes: lanes 0 and 2 of `a`, then those of `b`.
    fn even_words(self, a: Self::I, b: Self::I) -> Self::I;
    /// In each quad of lanes: lanes 1 and 3 of `a`, then those of `b`.
    fn odd_words(self, a: Self::I, b: Self::I) -> Self::I;
    /// In each quad of lanes: its first four 16-bit numbers, one to a lane.
    fn spread_halves(self, a: Self::I) -> Self::I;

    /// In each lane, the sum over `codes` of its four bytes times four of `activations`, which follow in order.
    /// Codes run from 0 to `top`, or are [`SIGNED`]; no activation is −128.
    fn dot(self, top: u8, codes: &[Self::I], activations: &[u32]) -> Self::I;

    /// In each lane, that entry of `table`. Its length is a power of two, and higher bits of an index are ignored.
    #[inline(always)]
    fn gather(self, table: &[u32], indices: Self::I) -> Self::I {
        let mut lanes = [self.field(indices, 0, table.len() as u32 - 1)];
        for lane in bytemuck::cast_slice_mut::<_, u32>(&mut lanes) {
            *lane = table[*lane as usize];
        }
        lanes[0]
    }

    /// In each lane, `sum` plus the products of the numbers in `a` and `b`: in an i32 if they are integers.
    #[inline(always)]
    fn multiply_add_words(self, a: Self::I, b: Self::I, sum: Self::I) -> Self::I {
        self.to_bits(self.mul_add(self.as_float(a), self.as_float(b), self.as_float(sum)))
    }

    /// [`Simd::dot`] for two tokens.
    #[inline(always)]
    fn dot_two(self, top: u8, codes: &[Self::I], [first, second]: [&[u32]; 2]) -> [Self::I; 2] {
        [self.dot(top, codes, first), self.dot(top, codes, second)]
    }

    /// Reads 16 bytes into each quad of lanes: quad q from `first + (q mod 2)·near + (q div 2)·far`.
    ///
    /// # Safety
    /// Those bytes are readable.
    unsafe fn read_quads(self, first: *const u8, near: usize, far: usize) -> Self::I;

    /// Reads 16 bytes from each of `LANES` rows. Lane r of vector j holds bytes 4j to 4j + 3 of row r.
    ///
    /// # Safety
    /// 16 bytes are readable at `first + r·stride` for each r below `LANES`.
    unsafe fn read_columns(self, first: *const u8, stride: usize) -> [Self::I; 4];

    /// # Safety
    /// `LANES` f16 are readable at `from`, which need not be aligned.
    unsafe fn read_f16(self, from: *const u8) -> Self::F;

    /// # Safety
    /// `LANES` bf16 are readable at `from`, which need not be aligned.
    unsafe fn read_bf16(self, from: *const u8) -> Self::F;

    /// Fills the first `LANES` of `to`.
    fn store_f16(self, a: Self::F, to: &mut [[u8; 2]]);

    /// Fills the first `LANES` of `to`. Each lane fits in a byte.
    fn store_bytes(self, a: Self::I, to: &mut [i8]);

    /// `a`, computed by this point. The compiler would otherwise put off the arithmetic, but not the loads that feed it,
    /// and run out of registers.
    #[inline(always)]
    fn settled(self, a: Self::F) -> Self::F {
        a
    }

    /// Asks for a cache line. Any address will do.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// The first `LANES` of `from`.
    #[inline(always)]
    fn load(self, from: &[f32]) -> Self::F {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&from[..Self::LANES]))
    }

    #[inline(always)]
    fn store(self, a: Self::F, to: &mut [f32]) {
        to[..Self::LANES].copy_from_slice(bytemuck::cast_slice(&[a]));
    }

    #[inline(always)]
    fn to_bits(self, a: Self::F) -> Self::I {
        bytemuck::cast(a)
    }

    #[inline(always)]
    fn as_float(self, bits: Self::I) -> Self::F {
        bytemuck::cast(bits)
    }

    /// `mask` applied to what starts at bit `shift` of each lane.
    #[inline(always)]
    fn field(self, a: Self::I, shift: u32, mask: u32) -> Self::I {
        self.and(self.shift_right(a, shift), self.splat_bits(mask))
    }

    #[inline(always)]
    fn abs(self, a: Self::F) -> Self::F {
        self.as_float(self.field(self.to_bits(a), 0, 0x7fff_ffff))
    }

    /// `a` where it is finite, else `otherwise`.
    #[inline(always)]
    fn finite_or(self, a: Self::F, otherwise: Self::F) -> Self::F {
        self.select(self.less(self.abs(a), self.splat(f32::INFINITY)), a, otherwise)
    }

    /// The lanes, followed by zeros.
    #[inline(always)]
    fn lanes(self, a: Self::F) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        self.store(a, &mut lanes);
        lanes
    }

    /// Combines all lanes, by halves.
    #[inline(always)]
    fn reduce(self, a: Self::F, combine: impl Fn(f32, f32) -> f32) -> f32 {
        let mut lanes = self.lanes(a);
        for half in [16, 8, 4, 2, 1] {
            for i in 0..if half < Self::LANES { half } else { 0 } {
                lanes[i] = combine(lanes[i], lanes[i + half]);
            }
        }
        lanes[0]
    }

    #[inline(always)]
    fn sum(self, a: Self::F) -> f32 {
        self.reduce(a, |a, b| a + b)
    }

    /// `LANES` groups of `N` values, with a group in each lane: vector i gets each group's value i. The caller keeps
    /// `vectors` from call to call, since clearing and returning so many would cost as much as filling them.
    #[inline(always)]
    fn load_groups<const N: usize>(self, groups: &[f32], vectors: &mut [Self::F; N]) {
        assert!(groups.len() >= N * Self::LANES && N.is_multiple_of(4));
        for (quad, vectors) in vectors.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            // SAFETY: values 4·quad to 4·quad + 3 of each group lie within `groups`, as asserted.
            let columns = unsafe { self.read_columns(groups.as_ptr().add(4 * quad).cast(), 4 * N) };
            *vectors = bytemuck::cast(columns);
        }
    }
}

/// Defines [`Simd`] methods whose bodies are intrinsics that touch no memory.
#[allow(unused_macros)]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $ty:ty),*) -> $result:ty { $body:expr })*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $ty),*) -> $result {
            // SAFETY: `self` exists only on a CPU that has these instructions.
            unsafe { $body }
        }
    )*};
}

#[allow(unused_imports)]
pub(crate) use intrinsics;
