//! Reads one block from each of a strip of rows, straight from the file's layout, with a row in each lane.
//!
//! Every format unpacks its blocks into the same [`Group`]s, so one product serves them all.
#![allow(unsafe_code)]

use super::Layout;
use crate::isa::{SIGNED, Simd};

/// What a format's codes mean in a [`Group`]: a weight is `scale·(code − bias) + minimum`.
#[derive(Clone, Copy)]
pub(crate) struct CodeRange {
    pub top: u8,
    pub bias: u8,
    pub has_minimum: bool,
    pub scaling: Scaling,
}

/// What the groups of a block of 256 have in common. With a common unit, a whole block can be summed in integers.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(crate) enum Scaling {
    Apart,
    /// Each scale is [`Group::unit`].
    ByBlock,
    /// Each scale is that, times one of [`Group::multiples`].
    ByMultiples,
}

impl CodeRange {
    /// Signed bytes.
    pub const SIGNED: Self = Self::biased(SIGNED, 0);

    /// From 0 to `top`, where `bias` stands for zero.
    pub const fn biased(top: u8, bias: u8) -> Self {
        Self {
            top,
            bias,
            has_minimum: false,
            scaling: Scaling::Apart,
        }
    }

    /// For levels from `-largest` to `largest`.
    pub const fn around_zero(largest: u8) -> Self {
        Self::biased(2 * largest, largest)
    }

    /// From 0 to `top`, counted from the group's minimum.
    pub const fn with_minimum(top: u8) -> Self {
        Self {
            has_minimum: true,
            ..Self::biased(top, 0)
        }
    }

    pub const fn scaled(self, scaling: Scaling) -> Self {
        Self { scaling, ..self }
    }
}

/// 32 weights of each row.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(crate) struct Group<S: Simd> {
    /// Four codes to a lane.
    pub codes: [S::I; 8],
    /// The second of each is for the last 16 weights, in the formats that scale them apart.
    pub scale: [S::F; 2],
    pub minimum: [S::F; 2],
    /// The scales again, as [`Scaling`] has them.
    pub unit: S::F,
    pub multiples: [S::I; 2],
}

impl<S: Simd> Group<S> {
    #[inline(always)]
    pub fn blank(s: S) -> Self {
        Self {
            codes: [s.splat_bits(0); 8],
            scale: [s.splat(0.0); 2],
            minimum: [s.splat(0.0); 2],
            unit: s.splat(0.0),
            multiples: [s.splat_bits(1); 2],
        }
    }
}

/// Takes a row's groups in order.
pub(crate) trait Sink<S: Simd> {
    fn take(&mut self, group: Group<S>);
}

/// The same block of each row of a strip.
#[derive(Clone, Copy)]
pub(crate) struct Blocks<S> {
    pub s: S,
    block_bytes: usize,
    interleaved_rows: usize,
    first: *const u8,
    stride: usize,
}

/// A bit mask for each byte of a word.
pub(crate) const fn each_byte(mask: u8) -> u32 {
    u32::from_le_bytes([mask; 4])
}

/// Calls `body` for each of four runs of codes. Unrolled, its shifts are constants.
#[inline(always)]
pub(crate) fn four_runs<S: Simd>(mut body: impl FnMut(u32)) {
    if S::UNROLLS_RUNS {
        body(0);
        body(1);
        body(2);
        body(3);
    } else {
        for run in 0..4 {
            body(run);
        }
    }
}

impl<S: Simd> Blocks<S> {
    /// # Safety
    /// For as long as the result is used, a block is readable at `first + r·stride` for each r below `LANES`.
    /// For an interleaved type, a whole record is, for each r that starts one; and `LANES` is a multiple of its rows.
    #[inline(always)]
    pub unsafe fn new(s: S, layout: &Layout, first: *const u8, stride: usize) -> Self {
        Self {
            s,
            block_bytes: layout.block_bytes,
            interleaved_rows: layout.interleaved_rows(),
            first,
            stride,
        }
    }

    /// The four words from byte `at` of each block.
    #[inline(always)]
    pub fn words(self, at: usize) -> [S::I; 4] {
        // The offsets are constants, so this check costs nothing.
        assert!(at + 16 <= self.block_bytes);
        // SAFETY: the 16 bytes lie within the block, for which `new`'s caller vouches.
        unsafe { self.s.read_columns(self.first.add(at), self.stride) }
    }

    #[inline(always)]
    pub fn run_of_32(self, at: usize) -> [S::I; 8] {
        let [a, b, c, d] = self.words(at);
        let [e, f, g, h] = self.words(at + 16);
        [a, b, c, d, e, f, g, h]
    }

    /// The f16 that ends the block.
    #[inline(always)]
    pub fn last_f16(self) -> S::F {
        self.high_f16(self.words(self.block_bytes - 16)[3])
    }

    #[inline(always)]
    pub fn high_f16(self, word: S::I) -> S::F {
        self.s.low_f16(self.s.shift_right(word, 16))
    }

