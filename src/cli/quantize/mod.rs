//! `ggmill quantize`, with llama-quantize's command line.

mod job;

use std::path::{Path, PathBuf};

use super::comparison::Gates;
use super::loading::Loading;
use super::options::{Compute, Scoring, decimal_size};
use super::replacing::Consent;
use super::terminal::Bars;
use super::{Outcome, calibration, written, wrong_usage};
use crate::common::error::{Doing, InFile, Result};
use crate::common::text;
use crate::engine::Model;
use crate::evaluate;
use crate::gguf::TensorType;

use crate::quantize::overrides::{KeyOverride, TypeRule, writable_type};
use crate::quantize::{FileType, Imatrix, Options, Recipe};
use crate::source::{Needs, Source};
use crate::sys::atomic;
use crate::tokenizer::Tokenizer;
use crate::write::Sharding;
use job::{Job, Target, Validation};

/// Quantize a GGUF or a checkpoint
#[derive(clap::Args)]
#[command(
    override_usage = "ggmill quantize [OPTIONS] SOURCE [OUTPUT] TYPE [THREADS]\n       ggmill quantize [OPTIONS] SOURCE [FOLDER] TYPE,TYPE,... [THREADS]",
    after_help = "Example:\n  ggmill quantize --validate HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf Q4_0",
    group(clap::ArgGroup::new("judging").args(["file", "prompt", "context", "chunks", "max_kld", "max_ppl_ratio"]).multiple(true).requires("validate"))
)]
pub(super) struct Args {
    /// A GGUF file, or the folder or Hub name of a checkpoint or a PEFT adapter
    source: PathBuf,
    #[arg(value_name = "TYPE", required = true, help = type_help())]
    rest: Vec<PathBuf>,
    #[command(flatten)]
    compute: Compute,
    /// Show each tensor's type, the rule behind it and the exact size, and write nothing
    #[arg(long, conflicts_with = "validate")]
    dry_run: bool,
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
    consent: Consent,
    #[command(flatten)]
    loading: Loading,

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
    /// Write TQ2_0 even from weights that are not ternary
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

struct Positional {
    output: Option<PathBuf>,
    types: Vec<FileType>,
    threads: Option<i32>,
}

/// Splits `[OUTPUT] TYPE [THREADS]`. Anything more, as from a shell's `*`, is refused.
fn positional(words: &[PathBuf]) -> Result<Positional, String> {
    let word = |index: usize| words[index].to_string_lossy();
    // As in llama-quantize, a type's name is never the output's.
    let has_output = words.len() > 1 && !word(0).split(',').all(FileType::is_named_by);
    let at = usize::from(has_output);
    let is_gguf = |word: &PathBuf| word.extension().is_some_and(|extension| extension == "gguf");
    if words[at..].iter().any(is_gguf) || words.len() > at + 2 {
        let problem = match words.len() {
            1 => "TYPE is missing",
            2 => "TYPE is missing, or is not last",
            _ => "too many arguments (of a split model, give only the first shard)",
        };
        return Err(format!(
            "{problem}; expected SOURCE [OUTPUT] TYPE [THREADS], such as in.gguf out.gguf Q4_0"
        ));
    }
    let mut types = Vec::new();
    for name in word(at).split(',') {
        let file_type = name.trim().parse().map_err(|error: crate::Error| error.to_string())?;
        if types.contains(&file_type) {
            return Err(format!("{file_type} is given twice"));
        }
        types.push(file_type);
    }
    if types.len() > 1 && has_output && is_gguf(&words[0]) {
        return Err("several types make several files, so OUTPUT must be a folder".into());
    }
    let threads = (words.len() > at + 1).then(|| word(at + 1).parse().ok().filter(|&count| count <= 1024));
    let threads = threads.map(|count| count.ok_or_else(|| format!("{:?} is not a number of threads", word(at + 1))));
    Ok(Positional {
        output: has_output.then(|| words[0].clone()),
        types,
        threads: threads.transpose()?,
    })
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
            file_type,
            pure: self.pure,
            allow_requantize: self.allow_requantize,
            strict: self.strict,
            force: self.force,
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
        })
    }

    /// What validation will use, checked now so that it cannot fail after a long job.
    fn scoring(&self, source: &Source) -> Result<evaluate::Options> {
        let scoring = self.scoring.options()?;
        Model::without_layers(source)?;
        evaluate::chunks(&Tokenizer::new(&source.metadata).in_file(&source.path)?, &scoring)?;
        Ok(scoring)
    }

    /// With several types, `output` is their folder.
    fn targets(&self, source: &Source, output: Option<&Path>, types: &[FileType]) -> Result<Vec<Target>> {
        let target = |&file_type: &FileType| {
            let path = match output {
                Some(folder) if types.len() > 1 => folder.join(written::named_after(source, &file_type.to_string())),
                Some(file) => file.into(),
                None => written::default_name(source, file_type),
            };
            Ok(Target {
                recipe: Recipe::new(source, &self.options(file_type, source)?, &Bars::default())?,
                path,
            })
        };
        types.iter().map(target).collect()
    }

    pub fn run(mut self) -> Result<Outcome> {
        let Positional { output, types, threads } =
            positional(&self.rest).unwrap_or_else(|message| wrong_usage("quantize", message));
        self.compute.threads.threads = threads.or(self.compute.threads.threads);
        self.compute.apply()?;
        // Before anything is fetched. The name of shards is only their prefix.
        let is_one_file = types.len() == 1 && !self.dry_run && !self.keep_split && self.split_max_size.is_none();
        output
            .iter()
            .filter(|_| is_one_file)
            .try_for_each(|output| atomic::check_target(output, &[]))?;

        let source = self
            .loading
            .open_for(if self.dry_run { Needs::Headers } else { Needs::Weights }, &self.source)?;
        let targets = self.targets(&source, output.as_deref(), &types)?;
        if self.dry_run {
            for Target { recipe, path } in &targets {
                written::show_plan(recipe)?;
                written::show_summary("Would write", &source, recipe, path)?;
            }
            return Ok(Outcome::Done);
        }

        let folder = targets[0].path.parent().filter(|_| types.len() > 1).map(Path::to_owned);
        let validation = self
            .validate
            .then(|| self.scoring(&source))
            .transpose()?
            .map(|options| Validation {
                options,
                text_name: self.scoring.text.name(),
                gates: &self.gates,
                card_folder: folder.as_deref(),
            });
        let calibration = self.calibration.settings()?;
        folder
            .iter()
            .try_for_each(|folder| std::fs::create_dir_all(folder).doing("create the folder", folder))?;
        Job {
            source: &source,
            targets,
            calibration,
            validation,
            consent: &self.consent,
        }
        .run()
    }
}
