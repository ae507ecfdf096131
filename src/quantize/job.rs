//! Runs a quantization job from start to end. Its entry point is [`quantize`].
//!
//! A job goes through these steps:
//!
//! 1. It reads and checks the options and the output paths, before it downloads or computes anything.
//! 2. It chooses the tensor types of each output, which gives a [`Recipe`]. A dry run stops here.
//! 3. It writes each output under a temporary name, with calibration if that was asked for.
//! 4. It validates the outputs against the source if that was asked for, and renames them to their final paths.

use std::path::{Path, PathBuf};

use super::budget::MixSearch;
use super::calibrate::{self, Journal, Settings};
use super::projector::{self, ProjectorOutput};
use super::report::{CalibrationReport, OutputReport, Report};
use super::target::{self, Target};
use super::{Calibration, ConvertOptions, Options, Recipe, RecipeOptions, convert_with, dry_run, overrides};
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, IoContext, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::dataset::Portion;
use crate::embed;
use crate::evaluate::{self, Rendering, Validation};
use crate::source::{Source, shards};
use crate::sys::atomic;
use crate::write::report::WrittenFile;
use crate::write::{OutputKind, OverwriteGuard, Plan, Sharding, StagedFiles, would_replace_files};

/// The name of the table for a model card, which a validated job with several targets writes into its output folder.
const MODEL_CARD_TABLE: &str = "validation.md";
/// The name of the plot that is written beside that table.
const MODEL_CARD_PLOT: &str = "validation.svg";

/// Quantizes `source` once for each of the options' targets. Each file appears whole or not at all.
///
/// With one target, `output` is the file. With several, it is a folder, in which each file is named `NAME-TARGET.gguf`.
/// A calibration that is cancelled or killed resumes from its last finished layer when the same job is run again.
/// A file that fails its validation is not an error: the report says so, and [`Report::passed`] is then false.
/// A multimodal checkpoint's projector is written beside the outputs, unless the source was opened without it.
pub fn quantize(
    source: &Source,
    output: impl AsRef<Path>,
    options: &Options,
    progress: &dyn Progress,
) -> Result<Report> {
    if source.is_checkpoint && source.is_projector() {
        return quantize_projector(source, output.as_ref(), options, progress);
    }
    Job::new(source, output.as_ref(), options, progress)?.run(source)
}

/// Writes only a checkpoint's projector, in the type that it would have beside a model of the options' type.
fn quantize_projector(source: &Source, output: &Path, options: &Options, progress: &dyn Progress) -> Result<Report> {
    let is_run = options.calibration.is_some() || options.validation.is_some();
    let ([Target::Type(model_type)], false) = (&options.targets[..], is_run) else {
        let message = diagnostic![Setting::Mmproj, " takes one type, and neither calibrates nor validates"];
        return Err(Error::invalid_options(message));
    };
    let conversion = ConvertOptions {
        file_type: Some(projector::file_type_for(source, Some(*model_type))),
        dry_run: options.dry_run,
        overwrite: options.overwrite,
        ..ConvertOptions::default()
    };
    Ok(Report::new(vec![convert_with(source, output, &conversion, progress)?]))
}

/// An output that has been written completely, but still has a temporary name.
struct StagedOutput {
    files: StagedFiles,
    /// How its calibration went, if it was calibrated.
    calibration: Option<CalibrationReport>,
}

/// Whether the plans that are being checked have their final tensor types.
#[derive(Clone, Copy, PartialEq)]
enum TensorTypes {
    Final,
    /// The types are placeholders, because the search for a target size has not run yet.
    NotChosenYet,
}

