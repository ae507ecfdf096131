//! Answers the question that a validation is run for: which of these files should be shipped?

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::dominance::is_better;
use super::report::Comparison;
use super::statistics::TextScores;
use crate::common::json;
use crate::common::text::size;

/// If the user sets no gate, a file is good enough with a mean KL divergence below this, which the verdicts call close.
pub(super) const CLOSE_KLD: f64 = 0.1;

/// Which file to ship.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Advice {
    /// The smallest file that passes. If no gate was given, it must also be close to the base.
    #[serde(serialize_with = "json::optional_path")]
    pub ship: Option<PathBuf>,
    /// The smallest of the larger files that pass and are measurably closer to the base.
    #[serde(serialize_with = "json::optional_path")]
    pub next_larger: Option<PathBuf>,
    /// The advice as a sentence.
    pub text: String,
    /// The same sentence without the files' folders, for a model card.
    #[serde(skip)]
    pub(super) public_text: String,
}

/// The files that the advice is about, by their index among the models.
pub(super) struct Choice<'a> {
    models: &'a [Comparison],
    has_gate: bool,
    ship: Option<usize>,
    next_larger: Option<usize>,
    /// Whether any file is larger than the one to ship.
    has_larger: bool,
}

impl<'a> Choice<'a> {
    /// Chooses among `models`. `scores` has those of each on all the texts that count, and `bytes` its tensors' size.
    pub fn new(models: &'a [Comparison], scores: &[TextScores], bytes: &[u64], has_gate: bool) -> Self {
        let kld = |index: usize| models[index].kld_mean.value;
        let mut good: Vec<usize> = (0..models.len())
            .filter(|&index| models[index].passed && (has_gate || kld(index) < CLOSE_KLD))
            .collect();
        good.sort_by(|&a, &b| bytes[a].cmp(&bytes[b]).then(kld(a).total_cmp(&kld(b))));
        let ship = good.first().copied();
        let mut next_larger = None;
        if let Some(ship) = ship {
            let is_an_upgrade = |&index: &usize| bytes[index] > bytes[ship] && is_better(&scores[index], &scores[ship]);
            next_larger = good.iter().copied().find(is_an_upgrade);
        }
        Self {
            models,
            has_gate,
            has_larger: ship.is_some_and(|ship| bytes.iter().any(|&other| other > bytes[ship])),
            ship,
            next_larger,
        }
    }

    /// Words the advice, with each file under the name that `name_of` gives it.
    fn sentence(&self, name_of: &dyn Fn(&Path) -> String) -> String {
        let requirement = if self.has_gate {
            "passes the gate".into()
        } else {
            format!("passes with a mean KLD below {CLOSE_KLD}")
        };
        let Some(ship) = self.ship.map(|index| &self.models[index]) else {
            return format!("Ship no file yet: none {requirement}.");
        };
        let name = name_of(&ship.model.path);
        if self.models.len() == 1 {
            return format!("Ship {name}: it {requirement}.");
        }
        let mut text = format!("Ship {name}, the smallest file that {requirement}");
        if let Some(larger) = self.next_larger.map(|index| &self.models[index]) {
            text += &format!(
                "; for {} more, {} lowers the mean KLD from {:.4} to {:.4}",
                size(larger.model.bytes.saturating_sub(ship.model.bytes)),
                name_of(&larger.model.path),
                ship.kld_mean.value,
                larger.kld_mean.value
            );
        } else if self.has_larger {
            text += "; no larger file here is measurably better";
        }
        text + "."
    }

    /// Returns the advice. `public_name` gives a file's name for a model card.
    pub fn advice(&self, public_name: &dyn Fn(&Path) -> String) -> Advice {
        let path = |index: usize| self.models[index].model.path.clone();
        Advice {
            ship: self.ship.map(path),
            next_larger: self.next_larger.map(path),
            text: self.sentence(&|path| path.display().to_string()),
            public_text: self.sentence(public_name),
        }
    }
}
