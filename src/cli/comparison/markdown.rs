//! The comparison as Markdown, ready for a model card.

use super::Judged;
use crate::cli::format::markdown_text;

impl Judged<'_> {
    pub fn markdown(&self) -> String {
        let line = |cells: &Vec<String>| {
            format!(
                "| {} |",
                Vec::from_iter(cells.iter().map(|c| markdown_text(c))).join(" | ")
            )
        };
        let names = self.short_names();
        let rows = self.rows(&names);
        let mut lines = Vec::from_iter(rows.iter().map(line));
        let rules = self.alignment().replace('r', " --: |").replace('l', " --- |");
        lines.insert(1, format!("|{rules}"));
        lines.extend([String::new(), markdown_text(&self.method("± is"))]);
        lines.join("\n")
    }
}