    /// `unit` times the number that `mask` picks at `shift`, less `bias`.
    #[inline(always)]
    pub fn multiple(self, unit: S::F, word: S::I, shift: u32, mask: u32, bias: f32) -> S::F {
        self.s.mul(
            unit,
            self.s
                .sub(self.s.to_float(self.s.field(word, shift, mask)), self.s.splat(bias)),
        )
    }

    /// `unit` times 2n + 1, for the number n that `mask` picks at `shift`.
    #[inline(always)]
    pub fn odd_multiple(self, unit: S::F, word: S::I, shift: u32, mask: u32) -> S::F {
        self.multiple(self.s.add(unit, unit), word, shift, mask, -0.5)
    }

    /// A group whose halves are scaled by odd multiples of `unit`. Their numbers, of `bits` each, start at `shift`.
    #[inline(always)]
    pub fn halves_with_odd_multiples(
        self,
        codes: [S::I; 8],
        unit: S::F,
        word: S::I,
        shift: u32,
        bits: u32,
    ) -> Group<S> {
        let mask = (1 << bits) - 1;
        Group {
            scale: [
                self.odd_multiple(unit, word, shift, mask),
                self.odd_multiple(unit, word, shift + bits, mask),
            ],
            ..self.group(codes, unit)
        }
    }

    /// The bits that `mask` picks at `shift` in each byte.
    #[inline(always)]
    pub fn fields(self, mut bytes: [S::I; 8], shift: u32, mask: u8) -> [S::I; 8] {
        for word in &mut bytes {
            *word = self.s.field(*word, shift, each_byte(mask));
        }
        bytes
    }

    /// Adds to `codes`, at bit `to`, the bits that `mask` picks at bit `from` in each byte of `high`.
    #[inline(always)]
    pub fn with_high_bits(self, mut codes: [S::I; 8], high: &[S::I; 8], from: u32, to: u32, mask: u8) -> [S::I; 8] {
        let s = self.s;
        for (code, &high) in codes.iter_mut().zip(high) {
            let moved = if from < to {
                s.shift_left(high, to - from)
            } else {
                s.shift_right(high, from - to)
            };
            *code = s.or(*code, s.field(moved, 0, each_byte(mask << to)));
        }
        codes
    }

    /// The 32 codes in 16 bytes.
    #[inline(always)]
    pub fn nibbles(self, bytes: [S::I; 4]) -> [S::I; 8] {
        let mut codes = [bytes[0]; 8];
        for (j, code) in codes.iter_mut().enumerate() {
            *code = self.s.field(bytes[j % 4], 4 * (j / 4) as u32, each_byte(15));
        }
        codes
    }

    /// The entries of `table` for the 32 codes in the 16 bytes at `at`.
    #[inline(always)]
    pub fn looked_up_nibbles(self, at: usize, table: [i8; 16]) -> [S::I; 8] {
        let mut codes = self.nibbles(self.words(at));
        for code in &mut codes {
            *code = self.s.look_up(*code, table);
        }
        codes
    }

    /// The f16 that starts the block.
    #[inline(always)]
    pub fn first_f16(self) -> S::F {
        self.s.low_f16(self.words(0)[0])
    }

    /// A group with one scale and no minimum.
    #[inline(always)]
    pub fn group(self, codes: [S::I; 8], scale: S::F) -> Group<S> {
        Group {
            codes,
            scale: [scale; 2],
            unit: scale,
            ..Group::blank(self.s)
        }
    }

    /// A group whose halves are scaled by whole multiples of `unit`.
    #[inline(always)]
    pub fn halves_with_multiples(self, codes: [S::I; 8], unit: S::F, multiples: [S::I; 2]) -> Group<S> {
        let s = self.s;
        Group {
            scale: [
                s.mul(unit, s.to_float(multiples[0])),
                s.mul(unit, s.to_float(multiples[1])),
            ],
            multiples,
            ..self.group(codes, unit)
        }
    }

    /// The number that `mask` picks at `shift`, less `bias`.
    #[inline(always)]
    pub fn whole_number(self, word: S::I, shift: u32, mask: u32, bias: u32) -> S::I {
        let s = self.s;
        s.add_ints(s.field(word, shift, mask), s.splat_bits(bias.wrapping_neg()))
    }

    /// 16 bytes of a record for each four rows. The last four rows of an 8-row record find theirs `further` on.
    #[inline(always)]
    pub fn quads(self, at: usize, further: usize) -> S::I {
        let (rows, further) = if self.interleaved_rows == 8 {
            (8, further)
        } else {
            (4, 0)
        };
        assert!(self.interleaved_rows == rows && at + further + 16 <= rows * self.block_bytes);
        let near = if rows == 8 { further } else { 4 * self.stride };
        // SAFETY: the bytes lie within the records, for which `new`'s caller vouches.
        unsafe { self.s.read_quads(self.first.add(at), near, 8 * self.stride) }
    }
}
