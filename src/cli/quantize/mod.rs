//! `ggmill quantize`, with llama-quantize's command line.

mod budget;
mod dry_run;
mod job;
mod positional;

use std::path::{Path, PathBuf};

use super::comparison::Gates;
use super::loading::Loading;
use super::options::{Cache, Compute, Named, Scoring, decimal_size, several_files};
use super::replacing::Consent;
use super::terminal::{Bars, Form};
use super::{Outcome, calibration, written, wrong_usage};
use crate::arch::CacheType;
use crate::common::error::{Doing, InFile, Result};
use crate::common::text;
use crate::engine::{Model, Usage};
use crate::evaluate;
use crate::gguf::TensorType;
use crate::quantize::budget::{Budget, recipes};
use crate::quantize::overrides::{KeyOverride, TypeRule, writable_type};
use crate::quantize::{FileType, Imatrix, Options, Recipe};
use crate::source::{Needs, Source};
use crate::sys::atomic;
use crate::tokenizer::Tokenizer;
use crate::write::Sharding;
use job::{Job, Target, Validation};
use positional::Positional;

/// Quantize a GGUF or a checkpoint
#[derive(clap::Args)]
#[command(
    override_usage = "ggmill quantize [OPTIONS] SOURCE [OUTPUT] TYPE [THREADS]\n       ggmill quantize [OPTIONS] SOURCE [FOLDER] TYPE,TYPE,... [THREADS]\n       ggmill quantize [OPTIONS] --target-size SIZE SOURCE [OUTPUT]",
    after_help = "Which type? Q4_K_M is the usual choice. Q6_K and Q8_0 lose almost nothing, and suit models below a billion \
        weights. Q4_0 runs fastest. Below 4 bits, or for a fixed budget, use --target-size or --target-memory. --calibrate \
        makes each of them better. With no TYPE, --dry-run lists each type's size and memory.\n\n\
        Example:\n  ggmill quantize --validate HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf Q4_0",
    mut_arg("file", several_files),
    mut_arg("context", |arg| arg.value_parser(clap::value_parser!(u32)).help("With --dry-run or --target-memory, the context to run with; 0 is the model's own. Else the tokens in a chunk [default: 512]")),
    group(clap::ArgGroup::new("judging").args(["file", "prompt", "chunks", "max_kld", "max_ppl_ratio"]).multiple(true).requires("validate"))
)]
pub(super) struct Args {
    /// A GGUF file, or the folder or Hub name of a checkpoint or a PEFT adapter
    source: PathBuf,
    #[arg(value_name = "TYPE", help = type_help())]
    rest: Vec<PathBuf>,
    #[command(flatten)]
    compute: Compute,
    /// Show each tensor's type, the rule behind it, the exact size and the memory to run it, and write nothing
    #[arg(long, conflicts_with = "validate")]
    dry_run: bool,
    #[command(flatten)]
    cache: Cache,
    /// Write shards of at most this much tensor data, such as 500M or 2G
    #[arg(long, value_name = "SIZE", value_parser = decimal_size, conflicts_with = "keep_split")]
    split_max_size: Option<u64>,
    /// Write the same shards as the input has
    #[arg(long)]
    keep_split: bool,
    /// Drop these layers and renumber the rest
    #[arg(long, value_name = "L0,L1,...", value_delimiter = ',')]
    prune_layers: Vec<usize>,
    /// Set a key; TYPE is int, float, bool or str
    #[arg(long, value_name = "KEY=TYPE:VALUE")]
    override_kv: Vec<KeyOverride>,
    /// Accepted for llama-quantize's sake; ggmill never holds a whole tensor
    #[arg(long, value_name = "MIB")]
    max_buffer_size: Option<u64>,
    #[command(flatten)]
    form: Form,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    loading: Loading,

    #[command(flatten, next_help_heading = "Types")]
    budget: budget::Flags,
    /// Give every matrix the base type, with no mix
    #[arg(long, help_heading = "Types")]
    pure: bool,
    /// Copy output.weight as it is
    #[arg(long, help_heading = "Types")]
    leave_output_tensor: bool,
    /// The type of the output matrix
    #[arg(long, value_name = "TYPE", value_parser = writable_type, help_heading = "Types")]
    output_tensor_type: Option<TensorType>,
    /// The type of the token embedding
    #[arg(long, value_name = "TYPE", value_parser = writable_type, help_heading = "Types")]
    token_embedding_type: Option<TensorType>,
    /// The type of the tensors whose names match a regular expression; the first rule that matches wins
    #[arg(long, value_name = "PATTERN=TYPE", help_heading = "Types")]
    tensor_type: Vec<TypeRule>,
    /// More such rules, separated by white space
    #[arg(long, value_name = "FILE", help_heading = "Types")]
    tensor_type_file: Vec<PathBuf>,
    /// Refuse to substitute another type where rows do not divide into blocks
    #[arg(long, help_heading = "Types")]
    strict: bool,
    /// Keep to the types and the order of keys that this runtime needs
    #[arg(long, value_parser = ["arclight"], help_heading = "Types")]
    runtime: Option<String>,
    /// Accept tensors that are already quantized
    #[arg(long, help_heading = "Types")]
    allow_requantize: bool,
    /// Write a ternary type even from weights that are not ternary, and the smallest types with no importance matrix
    #[arg(long, help_heading = "Types")]
    force: bool,

