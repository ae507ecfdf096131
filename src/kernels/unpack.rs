//! Unpacks one block from each of a strip of rows, straight from the file's layout, with a row in each lane.
//!
//! The layouts are drawn in `quant`. Every format comes out the same way, so one product serves them all.

use super::simd::{SIGNED, Simd};
use crate::quant::direct::{code_count, has_offset};
use crate::quant::{IQ4_LEVELS, TensorType as T};

/// What a type's unpacked codes mean: a weight is `step·(code − bias) + origin`.
pub(super) struct CodeRange {
    pub top: u8,
    pub bias: u8,
    pub has_origin: bool,
}

pub(super) const fn code_range(ty: T) -> CodeRange {
    let (top, bias) = match ty.plain() {
        T::TQ1_0 | T::TQ2_0 => (3, 1),
        T::Q2_K => (3, 0),
        T::Q3_K => (7, 4),
        T::Q4_0 => (15, 8),
        T::Q4_1 | T::Q4_K => (15, 0),
        T::Q5_0 => (31, 16),
        T::Q5_1 | T::Q5_K => (31, 0),
        T::Q6_K => (63, 32),
        _ => (SIGNED, 0),
    };
    CodeRange { top, bias, has_origin: top != SIGNED && bias == 0 }
}

/// 32 weights of each row.
pub(super) struct Group<S: Simd> {
    /// Four codes to a lane.
    pub codes: [S::I; 8],
    /// The second of each is for the last 16 weights, in the types that scale them apart.
    pub step: [S::F; 2],
    pub origin: [S::F; 2],
}

/// Takes a row's groups in order.
pub(super) trait Sink<S: Simd> {
    fn take(&mut self, group: Group<S>);
}

/// The same block of each row of a strip.
#[derive(Clone, Copy)]
pub(super) struct Blocks<S> {
    s: S,
    ty: T,
    first: *const u8,
    stride: usize,
}

/// A bit mask for each byte of a word.
const fn each_byte(mask: u8) -> u32 {
    u32::from_le_bytes([mask; 4])
}

