//! The inner loop of the quantized matrix product for ARM's Scalable Vector Extension. It is in assembly, because Rust
//! has no stable intrinsics for SVE.
//!
//! `tiles/sve.rs` uses NEON to unpack a group: 32 weights from each of 16 rows. The loop here loads as many of those
//! rows as an SVE vector has 32-bit lanes, multiplies them with every token, and repeats until all 16 are done. Each
//! lane does NEON's steps in NEON's order, so the results are the same at any vector length.
//!
//! | Registers | Contents |
//! |---|---|
//! | z0, z1 | The token's first and last 16 activations, repeated in every 128 bits |
//! | z2, z3 | The scale of the token's activations, and their precomputed sum |
//! | z4 | The dot product of the codes and the activations |
//! | z5 | The token's running sum for each row |
//! | z16 to z23 | The weights' codes |
//! | z24 to z27 | The weights' two scales, and then their two minimums |
//! | p0 | The lanes that hold a row |

use std::arch::{asm, is_aarch64_feature_detected};

use crate::tiles::ActivationGroup;

/// How many rows are unpacked at a time, which is as many as a vector of 512 bits has lanes.
pub(crate) const ROWS: usize = 16;

/// The Scalable Vector Extension. Holding one proves that this CPU supports it.
#[derive(Clone, Copy, Debug)]
pub struct Sve(());

/// A [`crate::block::strip::Group`] of 32 weights of each row, stored in memory. The assembly loads its twelve arrays
/// in order, into z16 to z27.
#[repr(C)]
pub(crate) struct Unpacked {
    pub codes: [[u32; ROWS]; 8],
    pub scales: [[f32; ROWS]; 2],
    pub minimums: [[f32; ROWS]; 2],
}

/// Expands to `sdot` instructions that add to z4. Each multiplies the register `$codes` with the four activations that
/// are word number `$word` of the register `$token`.
macro_rules! dot {
    ($token:literal, $($codes:literal $word:literal),*) => {
        concat!($("sdot z4.s, ", $codes, ".b, ", $token, ".b[", $word, "]\n"),*)
    };
}

/// Expands to instructions that scale the integer dot product in z4 and add it to z5, as `add_dot` in
/// `tiles/quantized.rs` does. `$token_sum_at` is the byte offset of the activations' sum in a `ActivationGroup`.
macro_rules! add_dot {
    ($token_sum_at:literal, $scale:literal, $minimum:literal) => {
        concat!(
            ".if {has_bias} + {has_minimum}\n",
            "ld1rw z3.s, p0/z, [{token}, #",
            $token_sum_at,
            "]\n",
            ".endif\n",
            "scvtf z4.s, p0/m, z4.s\n",
            ".if {has_bias}\n",
            "fmad z4.s, p0/m, z2.s, z3.s\n",
            ".else\n",
            "fmul z4.s, z4.s, z2.s\n",
            ".endif\n",
            "fmla z5.s, p0/m, z4.s, ",
            $scale,
            ".s\n",
            ".if {has_minimum}\n",
            "fmla z5.s, p0/m, z3.s, ",
            $minimum,
            ".s\n",
            ".endif\n",
        )
    };
}