/// A validation whose texts have been read, of the kind that suits the model.
enum Judge<'a> {
    LanguageModel(Box<Validation<'a>>),
    EmbeddingModel(embed::Validation<'a>),
}

/// The state of one call of [`quantize`].
struct Job<'a> {
    options: &'a Options,
    /// The options that decide the tensor types, with the files that they name already read.
    recipe_options: RecipeOptions,
    /// The calibration's settings, if the job calibrates.
    calibration: Option<Settings>,
    /// The journal from which an interrupted calibration resumes, once it is open. It must be kept until the outputs have
    /// been renamed.
    journal: Option<Journal>,
    /// The validation with its texts already tokenized, if the job validates.
    validation: Option<Judge<'a>>,
    /// The folder that receives the outputs, if there are several targets.
    output_folder: Option<&'a Path>,
    /// The output path of each target, in the order of the targets.
    output_paths: Vec<PathBuf>,
    guard: OverwriteGuard<'a>,
    progress: &'a dyn Progress,
}

impl<'a> Job<'a> {
    /// Reads and checks every input except the weights, so that none of them can fail the job after hours of work.
    fn new(source: &Source, output: &'a Path, options: &'a Options, progress: &'a dyn Progress) -> Result<Self> {
        options.check()?;
        if options.calibration.is_some() || options.has_size_targets() {
            source.refuse_global_scales("calibration or a target size")?;
        }
        let mut calibrated_on = options.calibration.as_ref().and_then(Calibration::input);
        let mut validation = None;
        if let Some(validation_options) = &options.validation {
            validation = Some(if embed::is_judged_by_embeddings(source, validation_options) {
                Judge::EmbeddingModel(embed::Validation::new(source, validation_options)?)
            } else {
                let validation = Validation::new(source, validation_options, calibrated_on.as_ref(), progress)?;
                Judge::LanguageModel(Box::new(validation))
            });
            if let Some(input) = &mut calibrated_on
                && validation_options
                    .inputs()
                    .iter()
                    .any(|judged| judged.is_same_data(input))
            {
                input.portion = Portion::ForCalibration;
            }
        }
        let calibration = match &options.calibration {
            Some(calibration) => Some(calibration.settings(source, calibrated_on.as_ref())?),
            None => None,
        };
        let recipe_options = options.for_recipes(source)?;
        overrides::check_tokenizer_survives(source, &recipe_options.key_overrides, options.force, progress)?;

        let mut output_folder = None;
        let mut output_paths = Vec::new();
        if options.targets.len() > 1 {
            output_folder = Some(output);
            for target in &options.targets {
                output_paths.push(output.join(target::file_name_for_model(source, target)));
            }
        } else {
            output_paths.push(output.to_owned());
        }

        let inputs = [source.files.clone(), options.input_files()].concat();
        Ok(Self {
            options,
            recipe_options,
            calibration,
            journal: None,
            validation,
            output_folder,
            output_paths,
            guard: OverwriteGuard::new(&inputs, options.overwrite, progress),
            progress,
        })
    }

    /// Runs the job. If `source` is a model on the Hub, only its headers may have been downloaded so far.
    fn run(mut self, source: &Source) -> Result<Report> {
        let is_dry_run = self.options.dry_run;
        // This fails early if a file is in the projector's way.
        self.projector(source)?;
        if !source.has_weights && !is_dry_run {
            self.check_before_download(source)?;
        }
        // Even a dry run needs the weights if it has to measure them to meet a target size.
        let downloaded;
        let source = if !is_dry_run || self.options.has_size_targets() {
            downloaded = source.with_weights(self.progress)?;
            &*downloaded
        } else {
            source
        };

        let recipes = self.make_recipes(source, self.progress)?;
        let mut outputs: Vec<(Recipe, PathBuf)> = recipes.into_iter().zip(self.output_paths.clone()).collect();
        let projector = self.projector(source)?;
        let mut report = if is_dry_run {
            dry_run::report(source, &outputs, self.options, self.calibration.as_ref(), self.progress)?
        } else {
            self.write(source, &mut outputs, projector.as_ref())?
        };
        if let Some(projector) = projector {
            for output in report.outputs.iter_mut().filter(|output| output.kept_older.is_none()) {
                output.mmproj = Some(projector.report()?);
            }
        }
        Ok(report)
    }

