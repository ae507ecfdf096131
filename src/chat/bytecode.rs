//! Patches the bytecode of a compiled minijinja template, replacing single instructions by sequences.
//!
//! minijinja has no hooks for operators or for the creation of values. `python::operators` therefore patches in
//! Python's semantics for some operators, and `sandbox` patches in a size check after each instruction that can build a
//! container.

use minijinja::machinery::{Instruction, Instructions};

/// The last operand of `ApplyFilter` and `PerformTest` is the slot in which the VM caches the filter or test. This
/// value makes it look the name up every time, so a patched-in instruction cannot collide with a slot of the
/// compiler's.
pub(super) const NO_CACHE_SLOT: u8 = !0;

/// The addresses that a replacement sequence needs in order to contain jumps.
pub(super) struct Addresses {
    /// The address that the first instruction of the replacement will have.
    pub start: u32,
    /// The address of the instruction after the replaced one, where execution continues.
    pub next: u32,
}

/// Calls `replacement_for` on each instruction in order, and replaces those for which it returns a sequence.
///
/// The sequence is appended to the program as a trampoline: the original instruction becomes a jump to it, and it ends
/// with a jump back. No instruction moves, so the targets of existing jumps stay valid.
pub(super) fn replace_instructions<'a>(
    instructions: &mut Instructions<'a>,
    mut replacement_for: impl FnMut(&Instruction<'a>, Addresses) -> Option<Vec<Instruction<'a>>>,
) {
    // A jump past the end stops the program, which would otherwise fall through into the trampolines.
    let original_len = instructions.add(Instruction::Jump(u32::MAX));
    let mut start = original_len + 1;
    for address in 0..original_len {
        // The replacement keeps the source line of the original, for error messages.
        let line = instructions.get_line(address).unwrap_or(0) as u16;
        let Some(original) = instructions.get_mut(address) else {
            break;
        };
        let next = address + 1;
        let Some(replacement) = replacement_for(original, Addresses { start, next }) else {
            continue;
        };
        *original = Instruction::Jump(start);
        for instruction in replacement {
            instructions.add_with_line(instruction, line);
        }
        start = instructions.add_with_line(Instruction::Jump(next), line) + 1;
    }
}
