//! The byte-level alphabet of GPT-2's BPE, which maps each of the 256 bytes to a printable character.
//!
//! The vocabularies and merges of byte-level tokenizers are written in this alphabet, in which a space is `Ġ` and a
//! newline is `Ċ`. Text is mapped to it before merging, and tokens are mapped back to bytes when they are decoded.

/// Returns the character for `byte`. A byte that is a printable Latin-1 character stands for itself. The 68 others take
/// the code points from 256 up, in order.
fn char_for_byte(byte: u8) -> char {
    let index_among_unprintable = match byte {
        // These are the ASCII control characters and the space.
        0..=32 => byte,
        // These are DEL, the C1 control characters and the no-break space.
        127..=160 => byte - 127 + 33,
        // This is the soft hyphen.
        173 => 67,
        _ => return char::from(byte),
    };
    char::from_u32(256 + u32::from(index_among_unprintable)).expect("Latin Extended-A has no gaps")
}

/// Writes `bytes` in the alphabet, with one character for each byte.
pub(crate) fn spell(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char_for_byte).collect()
}

/// Maps a token's text back to bytes, as the inverse of [`decode`]. A character outside the alphabet gives its own
/// UTF-8.
pub(super) fn to_bytes(token_text: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    for character in token_text.chars() {
        match (0..=255).find(|&byte| char_for_byte(byte) == character) {
            Some(byte) => bytes.push(byte),
            None => bytes.extend(character.to_string().bytes()),
        }
    }
    bytes
}