/// Adds the product of `group` with each of `tokens` to that token's `sums`, which has one sum for each row.
///
/// Each constant is 0 or 1. They say whether each 16 weights have a scale of their own, whether the codes have a bias,
/// and whether the weights have a minimum.
#[target_feature(enable = "sve")]
#[inline(never)]
fn pass_tokens<const IS_HALVED: u8, const HAS_BIAS: u8, const HAS_MINIMUM: u8>(
    group: &Unpacked,
    tokens: &[ActivationGroup],
    sums: &mut [[f32; ROWS]],
) {
    assert!(tokens.len() == sums.len() && !tokens.is_empty());
    // SAFETY: p0 keeps every access to `group` and `sums` within a row of `ROWS` numbers, and the inner loop runs once
    // for each token and its sums. The offsets are those of `ActivationGroup`. Every register that it changes is listed.
    unsafe {
        asm!(
            "ptrue p1.b",
            "whilelt p0.s, {row}, {rows}",
            // The outer loop takes one vector of rows, and loads their weights.
            "2:",
            "add {sum}, {group}, {row}, lsl #2",
            ".irp register, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27",
            "ld1w z\\register\\().s, p0/z, [{sum}]",
            "add {sum}, {sum}, #{row_bytes}",
            ".endr",
            "add {sum}, {sums}, {row}, lsl #2",
            "mov {token}, {first}",
            // The inner loop takes one token.
            "3:",
            "ld1rqb z0.b, p1/z, [{token}]",
            "ld1rqb z1.b, p1/z, [{token}, #16]",
            "ld1rw z2.s, p0/z, [{token}, #32]",
            "ld1w z5.s, p0/z, [{sum}]",
            "mov z4.s, #0",
            dot!("z0", "z16" 0, "z17" 1, "z18" 2, "z19" 3),
            ".if {is_halved}",
            add_dot!(36, "z24", "z26"),
            "mov z4.s, #0",
            dot!("z1", "z20" 0, "z21" 1, "z22" 2, "z23" 3),
            add_dot!(40, "z25", "z27"),
            ".else",
            dot!("z1", "z20" 0, "z21" 1, "z22" 2, "z23" 3),
            add_dot!(36, "z24", "z26"),
            ".endif",
            "st1w z5.s, p0, [{sum}]",
            "add {sum}, {sum}, #{row_bytes}",
            "add {token}, {token}, #{token_bytes}",
            "cmp {token}, {end}",
            "b.ne 3b",
            "incw {row}",
            "whilelt p0.s, {row}, {rows}",
            "b.first 2b",
            group = in(reg) group,
            sums = in(reg) sums.as_mut_ptr(),
            first = in(reg) tokens.as_ptr(),
            end = in(reg) tokens.as_ptr_range().end,
            rows = in(reg) ROWS,
            row = inout(reg) 0usize => _,
            sum = out(reg) _,
            token = out(reg) _,
            row_bytes = const size_of::<[f32; ROWS]>(),
            token_bytes = const size_of::<ActivationGroup>(),
            is_halved = const IS_HALVED,
            has_bias = const HAS_BIAS,
            has_minimum = const HAS_MINIMUM,
            out("p0") _, out("p1") _,
            out("v0") _, out("v1") _, out("v2") _, out("v3") _, out("v4") _, out("v5") _,
            out("v16") _, out("v17") _, out("v18") _, out("v19") _, out("v20") _, out("v21") _,
            out("v22") _, out("v23") _, out("v24") _, out("v25") _, out("v26") _, out("v27") _,
            options(nostack),
        );
    }
}

/// Returns the length of this CPU's SVE vectors in bytes.
#[target_feature(enable = "sve")]
fn vector_bytes() -> usize {
    let bytes;
    // SAFETY: it only reads the length of a vector.
    unsafe { asm!("rdvl {}, #1", out(reg) bytes, options(nomem, nostack, preserves_flags)) };
    bytes
}

impl Sve {
    pub(super) fn detect() -> Option<Self> {
        if is_aarch64_feature_detected!("sve") {
            Some(Self(()))
        } else {
            None
        }
    }

    /// Tells whether SVE should be preferred to NEON. With vectors of 128 bits, its loop takes more instructions than
    /// NEON's `smmla` does.
    pub(super) fn beats_neon(self) -> bool {
        // SAFETY: `detect` found the feature.
        unsafe { vector_bytes() > 16 }
    }

    /// Adds each token's product with `group` to that token's `sums`, using the variant of the loop that suits format
    /// `F`.
    #[inline(always)]
    pub(crate) fn add_products<F: crate::format::Format>(
        self,
        group: &Unpacked,
        tokens: &[ActivationGroup],
        sums: &mut [[f32; ROWS]],
    ) {
        const { assert!(F::CODES.bias == 0 || !F::CODES.has_minimum) };
        let kernel = match (F::LAYOUT.group_len == 16, F::CODES.bias != 0, F::CODES.has_minimum) {
            (false, true, _) => pass_tokens::<0, 1, 0>,
            (false, false, false) => pass_tokens::<0, 0, 0>,
            (false, false, true) => pass_tokens::<0, 0, 1>,
            (true, true, _) => pass_tokens::<1, 1, 0>,
            (true, false, false) => pass_tokens::<1, 0, 0>,
            (true, false, true) => pass_tokens::<1, 0, 1>,
        };
        // SAFETY: `detect` found the feature.
        unsafe { kernel(group, tokens, sums) }
    }
}