    /// Round with an importance matrix, in GGUF or the older .dat form
    #[arg(long, value_name = "FILE", help_heading = "Rounding")]
    imatrix: Option<PathBuf>,
    /// Use only its entries whose names contain this
    #[arg(
        long,
        value_name = "TEXT",
        requires = "imatrix",
        conflicts_with = "exclude_weights",
        help_heading = "Rounding"
    )]
    include_weights: Vec<String>,
    /// Leave out its entries whose names contain this
    #[arg(long, value_name = "TEXT", requires = "imatrix", help_heading = "Rounding")]
    exclude_weights: Vec<String>,
    #[command(flatten, next_help_heading = "Rounding")]
    calibration: calibration::Flags,

    /// Then compare the result with SOURCE, as `ggmill validate` does
    #[arg(long, help_heading = "Validation")]
    validate: bool,
    #[command(flatten, next_help_heading = "Validation")]
    scoring: Scoring,
    #[command(flatten)]
    gates: Gates,
}

fn type_help() -> String {
    format!(
        "One of {}, in any case, or its id. An OUTPUT before it defaults to ggml-model-TYPE.gguf beside a GGUF, and to \
         NAME-TYPE.gguf here for a checkpoint. THREADS after it is the same as -t. With several types, each file \
         is NAME-TYPE.gguf in FOLDER",
        FileType::all_names()
    )
}

impl Args {
    fn imatrix(&self) -> Result<Option<Imatrix>> {
        let Some(path) = &self.imatrix else { return Ok(None) };
        let mut imatrix = Imatrix::read(path)?;
        imatrix
            .select(&self.include_weights, true)
            .and_then(|()| imatrix.select(&self.exclude_weights, false))
            .in_file(path)?;
        Ok(Some(imatrix))
    }

    fn options(&self, file_type: FileType, source: &Source) -> Result<Options> {
        let mut type_rules = self.tensor_type.clone();
        for path in &self.tensor_type_file {
            for rule in text::read(path)?.split_whitespace() {
                type_rules.push(
                    rule.parse()
                        .map_err(|problem| format!("in the rule {rule:?}: {problem}"))
                        .in_file(path)?,
                );
            }
        }
        let input_shards = source.shard_count();
        let like_input = if self.keep_split && input_shards > 1 {
            Sharding::LikeInput(input_shards)
        } else {
            Sharding::OneFile
        };
        Ok(Options {
            pure: self.pure,
            allow_requantize: self.allow_requantize,
            strict: self.strict,
            force: self.force,
            is_provisional: self.calibration.calibrate || self.dry_run,
            for_arclight: self.runtime.is_some(),
            leave_output: self.leave_output_tensor,
            output_type: self.output_tensor_type,
            embedding_type: self.token_embedding_type,
            type_rules,
            key_overrides: self.override_kv.clone(),
            imatrix: self.imatrix()?,
            pruned_layers: self.prune_layers.clone(),
            sharding: self.split_max_size.map_or(like_input, Sharding::MaxBytes),
            other_inputs: self
                .tensor_type_file
                .iter()
                .chain(&self.scoring.text.file)
                .chain(&self.calibration.calibration_text)
                .cloned()
                .collect(),
            ..Options::new(file_type)
        })
    }

    /// What validation will use, checked now so that it cannot fail after a long job.
    fn texts(&self, source: &Source) -> Result<Vec<Named>> {
        let texts = self.scoring.texts()?;
        Model::without_layers(source)?;
        let tokenizer = Tokenizer::new(&source.metadata).in_file(&source.path)?;
        for text in &texts {
            evaluate::chunks(&tokenizer, &text.options)?;
        }
        Ok(texts)
    }

