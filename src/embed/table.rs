//! Draws the validation of embedding models as a table.

use std::path::Path;

use super::ValidationReport;
use crate::common::text;
use crate::evaluate::Table;

const HEADINGS: [&str; 7] = [
    "Model",
    "Size",
    "Mean cosine",
    "Lowest",
    "Score difference",
    "Agreement",
    "Verdict",
];

impl ValidationReport {
    /// Returns the cells of the table that `ggmill validate` prints.
    pub fn table(&self) -> Table {
        self.build_table(|path| path.display().to_string())
    }

    /// Returns the table as Markdown for a model card, which does not show the folders of this machine.
    pub fn markdown(&self) -> String {
        let public_name = |path: &Path| match path.file_name() {
            Some(name) if path.exists() => name.display().to_string(),
            _ => path.display().to_string(),
        };
        self.build_table(public_name).markdown()
    }

    fn build_table(&self, name_of: impl Fn(&Path) -> String) -> Table {
        let cosine = |figure: Option<f64>| figure.map_or("-".into(), |cosine| format!("{cosine:.6}"));
        let mut rows = vec![HEADINGS.map(String::from).into()];
        for model in &self.models {
            rows.push(vec![
                name_of(&model.path),
                text::size(model.bytes),
                cosine(model.cosine_mean),
                cosine(model.cosine_min),
                format!("{:.4}", model.score_difference),
                format!("{:.3}", model.rank_agreement),
                model.verdict.into(),
            ]);
        }
        Table {
            alignment: "lrrrrrl".into(),
            rows,
            caption: format!(
                "On {} texts, against {}. Agreement is the share of the base's {} best matches for a query that a model finds too.",
                self.texts,
                name_of(&self.base),
                self.top_matches
            ),
        }
    }
}