/// Calls `body` for each of four runs of codes. Unrolled, its shifts are constants.
#[inline(always)]
fn four_runs<S: Simd>(mut body: impl FnMut(u32)) {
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
    /// For as long as the result is used, a block of `ty` is readable at `first + r·stride` for each r below `LANES`.
    /// For an interleaved type, a whole record is, for each r that starts one; and `LANES` is a multiple of its rows.
    #[inline(always)]
    pub unsafe fn new(s: S, ty: T, first: *const u8, stride: usize) -> Self {
        Self { s, ty, first, stride }
    }

    #[inline(always)]
    fn words(self, at: usize) -> [S::I; 4] {
        // The offsets are constants, so this check costs nothing.
        assert!(at + 16 <= self.ty.block_bytes());
        // SAFETY: the 16 bytes lie within the block, for which `new`'s caller vouches.
        unsafe { self.s.read_columns(self.first.add(at), self.stride) }
    }

    #[inline(always)]
    fn run_of_32(self, at: usize) -> [S::I; 8] {
        let ([a, b, c, d], [e, f, g, h]) = (self.words(at), self.words(at + 16));
        [a, b, c, d, e, f, g, h]
    }

    /// The f16 that ends the block.
    #[inline(always)]
    fn last_f16(self) -> S::F {
        self.high_f16(self.words(self.ty.block_bytes() - 16)[3])
    }

    #[inline(always)]
    fn high_f16(self, word: S::I) -> S::F {
        self.s.low_f16(self.s.shift_right(word, 16))
    }

    /// `unit` times the number that `mask` picks at `shift`, less `bias`.
    #[inline(always)]
    fn multiple(self, unit: S::F, word: S::I, shift: u32, mask: u32, bias: f32) -> S::F {
        self.s.mul(unit, self.s.sub(self.s.to_float(self.s.field(word, shift, mask)), self.s.splat(bias)))
    }

    /// The bits that `mask` picks at `shift` in each byte.
    #[inline(always)]
    fn fields(self, mut bytes: [S::I; 8], shift: u32, mask: u8) -> [S::I; 8] {
        for word in &mut bytes {
            *word = self.s.field(*word, shift, each_byte(mask));
        }
        bytes
    }

    /// Adds to `codes`, at bit `to`, the bits that `mask` picks at bit `from` in each byte of `high`.
    #[inline(always)]
    fn with_high_bits(self, mut codes: [S::I; 8], high: &[S::I; 8], from: u32, to: u32, mask: u8) -> [S::I; 8] {
        let s = self.s;
        for (code, &high) in codes.iter_mut().zip(high) {
            let moved = if from < to { s.shift_left(high, to - from) } else { s.shift_right(high, from - to) };
            *code = s.or(*code, s.field(moved, 0, each_byte(mask << to)));
        }
        codes
    }

    #[inline(always)]
    fn nibbles(self, bytes: [S::I; 4]) -> [S::I; 8] {
        let mut codes = [bytes[0]; 8];
        for (j, code) in codes.iter_mut().enumerate() {
            *code = self.s.field(bytes[j % 4], 4 * (j / 4) as u32, each_byte(15));
        }
        codes
    }

    #[inline(always)]
    fn iq4_levels(self, at: usize) -> [S::I; 8] {
        let mut codes = self.nibbles(self.words(at));
        for code in &mut codes {
            *code = self.s.look_up(*code, IQ4_LEVELS);
        }
        codes
    }

    #[inline(always)]
    fn group(self, codes: [S::I; 8], step: S::F) -> Group<S> {
        Group { codes, step: [step; 2], origin: [self.s.splat(0.0); 2] }
    }

    #[inline(always)]
    pub fn unpack(self, sink: &mut impl Sink<S>) {
        match self.ty {
            T::Q4_0 | T::Q4_1 | T::Q5_0 | T::Q5_1 => sink.take(self.nibble_block()),
            T::Q8_0 => sink.take(self.group(self.run_of_32(2), self.s.low_f16(self.words(0)[0]))),
            T::IQ4_NL => sink.take(self.group(self.iq4_levels(2), self.s.low_f16(self.words(0)[0]))),
            T::Q4_0_4_4 | T::Q4_0_4_8 | T::Q4_0_8_8 => sink.take(self.record()),
            T::IQ4_XS => self.iq4_xs(sink),
            T::Q2_K => self.q2_k(sink),
            T::Q3_K => self.q3_k(sink),
            T::Q4_K | T::Q5_K => self.q4_k(sink),
            T::Q6_K => self.q6_k(sink),
            T::TQ1_0 => self.tq1_0(sink),
            T::TQ2_0 => self.tq2_0(sink),
            other => unreachable!("{other} has no kernel"),
        }
    }

    #[inline(always)]
    fn nibble_block(self) -> Group<S> {
        let (s, head) = (self.s, self.words(0));
        let mut group = self.group(self.nibbles(self.words(self.ty.block_bytes() - 16)), s.low_f16(head[0]));
        if has_offset(self.ty) {
            group.origin[0] = self.high_f16(head[0]);
        }
        if code_count(self.ty) == 32 {
            let bits =
                if has_offset(self.ty) { head[1] } else { s.or(s.shift_right(head[0], 16), s.shift_left(head[1], 16)) };
            for (j, code) in group.codes.iter_mut().enumerate() {
                // Copies of the four bits, 7 apart, put one of them at the foot of each byte.
                let four = s.field(bits, 4 * j as u32, 15);
                let twice = s.or(s.shift_left(four, 4), s.shift_left(four, 11));
                *code = s.or(*code, s.field(s.or(twice, s.shift_left(twice, 14)), 0, each_byte(16)));
            }
        }
        group
    }

    /// 16 bytes of a record for each four rows. The last four rows of an 8-row record find theirs `further` on.
    #[inline(always)]
    fn quads(self, at: usize, further: usize) -> S::I {
        let (rows, further) = if self.ty.interleaved_rows() == 8 { (8, further) } else { (4, 0) };
        assert!(at + further + 16 <= rows * self.ty.block_bytes());
        let near = if rows == 8 { further } else { 4 * self.stride };
        // SAFETY: the bytes lie within the records, for which `new`'s caller vouches.
        unsafe { self.s.read_quads(self.first.add(at), near, 8 * self.stride) }
    }

    /// An interleaved layout already has a row in each lane, or in each two lanes.
    #[inline(always)]
    fn record(self) -> Group<S> {
        let (s, rows) = (self.s, self.ty.interleaved_rows());
        let mut words = [s.splat_bits(0); 4];
        for half in 0..2 {
            let at = 2 * rows + half * 8 * rows;
            let (a, b) = (self.quads(at, 32), self.quads(at + 16, 32));
            let (a, b) = if self.ty == T::Q4_0_4_4 { (a, b) } else { (s.even_words(a, b), s.odd_words(a, b)) };
            words[2 * half] = s.xor(a, s.splat_bits(each_byte(0x88)));
            words[2 * half + 1] = s.xor(b, s.splat_bits(each_byte(0x88)));
        }
        self.group(self.nibbles(words), s.low_f16(s.spread_halves(self.quads(0, 8))))
    }

    #[inline(always)]
    fn iq4_xs(self, sink: &mut impl Sink<S>) {
        let (s, head) = (self.s, self.words(0));
        let d = s.low_f16(head[0]);
        for g in 0..8 {
            let scale = s.or(s.field(head[1], 4 * g, 15), s.field(head[0], 12 + 2 * g, 3 << 4));
            sink.take(self.group(self.iq4_levels(8 + 16 * g as usize), self.multiple(d, scale, 0, 63, 32.0)));
        }
    }

    #[inline(always)]
    fn q2_k(self, sink: &mut impl Sink<S>) {
        let (s, scales, units) = (self.s, self.words(0), self.words(68)[3]);
        let (d, m) = (s.low_f16(units), s.sub(s.splat(0.0), self.high_f16(units)));
        for half in 0..2 {
            let pairs = self.run_of_32(16 + 32 * half);
            for run in 0..4 {
                let (word, at) = (scales[2 * half + run as usize / 2], run % 2 * 16);
                sink.take(Group {
                    codes: self.fields(pairs, 2 * run, 3),
                    step: [self.multiple(d, word, at, 15, 0.0), self.multiple(d, word, at + 8, 15, 0.0)],
                    origin: [self.multiple(m, word, at + 4, 15, 0.0), self.multiple(m, word, at + 12, 15, 0.0)],
                });
            }
        }
    }

    #[inline(always)]
    fn q3_k(self, sink: &mut impl Sink<S>) {
        let (s, third_bits, d) = (self.s, self.run_of_32(0), self.last_f16());
        let [_, low_a, low_b, high] = self.words(92);
        for half in 0..2 {
            let pairs = self.run_of_32(32 + 32 * half as usize);
            for run in 0..4 {
                let low = s.field(if run < 2 { low_a } else { low_b }, 4 * half, each_byte(15));
                let scales = s.or(low, s.shift_left(s.field(high, 4 * half + run / 2 * 2, each_byte(3)), 4));
                let at = run % 2 * 16;
                let codes = self.with_high_bits(self.fields(pairs, 2 * run, 3), &third_bits, 4 * half + run, 2, 1);
                let step = [self.multiple(d, scales, at, 63, 32.0), self.multiple(d, scales, at + 8, 63, 32.0)];
                sink.take(Group { step, ..self.group(codes, d) });
            }
        }
    }

    #[inline(always)]
    fn q4_k(self, sink: &mut impl Sink<S>) {
        let (s, [units, scales, offsets, shared]) = (self.s, self.words(0));
        let (d, m) = (s.low_f16(units), s.sub(s.splat(0.0), self.high_f16(units)));
        let later_scales = s.or(s.field(shared, 0, each_byte(15)), s.field(scales, 2, each_byte(3 << 4)));
        let later_offsets = s.or(s.field(shared, 4, each_byte(15)), s.field(offsets, 2, each_byte(3 << 4)));
        let fifth_bits = self.run_of_32(16);
        for pair in 0..4 {
            let bytes = self.run_of_32(self.ty.block_bytes() - 128 + 32 * pair as usize);
            let (scales, offsets) = if pair < 2 { (scales, offsets) } else { (later_scales, later_offsets) };
            for g in 2 * pair..2 * pair + 2 {
                let mut codes = self.fields(bytes, g % 2 * 4, 15);
                if self.ty == T::Q5_K {
                    codes = self.with_high_bits(codes, &fifth_bits, g, 4, 1);
                }
                let origin = [self.multiple(m, offsets, g % 4 * 8, 63, 0.0); 2];
                sink.take(Group { origin, ..self.group(codes, self.multiple(d, scales, g % 4 * 8, 63, 0.0)) });
            }
        }
    }

    #[inline(always)]
    fn q6_k(self, sink: &mut impl Sink<S>) {
        let (s, scales) = (self.s, self.words(192));
        // A scale at the top of its lane converts with its sign, and 2²⁴ too large.
        let d = s.mul(self.last_f16(), s.splat(1.0 / (1 << 24) as f32));
        for half in 0..2 {
            let (low, high) =
                ([self.run_of_32(64 * half), self.run_of_32(64 * half + 32)], self.run_of_32(128 + 32 * half));
            four_runs::<S>(
                #[inline(always)]
                |run| {
                    let codes =
                        self.with_high_bits(self.fields(low[run as usize % 2], run / 2 * 4, 15), &high, 2 * run, 4, 3);
                    let mut group = self.group(codes, d);
                    for (i, step) in (0..2).zip(&mut group.step) {
                        let scale = s.shift_left(scales[2 * half + run as usize / 2], 24 - 8 * (run % 2 * 2 + i));
                        *step = s.mul(d, s.to_float(s.field(scale, 0, 0xff << 24)));
                    }
                    sink.take(group);
                },
            );
        }
    }

    #[inline(always)]
    fn tq2_0(self, sink: &mut impl Sink<S>) {
        let d = self.last_f16();
        for half in 0..2 {
            let pairs = self.run_of_32(32 * half);
            four_runs::<S>(
                #[inline(always)]
                |run| sink.take(self.group(self.fields(pairs, 2 * run, 3), d)),
            );
        }
    }

    /// Multiplies each byte by 3, keeps the low eight bits in it, and returns what overflowed: the next trit.
    #[inline(always)]
    fn next_trits(self, bytes: &mut S::I) -> S::I {
        let (s, mask) = (self.s, 0x00ff_00ff);
        let (even, odd) = (s.field(*bytes, 0, mask), s.field(*bytes, 8, mask));
        let (even, odd) = (s.add_ints(even, s.add_ints(even, even)), s.add_ints(odd, s.add_ints(odd, odd)));
        *bytes = s.or(s.field(even, 0, mask), s.shift_left(s.field(odd, 0, mask), 8));
        s.or(s.field(even, 8, mask), s.field(odd, 0, !mask))
    }

    #[inline(always)]
    fn tq1_0(self, sink: &mut impl Sink<S>) {
        let (d, mut first, mut second, mut third) =
            (self.last_f16(), self.run_of_32(0), self.words(32), self.words(36)[3]);
        for g in 0..8 {
            let mut codes = first;
            for (j, code) in codes.iter_mut().enumerate() {
                *code = self.next_trits(match 8 * g + j {
                    0..40 => &mut first[j],
                    40..60 => &mut second[j % 4],
                    _ => &mut third,
                });
            }
            sink.take(self.group(codes, d));
        }
    }
}
