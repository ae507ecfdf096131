//! The driver of quantizing. It checks every output, chooses the types, writes the files under temporary names, judges
//! them, and only then gives them their names.

use std::path::{Path, PathBuf};

use super::budget::MixSearch;
use super::calibrate::{self, Journal, Settings};
use super::report::{CalibrationReport, OutputReport, Report};
use super::target::{self, Target};
use super::{Options, Recipe, RecipeOptions, dry_run};
use crate::common::diagnostic::diagnostic;
use crate::common::error::{IoContext, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::evaluate::{self, Validation};
use crate::source::{Source, shards};
use crate::sys::atomic;
use crate::write::report::WrittenFile;
use crate::write::{OutputKind, OverwriteGuard, Plan, Sharding, StagedFiles};

/// A ladder that is validated gets this table and this plot in its folder, for a model card.
const CARD_TABLE: &str = "validation.md";
const CARD_PLOT: &str = "validation.svg";

/// Writes `source` quantized, once for each of the options' targets. Each file appears whole or not at all.
///
/// With one target, `output` is the file. With several, it is a folder, in which each file is named `NAME-TARGET.gguf`.
/// A calibration that is cancelled or killed goes on from its last finished layer when the same job is run again.
/// A file that fails its validation is no error: the report says so, and [`Report::passed`] is then false.
pub fn quantize(
    source: &Source,
    output: impl AsRef<Path>,
    options: &Options,
    progress: &dyn Progress,
) -> Result<Report> {
    Job::new(source, output.as_ref(), options, progress)?.run(source)
}

/// Where a file goes that failed its validation, if an older file has the name `output`.
fn rejected_name(output: &Path) -> PathBuf {
    match output.extension() {
        Some(ending) if ending.eq_ignore_ascii_case("gguf") => output.with_extension("rejected.gguf"),
        _ => output.with_added_extension("rejected"),
    }
}

/// An output that is whole, but still has a temporary name.
struct StagedOutput {
    files: StagedFiles,
    calibration: Option<CalibrationReport>,
}

struct Job<'a> {
    options: &'a Options,
    recipe_options: RecipeOptions,
    calibration: Option<Settings>,
    validation: Option<Validation<'a>>,
    /// The folder of a ladder.
    folder: Option<&'a Path>,
    /// The output of each target.
    paths: Vec<PathBuf>,
    guard: OverwriteGuard<'a>,
    progress: &'a dyn Progress,
}

impl<'a> Job<'a> {
    /// Reads and checks every input but the weights, so that none of them can fail the job after hours of work.
    fn new(source: &Source, output: &'a Path, options: &'a Options, progress: &'a dyn Progress) -> Result<Self> {
        options.check()?;
        let folder = (options.targets.len() > 1).then_some(output);
        let path = |target: &Target| match folder {
            Some(folder) => folder.join(target::named_after(source, target)),
            None => output.to_owned(),
        };
        let validation = options
            .validation
            .as_ref()
            .map(|options| Validation::new(source, options));
        let calibration = options.calibration.as_ref().map(|calibration| calibration.settings());
        let inputs = [source.files.clone(), options.input_files()].concat();
        Ok(Self {
            options,
            validation: validation.transpose()?,
            calibration: calibration.transpose()?,
            recipe_options: options.for_recipes(source)?,
            folder,
            paths: options.targets.iter().map(path).collect(),
            guard: OverwriteGuard::new(&inputs, options.overwrite, progress),
            progress,
        })
    }

    fn run(mut self, source: &Source) -> Result<Report> {
        // A download is work too, so the outputs are first checked against the headers alone.
        let is_dry_run = self.options.dry_run;
        if !source.has_weights && !is_dry_run {
            self.plan(source, &(), false)?;
        }
        let fetched;
        let mut source = source;
        if !is_dry_run || self.options.is_measured() {
            fetched = source.with_weights(self.progress)?;
            source = &fetched;
        }

        let recipes = self.plan(source, self.progress, true)?;
        let mut outputs: Vec<(Recipe, PathBuf)> = recipes.into_iter().zip(self.paths.clone()).collect();
        if is_dry_run {
            let usage = self.options.usage();
            return dry_run::report(source, &outputs, usage, self.calibration.as_ref(), self.progress);
        }
        let (staged, journal) = self.stage(source, &mut outputs)?;
        self.finish(source, &outputs, staged, journal)
    }