    /// Leaves out the types that cannot be made from the source, unless that is all of them.
    fn list_types(&self, usage: Usage) -> Result<()> {
        self.compute.apply()?;
        let source = self.loading.open_for(Needs::Headers, &self.source)?;
        let options = self.options(FileType::Q8_0, &source)?;
        let has_experts = source.tensors.iter().any(|tensor| tensor.name.contains("_exps."));
        let is_listed = |file_type: &FileType| {
            let is_plain = file_type.id_and_base().is_some_and(|(_, base)| !base.is_interleaved());
            is_plain && (has_experts || *file_type != FileType::MXFP4_MOE)
        };
        let recipe = |file_type| {
            Recipe::new(
                &source,
                &Options {
                    file_type,
                    ..options.clone()
                },
                &(),
            )
        };
        let types = FileType::ALL.iter().copied().filter(is_listed);
        let recipes = Vec::from_iter(types.filter_map(|file_type| Some((file_type, recipe(file_type).ok()?))));
        if recipes.is_empty() {
            recipe(FileType::Q8_0)?;
        }
        dry_run::show_types(recipes, usage, self.form)
    }

    fn recipes(&self, source: &Source, types: &[FileType], budgets: &[Budget]) -> Result<Vec<Recipe>> {
        let progress = Bars::default();
        if budgets.is_empty() {
            let recipe = |&file_type| Recipe::new(source, &self.options(file_type, source)?, &progress);
            return types.iter().map(recipe).collect();
        }
        let options = self.options(FileType::Q8_0, source)?;
        recipes(source, &options, budgets, self.calibration.calibrate, &progress)
    }

    pub fn run(mut self) -> Result<Outcome> {
        // Here the context is that of the runs to come, and not of validation's chunks.
        let counts_memory = self.budget.counts_memory() || self.dry_run;
        let context = self.scoring.context.take_if(|_| counts_memory);
        let usage = Usage {
            context: context.map(|context| context as usize),
            cache_types: self.cache.types(),
        };
        if usage.cache_types != [CacheType::F16; 2] && !counts_memory {
            wrong_usage("quantize", "the cache's type needs --dry-run or --target-memory");
        }
        if self.scoring.context.is_some() && !self.validate {
            wrong_usage("quantize", "--ctx-size needs --validate, --dry-run or --target-memory");
        }
        if self.scoring.context.is_some_and(|tokens| tokens < 4) {
            wrong_usage("quantize", "--ctx-size must be 4 or more for --validate");
        }
        let budgets = self.budget.budgets(usage);
        if self.dry_run && self.rest.is_empty() && budgets.is_empty() {
            return self.list_types(usage).map(|()| Outcome::Done);
        }
        let (budgets, endings): (Vec<_>, _) = budgets.into_iter().unzip();
        let Positional {
            output,
            types,
            threads,
            endings,
        } = Positional::new(&self.rest, endings).unwrap_or_else(|message| wrong_usage("quantize", message));
        self.compute.threads.threads = threads.or(self.compute.threads.threads);
        self.compute.apply()?;
        // Before anything is fetched. The name of shards is only their prefix.
        let is_one_file = endings.len() == 1 && !self.dry_run && !self.keep_split && self.split_max_size.is_none();
        output
            .iter()
            .filter(|_| is_one_file)
            .try_for_each(|output| atomic::check_target(output, &[]))?;

        let is_measured = !budgets.is_empty();
        let needs = if self.dry_run && !is_measured {
            Needs::Headers
        } else {
            Needs::Weights
        };
        let source = self.loading.open_for(needs, &self.source)?;
        let path = |ending: &String| match &output {
            Some(folder) if endings.len() > 1 => folder.join(written::named_after(&source, ending)),
            Some(file) => file.clone(),
            None => written::default_name(&source, ending),
        };
        let paths = Vec::from_iter(endings.iter().map(path));
        // Measuring takes long, so all that can be refused comes first.
        if is_measured && is_one_file {
            atomic::check_target(&paths[0], &source.files)?;
        }
        let texts = self.validate.then(|| self.texts(&source)).transpose()?;
        let calibration = self.calibration.settings()?;
        let targets = self.recipes(&source, &types, &budgets)?.into_iter().zip(paths);
        let targets = Vec::from_iter(targets.map(|(recipe, path)| Target { recipe, path }));
        if self.dry_run {
            dry_run::show(&source, &targets, usage, calibration.as_ref(), self.form)?;
            return Ok(Outcome::Done);
        }

        let folder = targets[0]
            .path
            .parent()
            .filter(|_| targets.len() > 1)
            .map(Path::to_owned);
        let validation = texts.map(|texts| Validation {
            texts,
            gates: &self.gates,
            card_folder: folder.as_deref(),
        });
        folder
            .iter()
            .try_for_each(|folder| std::fs::create_dir_all(folder).doing("create the folder", folder))?;
        Job {
            source: &source,
            targets,
            calibration,
            validation,
            consent: &self.consent,
            form: self.form,
        }
        .run()
    }
}
