//! GPT-2's printable character for each byte.

/// Printable Latin-1 stands for itself. The other bytes take the code points from 256 up, in order.
fn character(byte: u8) -> char {
    let shifted = |rank: u8| char::from_u32(256 + u32::from(rank)).expect("Latin Extended-A has no gaps");
    match byte {
        0..=32 => shifted(byte),
        127..=160 => shifted(byte - 127 + 33),
        173 => shifted(67),
        _ => char::from(byte),
    }
}

pub(crate) fn spell(bytes: &[u8]) -> String {
    bytes.iter().copied().map(character).collect()
}

/// The inverse of [`spell`]. A character outside the alphabet stands for its own UTF-8.
pub(super) fn read(spelling: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    for letter in spelling.chars() {
        match (0..=255).find(|&byte| character(byte) == letter) {
            Some(byte) => bytes.push(byte),
            None => bytes.extend(letter.to_string().bytes()),
        }
    }
    bytes
}