    /// Checks the outputs, and returns a recipe for each. Without `measures`, sizes get no recipes, since those take long.
    fn plan(&mut self, source: &Source, progress: &dyn Progress, measures: bool) -> Result<Vec<Recipe>> {
        let recipe_options = self.recipe_options.clone();
        let mut recipes = Vec::new();
        if self.options.is_measured() {
            let search = MixSearch::new(source, &recipe_options, self.options, progress)?;
            self.check_outputs(&search.outlines(), search.most_bytes()?, true)?;
            if !measures {
                return Ok(recipes);
            }
            recipes = search.run(progress)?;
        } else {
            for target in &self.options.targets {
                if let Target::Type(file_type) = target {
                    recipes.push(Recipe::new(source, &recipe_options.with_type(*file_type), progress)?);
                }
            }
        }
        let plans: Vec<&Plan> = recipes.iter().map(|recipe| &recipe.plan).collect();
        let mut bytes = 0;
        for (plan, path) in plans.iter().zip(&self.paths) {
            bytes += plan.file_bytes(path)?;
        }
        self.check_outputs(&plans, bytes, false)?;
        Ok(recipes)
    }

    /// The tables and plots that validation will write.
    fn side_files(&self) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        if let Some(validation) = &self.options.validation {
            if let Some(folder) = self.folder {
                paths.extend([folder.join(CARD_TABLE), folder.join(CARD_PLOT)]);
            }
            paths.extend(validation.plot.clone());
        }
        paths
    }

    /// Checks every file that the job may write. In an outline, the tensors' types are not chosen yet.
    fn check_outputs(&mut self, plans: &[&Plan], bytes: u64, are_outlines: bool) -> Result<()> {
        if self.options.dry_run {
            return Ok(());
        }
        if let Some(folder) = self.folder {
            std::fs::create_dir_all(folder).io_context("create the folder", folder)?;
        }
        // A file can fail its validation only by a gate, or by a key that changes its tokenizer.
        let can_be_rejected = self.options.validation.as_ref().is_some_and(|validation| {
            validation.max_kld.is_some() || validation.max_ppl_ratio.is_some() || !self.options.key_overrides.is_empty()
        });
        for (plan, path) in plans.iter().zip(&self.paths) {
            let mut sets = vec![plan.paths(path)?];
            // The number of shards depends on the types, so any set under this prefix may be the one in the way.
            if are_outlines && matches!(plan.sharding, Sharding::MaxBytes(_)) {
                sets.extend(shards::existing_sets(&shards::prefix_of(path)));
            }
            for set in &sets {
                self.guard.check(OutputKind::Model(plan), set)?;
            }
            if can_be_rejected && sets.iter().flatten().any(|file| holds_something(file)) {
                let rejected = plan.paths(&rejected_name(path))?;
                self.guard.check(OutputKind::RejectedModel(plan), &rejected)?;
            }
        }
        for path in self.side_files() {
            self.guard.check(OutputKind::SideFile, &[path])?;
        }
        atomic::check_free_space(&self.paths[0], bytes)
    }

    /// Writes every output under a temporary name. The journal lets a calibration go on after a stop.
    fn stage(
        &self,
        source: &Source,
        outputs: &mut [(Recipe, PathBuf)],
    ) -> Result<(Vec<StagedOutput>, Option<Journal>)> {
        let mut staged = Vec::new();
        if let Some(settings) = &self.calibration {
            let outputs = outputs.iter_mut().map(|(recipe, path)| calibrate::Output {
                plan: &mut recipe.plan,
                path,
            });
            let (finished, journal) = calibrate::stage(source, outputs.collect(), settings, self.progress)?;
            for finished in finished {
                staged.push(StagedOutput {
                    calibration: Some(CalibrationReport::new(&finished)),
                    files: finished.files,
                });
            }
            return Ok((staged, journal));
        }
        if outputs
            .iter()
            .any(|(recipe, _)| calibrate::would_find_grid(&recipe.plan))
        {
            self.progress.advise(&diagnostic![
                "the weights already lie on a grid, as after quantization-aware training, but llama-quantize's rounding \
                 changes them; ",
                Setting::Calibrate,
                " keeps them exactly"
            ]);
        }
        for (recipe, path) in outputs {
            staged.push(StagedOutput {
                files: recipe.plan.stage(path, "Quantizing", self.progress)?,
                calibration: None,
            });
        }
        Ok((staged, None))
    }

    fn validate(&self, source: &Source, models: Result<Vec<Source>>) -> Result<Option<evaluate::Report>> {
        let Some(validation) = &self.validation else {
            return Ok(None);
        };
        let models = models?;
        let models: Vec<&Source> = models.iter().collect();
        validation.run(source, &models, self.progress).map(Some)
    }

    /// Gives one output its name, or the name of a rejected file if it must not replace the older one.
    fn commit(
        &mut self,
        source: &Source,
        (recipe, path): &(Recipe, PathBuf),
        StagedOutput { mut files, calibration }: StagedOutput,
        has_failed: bool,
    ) -> Result<OutputReport> {
        let plan = &recipe.plan;
        let mut report;
        if has_failed && files.paths.iter().any(|file| holds_something(file)) {
            let rejected = rejected_name(path);
            files.retarget(plan.paths(&rejected)?)?;
            self.guard.commit(OutputKind::RejectedModel(plan), files)?;
            report = OutputReport::new(source, recipe, &rejected)?;
            report.kept_older = Some(path.clone());
        } else {
            self.guard.commit(OutputKind::Model(plan), files)?;
            report = OutputReport::new(source, recipe, path)?;
        }
        report.calibration = calibration;
        Ok(report)
    }

    fn finish(
        &mut self,
        source: &Source,
        outputs: &[(Recipe, PathBuf)],
        staged: Vec<StagedOutput>,
        journal: Option<Journal>,
    ) -> Result<Report> {
        // An older output makes way only for a file that has passed. With none at stake, the new files are saved first,
        // so that a validation which is stopped does not cost them.
        let mut validation = None;
        let is_any_at_stake = staged
            .iter()
            .flat_map(|output| &output.files.paths)
            .any(|file| holds_something(file));
        if self.validation.is_some() && is_any_at_stake {
            validation = self.validate(source, staged.iter().map(|output| output.files.as_source()).collect())?;
        }

        let mut reports = Vec::new();
        for (index, staged) in staged.into_iter().enumerate() {
            let has_failed = validation.as_ref().is_some_and(|report| !report.models[index].passed);
            reports.push(self.commit(source, &outputs[index], staged, has_failed)?);
        }
        if let Some(journal) = journal {
            journal.discard();
        }
        if self.validation.is_some() && validation.is_none() {
            let models = reports.iter().map(|report| shards::open(&report.written.files[0].path));
            validation = self.validate(source, models.collect())?;
        }

        let mut side_files = Vec::new();
        if let Some(validation) = &validation {
            for path in self.side_files() {
                let text = if path.ends_with(CARD_TABLE) {
                    validation.markdown()
                } else {
                    validation.plot()?
                };
                let bytes = self.guard.write_side_file(&path, &text)?;
                side_files.push(WrittenFile { path, bytes });
            }
        }
        Ok(Report {
            outputs: reports,
            validation,
            calibration: None,
            side_files,
        })
    }
}

fn holds_something(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.len() > 0)
}
