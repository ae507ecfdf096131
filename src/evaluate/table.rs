//! Renders a validation report as a table with one row for each model, either as cells for a terminal or as Markdown
//! for a model card.

use std::collections::HashSet;
use std::path::Path;

use super::report::{Comparison, ModelInfo, Report};
use super::statistics::Estimate;
use crate::common::escape::markdown_text;
use crate::common::text;

/// The cells of a table, as plain text that is not escaped.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Table {
    /// The alignment of the columns, with one letter for each: `l` if it is aligned to the left, and `r` if to the
    /// right.
    pub alignment: String,
    /// The rows of cells. The header comes first, then the base model, and then each of the other models.
    pub rows: Vec<Vec<String>>,
    /// A sentence that says how the figures were measured.
    pub caption: String,
}

/// The titles of the columns that come before those for single texts.
const LEADING_TITLES: [&str; 8] = [
    "Model",
    "Size",
    "Bits",
    "Perplexity",
    "Ratio",
    "Mean KLD",
    "99% KLD",
    "Same top token",
];

/// A function that gives the name to show for the model at a path.
type NameOf<'a> = &'a dyn Fn(&Path) -> String;

/// Formats an estimate as "VALUE ± ERROR".
fn with_error(estimate: Estimate, decimals: usize) -> String {
    format!("{:.decimals$} ± {:.decimals$}", estimate.value, estimate.standard_error)
}

/// Returns the first four cells of a row, which the base has too: the name, size, bits per weight and perplexity.
fn model_cells(model: &ModelInfo, name_of: NameOf) -> Vec<String> {
    vec![
        name_of(&model.path),
        text::size(model.bytes),
        format!("{:.2}", model.bits_per_weight),
        with_error(model.perplexity, 3),
    ]
}

/// Returns the row of a model that was compared with the base. It has a KL divergence for each of the first
/// `text_columns` texts.
fn comparison_row(comparison: &Comparison, text_columns: usize, name_of: NameOf) -> Vec<String> {
    let agreement = comparison.top1_agreement;
    let mut cells = model_cells(&comparison.model, name_of);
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
        verdict += &format!("; beaten by {}", name_of(other));
    } else if let Some(other) = &comparison.tied_with {
        verdict += &format!("; ties with {}", name_of(other));
    }
    cells.extend([comparison.model.type_label(), verdict]);
    cells
}

impl Report {
    /// Returns the base, followed by the models that were compared with it.
    fn all_models(&self) -> impl Iterator<Item = &ModelInfo> {
        std::iter::once(&self.base).chain(self.models.iter().map(|comparison| &comparison.model))
    }

    /// Returns the name of the model at `path` for a table or a plot that will be published. Local folders are left
    /// out, unless they are needed to tell the models apart.
    pub(super) fn public_name(&self, path: &Path) -> String {
        let paths: HashSet<_> = self.all_models().map(|model| &model.path).collect();
        let short_names: HashSet<_> = self.all_models().map(|model| &model.short_name).collect();
        let short_names_are_unique = short_names.len() == paths.len();
        match self.all_models().find(|model| model.path == path) {
            Some(model) if short_names_are_unique => model.short_name.clone(),
            _ => path.display().to_string(),
        }
    }

    /// Returns a sentence that says how the figures were measured. It ends in "one standard error", and `error_marks`
    /// are the words before that, such as "± is" or "bars are".
    pub(super) fn caption(&self, error_marks: &str) -> String {
        format!(
            "Scored {} tokens of {}, in {} of {}; {error_marks} one standard error.",
            self.tokens,
            self.text_names.join(" and "),
            text::count(self.chunks, "chunk"),
            self.context
        )
    }

    /// Builds the table, with each model under the name that `name_of` gives it.
    fn build_table(&self, name_of: NameOf) -> Table {
        // A single text needs no column of its own.
        let text_columns = if self.text_names.len() > 1 {
            self.text_names.len()
        } else {
            0
        };
        let mut header = Vec::from(LEADING_TITLES.map(String::from));
        for name in &self.text_names[..text_columns] {
            header.push(format!("KLD on {name}"));
        }
        // The base is not compared with itself, so its cells for the comparison stay empty.
        let mut base_row = model_cells(&self.base, name_of);
        base_row.push("base".into());
        base_row.resize(header.len(), String::new());
        header.extend(["Type".into(), "Verdict".into()]);
        base_row.extend([self.base.type_label(), String::new()]);

        let mut rows = vec![header, base_row];
        for comparison in &self.models {
            rows.push(comparison_row(comparison, text_columns, name_of));
        }
        Table {
            alignment: format!("lrrrrrrr{}ll", "r".repeat(text_columns)),
            rows,
            caption: self.caption("± is"),
        }
    }

    /// Returns the report as a table, in which each model is named by the path that the caller gave.
    pub fn table(&self) -> Table {
        self.build_table(&|path| path.display().to_string())
    }

    /// Returns the table and its caption as Markdown, ready for a model card.
    pub fn markdown(&self) -> String {
        let table = self.build_table(&|path| self.public_name(path));
        let mut lines = Vec::new();
        for row in &table.rows {
            let cells: Vec<String> = row.iter().map(|cell| markdown_text(cell)).collect();
            lines.push(format!("| {} |", cells.join(" | ")));
        }
        let delimiter_row = table.alignment.replace('r', " --: |").replace('l', " --- |");
        lines.insert(1, format!("|{delimiter_row}"));
        lines.extend([String::new(), markdown_text(&table.caption)]);
        lines.join("\n")
    }
}
