//! Replaces single instructions of a compiled template by several.

use minijinja::machinery::{Instruction, Instructions};

/// The addresses that the steps of a replacement may jump to.
pub(super) struct Places {
    /// Where the first step will be.
    pub start: u32,
    /// The instruction after the one that is replaced.
    pub next: u32,
}

/// Each instruction for which there are `steps` becomes a jump to a detour at the end, so that no other jump has to change.
pub(super) fn replace<'a>(
    instructions: &mut Instructions<'a>,
    mut steps: impl FnMut(&Instruction<'a>, Places) -> Option<Vec<Instruction<'a>>>,
) {
    // A jump past the end stops the program, which would otherwise run on into the detours.
    let len = instructions.add(Instruction::Jump(u32::MAX));
    let mut start = len + 1;
    for at in 0..len {
        let line = instructions.get_line(at).unwrap_or(0) as u16;
        let Some(original) = instructions.get_mut(at) else {
            break;
        };
        let next = at + 1;
        let Some(detour) = steps(original, Places { start, next }) else {
            continue;
        };
        *original = Instruction::Jump(start);
        for step in detour {
            instructions.add_with_line(step, line);
        }
        start = instructions.add_with_line(Instruction::Jump(next), line) + 1;
    }
}
