//! The comparison as Markdown, ready for a model card.

use super::Judged;
use crate::cli::format::printable;

/// `text` with nothing left that Markdown would read as markup, or as the end of a cell.
fn escaped(text: &str) -> String {
    let characters = Vec::from_iter(printable(text).chars());
    let is_letter = |at: usize| characters.get(at).is_some_and(|c| c.is_alphanumeric());
    let escape = |(at, &c): (usize, &char)| match c {
        // Within a word, as in Q4_K_M, an underscore is never markup.
        '_' if is_letter(at.wrapping_sub(1)) && is_letter(at + 1) => c.into(),
        '\\' | '|' | '`' | '*' | '_' | '~' | '[' | ']' | '$' => format!("\\{c}"),
        '<' => "&lt;".into(),
        '>' => "&gt;".into(),
        '&' => "&amp;".into(),
        _ => c.into(),
    };
    characters.iter().enumerate().map(escape).collect()
}

impl Judged<'_> {
    pub fn markdown(&self) -> String {
        let line =
            |cells: &Vec<String>| format!("| {} |", Vec::from_iter(cells.iter().map(|c| escaped(c))).join(" | "));
        let rows = self.rows(&self.short_names());
        let mut lines = Vec::from_iter(rows.iter().map(line));
        lines.insert(1, format!("| --- |{}", " --: |".repeat(rows[0].len() - 1)));
        lines.extend([String::new(), escaped(&self.method("± is"))]);
        lines.join("\n")
    }
}
