//! A validation's report as a table, for a terminal or for a model card.

use std::collections::HashSet;
use std::path::Path;

use super::report::{ModelInfo, Report};
use super::statistics::Estimate;
use crate::common::escape::markdown_text;
use crate::common::text;

/// The cells of a table, as plain text that is not escaped.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Table {
    /// A letter for each column: `l` if it is aligned to the left, and `r` if to the right.
    pub alignment: String,
    /// The header, then the base, then each model.
    pub rows: Vec<Vec<String>>,
    /// A sentence that says how the figures were measured.
    pub caption: String,
}

fn with_error(estimate: Estimate, decimals: usize) -> String {
    format!("{:.decimals$} ± {:.decimals$}", estimate.value, estimate.standard_error)
}

fn first_cells(name: String, model: &ModelInfo) -> Vec<String> {
    let bits = format!("{:.2}", model.bits_per_weight);
    vec![name, text::size(model.bytes), bits, with_error(model.perplexity, 3)]
}

impl Report {
    fn all_models(&self) -> impl Iterator<Item = &ModelInfo> {
        [&self.base]
            .into_iter()
            .chain(self.models.iter().map(|comparison| &comparison.model))
    }

    /// The name under which a model is published: without its folders, unless only those tell the models apart.
    pub(super) fn public_name(&self, path: &Path) -> String {
        let paths: HashSet<_> = self.all_models().map(|model| &model.path).collect();
        let short_names: HashSet<_> = self.all_models().map(|model| &model.short_name).collect();
        match self.all_models().find(|model| model.path == path) {
            Some(model) if short_names.len() == paths.len() => model.short_name.clone(),
            _ => path.display().to_string(),
        }
    }

    /// `error_marks` says how the errors are shown, such as "± is".
    pub(super) fn caption(&self, error_marks: &str) -> String {
        format!(
            "Scored {} tokens of {}, in {} of {}; {error_marks} one standard error.",
            self.tokens,
            self.text_names.join(" and "),
            text::count(self.chunks, "chunk"),
            self.context
        )
    }

    fn table_with(&self, name: &dyn Fn(&Path) -> String) -> Table {
        // A single text needs no column of its own.
        let text_columns = if self.text_names.len() > 1 {
            self.text_names.len()
        } else {
            0
        };
        let titles = [
            "Model",
            "Size",
            "Bits",
            "Perplexity",
            "Ratio",
            "Mean KLD",
            "99% KLD",
            "Same top token",
        ];
        let mut header = Vec::from(titles.map(String::from));
        header.extend(
            self.text_names[..text_columns]
                .iter()
                .map(|text| format!("KLD on {text}")),
        );
        let mut base = first_cells(name(&self.base.path), &self.base);
        base.push("base".into());
        base.resize(header.len(), String::new());
        header.extend(["Type".into(), "Verdict".into()]);
        base.extend([self.base.type_label(), String::new()]);

        let mut rows = vec![header, base];
        for comparison in &self.models {
            let (model, agreement) = (&comparison.model, comparison.top1_agreement);
            let mut cells = first_cells(name(&model.path), model);
            cells.extend([
                with_error(comparison.perplexity_ratio, 3),
                with_error(comparison.kld_mean, 4),
                format!("{:.3}", comparison.kld_p99),
                format!(
                    "{:.1} ± {:.1}%",
                    100.0 * agreement.value,
                    100.0 * agreement.standard_error
                ),
            ]);
            for text in &comparison.texts[..text_columns] {
                cells.push(with_error(text.figures.kld_mean, 4));
            }
            let mut verdict = comparison.verdict.clone();
            if let Some(other) = &comparison.beaten_by {
                verdict += &format!("; beaten by {}", name(other));
            } else if let Some(other) = &comparison.tied_with {
                verdict += &format!("; ties with {}", name(other));
            }
            cells.extend([model.type_label(), verdict]);
            rows.push(cells);
        }
        Table {
            alignment: format!("lrrrrrrr{}ll", "r".repeat(text_columns)),
            rows,
            caption: self.caption("± is"),
        }
    }

    /// The table, with each model under the path that it was given by.
    pub fn table(&self) -> Table {
        self.table_with(&|path| path.display().to_string())
    }

    /// The table as Markdown, ready for a model card.
    pub fn markdown(&self) -> String {
        let table = self.table_with(&|path| self.public_name(path));
        let mut lines = Vec::new();
        for row in &table.rows {
            let cells: Vec<String> = row.iter().map(|cell| markdown_text(cell)).collect();
            lines.push(format!("| {} |", cells.join(" | ")));
        }
        let rules = table.alignment.replace('r', " --: |").replace('l', " --- |");
        lines.insert(1, format!("|{rules}"));
        lines.extend([String::new(), markdown_text(&table.caption)]);
        lines.join("\n")
    }
}