    /// Plans the projector that goes beside the outputs, if `source` has one, and checks that it may be written.
    fn projector(&mut self, source: &Source) -> Result<Option<ProjectorOutput>> {
        let target = &self.options.targets[0];
        let model_type = match target {
            Target::Type(file_type) => Some(*file_type),
            _ => None,
        };
        let projector = ProjectorOutput::new(source, model_type, &self.output_paths[0], &target.to_string())?;
        if let Some(projector) = &projector
            && !self.options.dry_run
        {
            self.create_output_folder()?;
            projector.check(&mut self.guard)?;
        }
        Ok(projector)
    }

    fn create_output_folder(&self) -> Result<()> {
        match self.output_folder {
            Some(folder) => std::fs::create_dir_all(folder).io_context("create the folder", folder),
            None => Ok(()),
        }
    }

    /// Writes all files under temporary names, and then finishes the job.
    fn write(
        &mut self,
        source: &Source,
        outputs: &mut [(Recipe, PathBuf)],
        projector: Option<&ProjectorOutput>,
    ) -> Result<Report> {
        // The projector comes first, so that a fault in it does not show only after hours of calibration.
        let staged_projector = match projector {
            Some(projector) => Some((projector, projector.stage(self.progress)?)),
            None => None,
        };
        let staged = match self.calibration.take() {
            Some(settings) => self.stage_calibrated(source, outputs, &settings)?,
            None => self.stage_uncalibrated(outputs)?,
        };
        self.finish(source, outputs, staged, staged_projector)
    }

    /// Runs every check that needs only the model's headers, so that a bad option or output path does not waste a
    /// download. It shows no notes, since the same steps run again once the weights are there.
    fn check_before_download(&mut self, source: &Source) -> Result<()> {
        if self.options.has_size_targets() {
            let recipe_options = self.recipe_options.clone();
            self.prepare_size_search(source, &recipe_options, &())?;
        } else {
            self.make_recipes(source, &())?;
        }
        Ok(())
    }

    /// Chooses the tensor types for each target, and checks that the resulting files can be written.
    fn make_recipes(&mut self, source: &Source, progress: &dyn Progress) -> Result<Vec<Recipe>> {
        let recipe_options = self.recipe_options.clone();
        let mut recipes = Vec::new();
        if self.options.has_size_targets() {
            let search = self.prepare_size_search(source, &recipe_options, progress)?;
            match &self.calibration {
                Some(settings) if self.options.dry_run => dry_run::announce_cost(source, &search, settings, progress)?,
                Some(settings) => {
                    let paths = &self.output_paths;
                    self.journal = Some(calibrate::open_journal(source, settings, &paths[0], paths.len())?);
                }
                None => {}
            }
            recipes = search.run(self.calibration.as_ref(), self.journal.as_mut(), progress)?;
        } else {
            for target in &self.options.targets {
                if let Target::Type(file_type) = target {
                    recipes.push(Recipe::new(source, &recipe_options.with_type(*file_type), progress)?);
                }
            }
        }

        let plans: Vec<&Plan> = recipes.iter().map(|recipe| &recipe.plan).collect();
        let mut total_bytes = 0;
        for (plan, path) in plans.iter().zip(&self.output_paths) {
            total_bytes += plan.file_bytes(path)?;
        }
        self.check_outputs(&plans, total_bytes, TensorTypes::Final)?;
        Ok(recipes)
    }

