//! `ggmill quantize`, with llama-quantize's command line.

mod calibration;
mod positional;
mod show;
mod targets;

use std::path::PathBuf;

use ggmill::quantize::{self, FileType, KeyOverride, Options, TypeRule, writable_type};
use ggmill::{CacheType, Runtime, Source, TensorType};

use crate::failure::Result;
use crate::loading::{Loading, Parts};
use crate::options::{Cache, Compute, Consent, Scoring, Validating, decimal_size, several_files};
use crate::terminal::{self, JsonFlag, TerminalProgress};
use crate::{Outcome, validate, wrong_usage};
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
    group(clap::ArgGroup::new("judging").args(["file", "prompt", "chunks", "max_kld", "max_ppl_ratio", "min_cosine", "min_agreement", "replies", "speed", "markdown_file", "plot"]).multiple(true).requires("validate"))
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
    json_flag: JsonFlag,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    loading: Loading,
    #[command(flatten)]
    parts: Parts,

    #[command(flatten, next_help_heading = "Types")]
    sizes: targets::SizeFlags,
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
    /// Write a ternary type even from weights that are not ternary, the smallest types with no importance matrix,
    /// and overridden keys that break the tokenizer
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
    validating: Validating,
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
    /// Whether -c is the context of the runs to come, and not the length of validation's chunks.
    fn counts_memory(&self) -> bool {
        self.dry_run || !self.sizes.target_memory.is_empty()
    }

    /// Ends the program for the mistakes that clap cannot see.
    fn check_usage(&self) {
        if self.counts_memory() {
            return;
        }
        if self.cache.types() != [CacheType::F16; 2] {
            wrong_usage("quantize", "the cache's type needs --dry-run or --target-memory");
        }
        if self.scoring.context.is_some() && !self.validate {
            wrong_usage("quantize", "--ctx-size needs --validate, --dry-run or --target-memory");
        }
        if self.scoring.context.is_some_and(|tokens| tokens < 4) {
            wrong_usage("quantize", "--ctx-size must be 4 or more for --validate");
        }
    }

    /// The library's options for these flags, with no targets yet.
    fn options(&mut self) -> Result<Options> {
        let mut options = Options::for_targets(Vec::new());
        if self.counts_memory() {
            options.context = self.scoring.context.take().map(|tokens| tokens as usize);
        }
        if self.validate {
            let mut validation = self.scoring.options()?;
            self.validating.apply_to(&mut validation);
            validation.run_context = validation.run_context.or(options.context);
            validation.allow_tokenizer_mismatch = self.loading.allow_tokenizer_mismatch;
            options.validation = Some(validation);
        }
        if self.runtime.is_some() {
            options.runtime = Runtime::ArcLight;
        }
        options.dry_run = self.dry_run;
        options.overwrite = self.consent.yes;
        options.calibration = self.calibration.options(self.scoring.parse_special());
        options.pure = self.pure;
        options.leave_output_tensor = self.leave_output_tensor;
        options.output_tensor_type = self.output_tensor_type;
        options.token_embedding_type = self.token_embedding_type;
        options.tensor_types = self.tensor_type.clone();
        options.tensor_type_files = self.tensor_type_file.clone();
        options.strict = self.strict;
        options.allow_requantize = self.allow_requantize;
        options.force = self.force;
        options.imatrix = self.imatrix.clone();
        options.include_weights = self.include_weights.clone();
        options.exclude_weights = self.exclude_weights.clone();
        options.prune_layers = self.prune_layers.clone();
        options.key_overrides = self.override_kv.clone();
        options.split_max_size = self.split_max_size;
        options.keep_split = self.keep_split;
        options.cache_types = self.cache.types();
        Ok(options)
    }

    fn open_source(&self) -> Result<Source> {
        let options = self.parts.applied_to(self.loading.options());
        Ok(Source::open_with(&self.source, &options, &TerminalProgress::default())?)
    }

    pub fn run(mut self) -> Result<Outcome> {
        self.check_usage();
        let mut options = self.options()?;
        let sizes = self.sizes.targets();
        if self.dry_run && self.rest.is_empty() && sizes.is_empty() {
            self.compute.apply()?;
            let list = quantize::list_types(&self.open_source()?, &options)?;
            self.json_flag.show(show::format_types(&list), &list)?;
            return Ok(Outcome::Done);
        }
        let words = Positional::new(&self.rest, sizes).unwrap_or_else(|message| wrong_usage("quantize", message));
        options.targets = words.targets;
        self.compute.threads.threads = words.threads.or(self.compute.threads.threads);
        let nodes = self.compute.apply()?;

        // The job fetches the weights itself, once it has checked everything else.
        let source = self.open_source()?;
        let output = words.output.unwrap_or_else(|| options.default_output(&source));
        let report = nodes.install(|| quantize::quantize(&source, output, &options, &TerminalProgress::default()))?;
        self.json_flag
            .show(show::format_report(&report, self.dry_run), &report)?;
        for output in &report.outputs {
            if let Some(older) = &output.kept_older {
                let rejected = output.written.files[0].path.display();
                terminal::note(&format!(
                    "{} stays as it was; the rejected file is {rejected}",
                    older.display()
                ));
            }
        }
        // A rejected file is not at the path that its validation names.
        if !report.passed()
            && report.outputs.iter().all(|output| output.kept_older.is_none())
            && let Some(validation) = &report.validation
            && let Some(pointer) = validate::pointer_to_blame(validation, &self.scoring, &self.loading)
        {
            terminal::note(&pointer);
        }
        Ok(Outcome::passed_if(report.passed()))
    }
}
