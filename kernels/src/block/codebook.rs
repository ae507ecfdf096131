//! Codebooks: lists of the only runs of four or eight numbers that a format can store.
//!
//! The lists are facts of ggml's formats, which `tools/codebooks.py` derives by decoding. In those files a word is an
//! entry, and each of its digits picks one of the format's few levels.
//!
//! Here, eight weights (an octet) are one word of nibbles. Weight i < 4 has the low half of byte i, and weight 4 + i its
//! high half. A nibble has the digit in its low three bits, and a flag, such as a sign, in its fourth.

use super::strip::each_byte;
use crate::isa::Simd;

/// The flags of all nibbles of an octet.
pub(crate) const FLAGS: u32 = each_byte(0x88);

pub(crate) struct Codebook {
    /// As octets with no flags; entries of four numbers leave the high halves zero. Their count is a power of two.
    pub entries: &'static [u32],
    /// Numbers in an entry.
    pub entry_len: usize,
    /// The level of each nibble.
    pub levels: [i8; 16],
    /// The same, raised by the largest so that none is negative.
    raised_levels: [i8; 16],
}

const fn nibble_shift(weight: usize) -> usize {
    weight % 4 * 8 + weight / 4 * 4
}

/// The entries of a codebook's file.
pub(crate) const fn parse<const N: usize>(text: &str) -> [u32; N] {
    let mut entries = [0; N];
    let mut count = 0;
    let mut weight = 0;
    let mut rest = text.as_bytes();
    while let [character, later @ ..] = rest {
        if character.is_ascii_digit() {
            entries[count] |= ((*character - b'0') as u32) << nibble_shift(weight);
            weight += 1;
        } else if weight > 0 {
            count += 1;
            weight = 0;
        }
        rest = later;
    }
    assert!(count == N && N.is_power_of_two());
    entries
}

impl Codebook {
    pub const fn new(entries: &'static [u32], entry_len: usize, levels: [i8; 16]) -> Self {
        let mut codebook = Self {
            entries,
            entry_len,
            levels,
            raised_levels: levels,
        };
        let mut nibble = 0;
        while nibble < 16 {
            codebook.raised_levels[nibble] += codebook.largest_level();
            nibble += 1;
        }
        codebook
    }

    /// One whose flags are signs. The last of `magnitudes` is the largest.
    pub const fn signed(entries: &'static [u32], entry_len: usize, magnitudes: &[i8]) -> Self {
        let mut levels = [0; 16];
        let mut digit = 0;
        while digit < magnitudes.len() {
            levels[digit] = magnitudes[digit];
            levels[digit + 8] = -magnitudes[digit];
            digit += 1;
        }
        Self::new(entries, entry_len, levels)
    }

    pub const fn largest_level(&self) -> i8 {
        let mut largest = 0;
        let mut nibble = 0;
        while nibble < 16 {
            if self.levels[nibble] > largest {
                largest = self.levels[nibble];
            }
            nibble += 1;
        }
        largest
    }

    /// Number `weight` of an entry.
    #[inline(always)]
    pub fn level(&self, index: u16, weight: usize, is_flagged: bool) -> i8 {
        let digit = self.entries[usize::from(index)] >> nibble_shift(weight) & 7;
        self.levels[digit as usize + 8 * usize::from(is_flagged)]
    }

    /// The raised levels of four octets.
    #[inline(always)]
    pub fn strip_codes<S: Simd>(&self, s: S, mut octet: impl FnMut(u32) -> S::I) -> [S::I; 8] {
        let raised = self.raised_levels;
        let mut codes = [s.splat_bits(0); 8];
        for (index, codes) in (0..4).zip(codes.as_chunks_mut::<2>().0) {
            let nibbles = octet(index);
            *codes = [
                s.look_up(s.field(nibbles, 0, each_byte(15)), raised),
                s.look_up(s.field(nibbles, 4, each_byte(15)), raised),
            ];
        }
        codes
    }
}
