//! Writes the files of one `quantize` command, judges them, and says what came of it.

use std::path::{Path, PathBuf};

use serde_json::{Value as Json, json};

use crate::cli::comparison::{Gates, Judged};
use crate::cli::format::printable;
use crate::cli::options::Named;
use crate::cli::replacing::{self, Consent};
use crate::cli::terminal::{self, Bars, Form};
use crate::cli::written::Account;
use crate::cli::{Outcome, calibration};
use crate::common::error::Result;
use crate::common::progress::Progress;

use crate::quantize::Recipe;
use crate::quantize::calibrate::{self, Journal, Output, Settings};
use crate::source::Source;
use crate::sys::atomic::{self, PendingFile};
use crate::write::Unnamed;

/// For a model card, in the folder of a ladder.
const TABLE: &str = "validation.md";
const PLOT: &str = "validation.svg";

pub(super) struct Target {
    pub recipe: Recipe,
    pub path: PathBuf,
}

pub(super) struct Validation<'a> {
    pub texts: Vec<Named>,
    pub gates: &'a Gates,
    /// Where the table and the plot go, if anywhere.
    pub card_folder: Option<&'a Path>,
}

pub(super) struct Job<'a> {
    pub source: &'a Source,
    pub targets: Vec<Target>,
    pub calibration: Option<Settings>,
    pub validation: Option<Validation<'a>>,
    pub consent: &'a Consent,
    pub form: Form,
}

/// A whole file with no name yet, and how its calibration went.
type Made = (Unnamed, Option<calibration::Summary>);

struct Verdict {
    report: String,
    json: Json,
    /// For each file.
    passed: Vec<bool>,
    card: Vec<(PathBuf, String)>,
}

/// Where a file goes that failed its gate, if `output` is taken.
fn rejected_name(output: &Path) -> PathBuf {
    match output.extension() {
        Some(ending) if ending == "gguf" => output.with_extension("rejected.gguf"),
        _ => output.with_added_extension("rejected"),
    }
}

impl Validation<'_> {
    fn card_paths(&self) -> Vec<PathBuf> {
        self.card_folder
            .iter()
            .flat_map(|folder| [TABLE, PLOT].map(|name| folder.join(name)))
            .collect()
    }

    fn judge(&self, source: &Source, models: impl Iterator<Item = Result<Source>>) -> Result<Verdict> {
        let models = models.collect::<Result<Vec<_>>>()?;
        let judged = Judged::new(source, &models, &self.texts, self.gates, &Bars::default())?;
        let contents = self
            .card_folder
            .map(|_| judged.plot().map(|plot| [judged.markdown() + "\n", plot]))
            .transpose()?;
        let card = self
            .card_paths()
            .into_iter()
            .zip(contents.into_iter().flatten())
            .collect();
        Ok(Verdict {
            report: judged.text(),
            json: judged.json(),
            passed: judged.passed(),
            card,
        })
    }
}

impl Job<'_> {
    fn stage(&mut self) -> Result<(Vec<Made>, Option<Journal>)> {
        let progress = Bars::default();
        if let Some(settings) = &self.calibration {
            let outputs = self.targets.iter_mut().map(|target| Output {
                plan: &mut target.recipe.plan,
                path: &target.path,
            });
            let (finished, journal) = calibrate::stage(self.source, outputs.collect(), settings, &progress)?;
            let made = finished.into_iter().map(|finished| {
                let summary = calibration::Summary::of(&finished);
                (finished.files, Some(summary))
            });
            return Ok((made.collect(), journal));
        }
        if self
            .targets
            .iter()
            .any(|target| calibrate::would_find_grid(&target.recipe.plan))
        {
            progress.note(
                "the weights already lie on a grid, as after quantization-aware training, but llama-quantize's rounding \
                 changes them; --calibrate keeps them exactly",
            );
        }
        let stage = |target: &Target| Ok((target.recipe.plan.stage(&target.path, "Quantizing", &progress)?, None));
        Ok((self.targets.iter().map(stage).collect::<Result<_>>()?, None))
    }

    pub fn run(mut self) -> Result<Outcome> {
        let card_paths = self.validation.iter().flat_map(Validation::card_paths);
        card_paths
            .into_iter()
            .try_for_each(|path| atomic::check_target(&path, &self.targets[0].recipe.plan.inputs))?;
        let replaced = self
            .targets
            .iter()
            .map(|target| self.consent.ask(&target.recipe.plan, &target.path));
        let replaced = replaced.collect::<Result<Vec<_>>>()?;
        let (made, journal) = self.stage()?;

        // An older output makes way only for a file that has passed. With none at stake, the files are saved first.
        let early = self
            .validation
            .as_ref()
            .filter(|_| made.iter().any(|(files, _)| files.would_replace()));
        let verdict =
            early.map(|validation| validation.judge(self.source, made.iter().map(|(files, _)| files.as_source())));
        let verdict = verdict.transpose()?;

        let mut firsts = Vec::new();
        let mut notes = Vec::new();
        let mut outputs = Vec::new();
        for (index, ((mut files, calibration), replaced)) in made.into_iter().zip(replaced).enumerate() {
            let Target { recipe, path } = &self.targets[index];
            let is_set_aside = files.would_replace() && verdict.as_ref().is_some_and(|verdict| !verdict.passed[index]);
            let name = if is_set_aside {
                rejected_name(path)
            } else {
                path.clone()
            };
            if is_set_aside {
                files.rename(&recipe.plan.shards(&name)?, &recipe.plan.inputs)?;
            }
            let first = files.commit()?.swap_remove(0);
            replacing::report(replaced.filter(|_| !is_set_aside));
            notes.extend(is_set_aside.then(|| {
                format!(
                    "{} stays as it was; the rejected file is {}",
                    path.display(),
                    first.display()
                )
            }));
            firsts.push(first);
            let mut account = Account::of_recipe("Wrote", self.source, recipe, &name)?;
            if let Some(calibration::Summary { lines, json }) = calibration {
                lines.iter().for_each(|line| account.add(line));
                account.json["calibration"] = json;
            }
            self.form.show_text(account.text())?;
            outputs.push(account.json);
        }
        journal.into_iter().for_each(Journal::discard);

        let Some(validation) = &self.validation else {
            return self
                .form
                .show_json(&json!({"outputs": outputs}))
                .map(|()| Outcome::Done);
        };
        let late = || validation.judge(self.source, firsts.iter().map(|path| Source::open(path, &())));
        let Verdict {
            report,
            json,
            passed,
            card,
        } = verdict.map_or_else(late, Ok)?;
        self.form.show_text(format_args!("\n{report}"))?;
        for (path, contents) in card {
            PendingFile::write_whole(&path, contents.as_bytes())?;
            self.form.show_text(printable(&format!("Wrote {}", path.display())))?;
        }
        self.form.show_json(&json!({"outputs": outputs, "validation": json}))?;
        notes.iter().for_each(|note| terminal::note(note));
        Ok(Outcome::passed_if(!passed.contains(&false)))
    }
}
