//! Escapes untrusted text, such as a model's metadata, before it is shown in a terminal or put into XML or Markdown.
//! Without this, a file could inject terminal control sequences or markup into a report.

/// Returns `text` with Rust escapes, such as `\n`, in place of control characters, of the characters that change the
/// direction of text, and of those that XML does not allow.
pub fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        let changes_direction = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        let is_invalid_in_xml = matches!(c, '\u{fffe}' | '\u{ffff}');
        if c.is_control() || changes_direction || is_invalid_in_xml {
            escaped.extend(c.escape_debug());
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// Returns `text` as [`printable`] does, and also escapes whatever Markdown would read as markup, or as the end of a
/// table cell.
pub fn markdown_text(text: &str) -> String {
    let characters: Vec<char> = printable(text).chars().collect();
    let is_alphanumeric_at = |index: usize| characters.get(index).is_some_and(|c| c.is_alphanumeric());
    let mut escaped = String::new();
    for (index, &c) in characters.iter().enumerate() {
        match c {
            // Within a word, as in Q4_K_M, an underscore is never markup.
            '_' if index > 0 && is_alphanumeric_at(index - 1) && is_alphanumeric_at(index + 1) => escaped.push(c),
            '\\' | '|' | '`' | '*' | '_' | '~' | '[' | ']' | '$' => escaped.extend(['\\', c]),
            '<' => escaped += "&lt;",
            '>' => escaped += "&gt;",
            '&' => escaped += "&amp;",
            _ => escaped.push(c),
        }
    }
    escaped
}
