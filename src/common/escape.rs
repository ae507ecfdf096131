//! Keeps text from a model or a user from acting as anything but text, in a terminal, in XML or in Markdown.

/// `text` with each character escaped that could steer a terminal, or that XML does not allow.
pub fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        let changes_direction = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || changes_direction || matches!(c, '\u{fffe}' | '\u{ffff}') {
            escaped.extend(c.escape_debug());
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// `text` with nothing left that Markdown would read as markup, or as the end of a table's cell.
pub fn markdown_text(text: &str) -> String {
    let characters: Vec<char> = printable(text).chars().collect();
    let is_letter = |at: usize| characters.get(at).is_some_and(|c| c.is_alphanumeric());
    let mut escaped = String::new();
    for (at, &c) in characters.iter().enumerate() {
        match c {
            // Within a word, as in Q4_K_M, an underscore is never markup.
            '_' if is_letter(at.wrapping_sub(1)) && is_letter(at + 1) => escaped.push(c),
            '\\' | '|' | '`' | '*' | '_' | '~' | '[' | ']' | '$' => escaped.extend(['\\', c]),
            '<' => escaped += "&lt;",
            '>' => escaped += "&gt;",
            '&' => escaped += "&amp;",
            _ => escaped.push(c),
        }
    }
    escaped
}