    /// Sets up the search for the tensor types that best meet the target sizes. The search takes long, so the outputs
    /// are checked first, with the largest size that they can have.
    fn prepare_size_search<'search>(
        &mut self,
        source: &'search Source,
        recipe_options: &'search RecipeOptions,
        progress: &dyn Progress,
    ) -> Result<MixSearch<'search>>
    where
        'a: 'search,
    {
        let search = MixSearch::new(source, recipe_options, self.options, progress)?;
        self.check_outputs(&search.outlines(), search.max_total_bytes()?, TensorTypes::NotChosenYet)?;
        Ok(search)
    }

    /// Checks that the job may create or replace every file that it might write, and that the disk has room for
    /// `total_bytes`. `plans` has one plan for each target.
    fn check_outputs(&mut self, plans: &[&Plan], total_bytes: u64, types: TensorTypes) -> Result<()> {
        if self.options.dry_run {
            return Ok(());
        }
        self.create_output_folder()?;
        for (plan, path) in plans.iter().zip(&self.output_paths) {
            let mut shard_sets = vec![plan.paths(path)?];
            // The number of shards depends on the types, so any set of shards with this prefix may end up being
            // replaced.
            if types == TensorTypes::NotChosenYet && matches!(plan.sharding, Sharding::MaxBytes(_)) {
                shard_sets.extend(shards::existing_sets(&shards::prefix_of(path)));
            }
            for paths in &shard_sets {
                self.guard.check(OutputKind::Model(plan), paths)?;
            }
            if self.can_fail_validation() && shard_sets.iter().any(|paths| would_replace_files(paths)) {
                let rejected_paths = plan.paths(&rejected_path(path))?;
                self.guard.check(OutputKind::RejectedModel(plan), &rejected_paths)?;
            }
        }
        for (path, _) in self.side_files()? {
            self.guard.check(OutputKind::SideFile, &[path])?;
        }
        atomic::check_free_space(&self.output_paths[0], total_bytes)
    }

    /// Returns whether an output could fail its validation. That takes either a threshold to exceed, or a metadata
    /// override, which might change the tokenizer.
    fn can_fail_validation(&self) -> bool {
        let Some(validation) = &self.options.validation else {
            return false;
        };
        let gates = [
            validation.max_kld,
            validation.max_ppl_ratio,
            validation.min_cosine,
            validation.min_agreement,
        ];
        gates.iter().any(Option::is_some) || !self.options.key_overrides.is_empty()
    }

    /// Returns the paths of the table and the plots that are written after validation.
    fn side_files(&self) -> Result<Vec<(PathBuf, Rendering)>> {
        let (Some(validation), Some(Judge::LanguageModel(_))) = (&self.options.validation, &self.validation) else {
            return Ok(Vec::new());
        };
        let mut files = Vec::new();
        if let Some(folder) = self.output_folder {
            files.push((folder.join(MODEL_CARD_TABLE), Rendering::MarkdownTable));
            files.push((folder.join(MODEL_CARD_PLOT), Rendering::SvgPlot));
        }
        let mut asked_for = validation.side_files()?;
        asked_for.retain(|(path, _)| files.iter().all(|(own, _)| own != path));
        files.extend(asked_for);
        Ok(files)
    }

    /// Calibrates all outputs together, and writes them under temporary names.
    fn stage_calibrated(
        &mut self,
        source: &Source,
        outputs: &mut [(Recipe, PathBuf)],
        settings: &Settings,
    ) -> Result<Vec<StagedOutput>> {
        let outputs = outputs.iter_mut().map(|(recipe, path)| calibrate::Output {
            plan: &mut recipe.plan,
            path,
        });
        let results = calibrate::stage(source, outputs.collect(), settings, &mut self.journal, self.progress)?;
        let mut staged = Vec::new();
        for result in results {
            staged.push(StagedOutput {
                calibration: Some(CalibrationReport::new(&result)),
                files: result.files,
            });
        }
        Ok(staged)
    }

    /// Quantizes each output without calibration, and writes it under a temporary name.
    fn stage_uncalibrated(&self, outputs: &[(Recipe, PathBuf)]) -> Result<Vec<StagedOutput>> {
        let calibration_would_be_lossless = outputs
            .iter()
            .any(|(recipe, _)| calibrate::has_hidden_grid(&recipe.plan));
        if calibration_would_be_lossless {
            self.progress.advise(&diagnostic![
                "the weights already lie on a grid, as after quantization-aware training, but llama-quantize's rounding \
                 changes them; ",
                Setting::Calibrate,
                " keeps them exactly"
            ]);
        }
        let mut staged = Vec::new();
        for (recipe, path) in outputs {
            staged.push(StagedOutput {
                files: recipe.plan.stage(path, "Quantizing", self.progress)?,
                calibration: None,
            });
        }
        Ok(staged)
    }

    /// Validates the staged outputs, renames them to their final paths, and writes the side files.
    fn finish(
        &mut self,
        source: &Source,
        outputs: &[(Recipe, PathBuf)],
        staged: Vec<StagedOutput>,
        staged_projector: Option<(&ProjectorOutput, StagedFiles)>,
    ) -> Result<Report> {
        // An existing file is replaced only by one that has passed, so in that case validation comes first. Otherwise
        // the new files are renamed first, so that they are not lost if the validation is interrupted.
        let mut report = Report::new(Vec::new());
        let validates_first = staged.iter().any(|output| would_replace_files(&output.files.paths));
        if self.validation.is_some() && validates_first {
            let mut models = Vec::new();
            for output in &staged {
                models.push(output.files.as_source()?);
            }
            self.validate(source, &models, &mut report)?;
        }

        for (index, output) in staged.into_iter().enumerate() {
            let (recipe, path) = &outputs[index];
            let committed = self.commit(source, recipe, path, output, report.has_failed(index))?;
            report.outputs.push(committed);
        }
        // An older model that stays also keeps its own projector.
        if let Some((projector, files)) = staged_projector
            && report.outputs.iter().any(|output| output.kept_older.is_none())
        {
            projector.commit(files, &mut self.guard)?;
        }
        if let Some(journal) = self.journal.take() {
            journal.discard();
        }

        if self.validation.is_some() && !validates_first {
            let mut models = Vec::new();
            for output in &report.outputs {
                models.push(shards::open(&output.written.files[0].path)?);
            }
            self.validate(source, &models, &mut report)?;
        }
        if let Some(validation) = &report.validation {
            report.side_files = self.write_side_files(validation)?;
        }
        Ok(report)
    }

    /// Compares the quantized `models` with the `source` that they were made from, and adds the result to `report`.
    fn validate(&self, source: &Source, models: &[Source], report: &mut Report) -> Result<()> {
        let models: Vec<&Source> = models.iter().collect();
        match &self.validation {
            Some(Judge::LanguageModel(validation)) => {
                report.validation = Some(validation.run(source, &models, self.progress)?);
            }
            Some(Judge::EmbeddingModel(validation)) => {
                report.embedding_validation = Some(validation.run(source, &models, self.progress)?);
            }
            None => {}
        }
        Ok(())
    }

    /// Renames one staged output to `path`. If it has failed validation and would replace an existing file, it is
    /// renamed to its [`rejected_path`] instead.
    fn commit(
        &mut self,
        source: &Source,
        recipe: &Recipe,
        path: &Path,
        staged: StagedOutput,
        has_failed: bool,
    ) -> Result<OutputReport> {
        let StagedOutput { mut files, calibration } = staged;
        let plan = &recipe.plan;
        let mut report;
        if has_failed && would_replace_files(&files.paths) {
            let rejected = rejected_path(path);
            files.retarget(plan.paths(&rejected)?)?;
            self.guard.commit(OutputKind::RejectedModel(plan), files)?;
            report = OutputReport::new(source, recipe, &rejected)?;
            report.kept_older = Some(path.to_owned());
        } else {
            self.guard.commit(OutputKind::Model(plan), files)?;
            report = OutputReport::new(source, recipe, path)?;
        }
        report.calibration = calibration;
        Ok(report)
    }

    /// Writes the results of the validation as a Markdown table and as SVG plots, wherever the job has a path for one.
    fn write_side_files(&mut self, report: &evaluate::Report) -> Result<Vec<WrittenFile>> {
        let mut written = Vec::new();
        for (path, rendering) in self.side_files()? {
            let text = report.render(rendering)?;
            let bytes = self.guard.write_side_file(&path, &text)?;
            written.push(WrittenFile { path, bytes });
        }
        Ok(written)
    }
}

/// Returns the path for a model that failed its validation and must not replace the existing file at `output`. For
/// `model.gguf` it is `model.rejected.gguf`.
fn rejected_path(output: &Path) -> PathBuf {
    match output.extension() {
        Some(extension) if extension.eq_ignore_ascii_case("gguf") => output.with_extension("rejected.gguf"),
        _ => output.with_added_extension("rejected"),
    }
}
