//! What a caller chooses about quantizing.

use std::path::PathBuf;

use super::importance::Imatrix;
use super::overrides::{KeyOverride, TypeRule, writable_type};
use super::planner::RecipeOptions;
use super::target::{self, Target};
use super::{Calibration, FileType};
use crate::arch::CacheType;
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, InFile, Result};
use crate::common::setting::Setting;
use crate::common::text;
use crate::engine::RunSettings;
use crate::evaluate;
use crate::gguf::TensorType;
use crate::source::Source;
use crate::write::Sharding;
use crate::write::compatibility::Runtime;

/// How to quantize. The defaults are llama-quantize's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// A file is written for each of these. They are either all file types, or all sizes.
    pub targets: Vec<Target>,
    /// Reports each tensor's type, the exact size and the memory to run it, and writes nothing.
    pub dry_run: bool,
    /// Replaces files even if they are not an earlier output of the same job.
    pub overwrite: bool,
    /// Compares each file with the source afterwards. A file that fails never replaces an older one.
    pub validation: Option<evaluate::Options>,
    /// Rounds so as to keep the model's outputs: slower, and much closer to the original.
    pub calibration: Option<Calibration>,

    /// Gives every matrix the base type, with no mix.
    pub pure: bool,
    /// Copies `output.weight` as it is.
    pub leave_output_tensor: bool,
    /// The type of the output matrix.
    pub output_tensor_type: Option<TensorType>,
    /// The type of the token embedding.
    pub token_embedding_type: Option<TensorType>,
    /// Types for the tensors whose names match a pattern. The first rule that matches wins.
    pub tensor_types: Vec<TypeRule>,
    /// Files with more such rules, separated by white space.
    pub tensor_type_files: Vec<PathBuf>,
    /// Refuses to give a tensor another type because its rows do not divide into blocks.
    pub strict: bool,
    /// Keeps to the types and the order of keys that this runtime needs.
    pub runtime: Runtime,
    /// Accepts tensors that are already quantized.
    pub allow_requantize: bool,
    /// Writes a ternary type even from weights that are not ternary, and the smallest types with no importance matrix.
    pub force: bool,

    /// An importance matrix to round with, in GGUF or in the older `.dat` form.
    pub imatrix: Option<PathBuf>,
    /// Uses only those of its entries whose names contain one of these.
    pub include_weights: Vec<String>,
    /// Leaves out those of its entries whose names contain one of these.
    pub exclude_weights: Vec<String>,

    /// Drops these layers, and renumbers the rest.
    pub prune_layers: Vec<usize>,
    /// Metadata keys to set in the output.
    pub key_overrides: Vec<KeyOverride>,
    /// Writes shards with at most this many bytes of tensor data.
    pub split_max_size: Option<u64>,
    /// Writes the same shards as the source has.
    pub keep_split: bool,

    /// The context that the file will be run with, for a dry run and for [`Target::Memory`]. 0 is the model's own.
    pub context: Option<usize>,
    /// How the KV cache will hold keys and values, for the same.
    pub cache_types: [CacheType; 2],
}

impl Options {
    /// The defaults for one file of a type.
    pub fn new(file_type: FileType) -> Self {
        Self::for_targets(vec![file_type.into()])
    }

    /// The defaults for the best mix of types in a file of at most so many bytes. Each tensor is measured first, which
    /// takes long.
    pub fn for_size(bytes: u64) -> Self {
        Self::for_targets(vec![Target::Size(bytes.into())])
    }

    /// The defaults for a file for each target. Several files make a ladder, and share their measuring and calibration.
    pub fn for_targets(targets: Vec<Target>) -> Self {
        Self {
            targets,
            dry_run: false,
            overwrite: false,
            validation: None,
            calibration: None,
            pure: false,
            leave_output_tensor: false,
            output_tensor_type: None,
            token_embedding_type: None,
            tensor_types: Vec::new(),
            tensor_type_files: Vec::new(),
            strict: false,
            runtime: Runtime::LlamaCpp,
            allow_requantize: false,
            force: false,
            imatrix: None,
            include_weights: Vec::new(),
            exclude_weights: Vec::new(),
            prune_layers: Vec::new(),
            key_overrides: Vec::new(),
            split_max_size: None,
            keep_split: false,
            context: None,
            cache_types: Default::default(),
        }
    }

    /// The output that the program uses if it is given none. For one target, that is `ggml-model-TYPE.gguf` beside a GGUF
    /// file, and `NAME-TYPE.gguf` in the current folder for any other source. A ladder goes into the current folder.
    pub fn default_output(&self, source: &Source) -> PathBuf {
        match &self.targets[..] {
            [target] => target::default_name(source, target),
            _ => PathBuf::new(),
        }
    }

    /// Whether the types are to be chosen by measuring, for a size.
    pub(super) fn is_measured(&self) -> bool {
        self.targets.iter().any(|target| !matches!(target, Target::Type(_)))
    }

    pub(super) fn usage(&self) -> RunSettings {
        RunSettings {
            context: self.context,
            cache_types: self.cache_types,
        }
    }

    /// Refuses options that contradict each other.
    pub(super) fn check(&self) -> Result<()> {
        let refuse = |problem: String| Err(Error::invalid_options(problem.into()));
        if self.targets.is_empty() {
            return refuse("there is no type or size to quantize to".into());
        }
        for (index, target) in self.targets.iter().enumerate() {
            if self.targets[..index].contains(target) {
                return refuse(format!("{target} is given twice"));
            } else if self.is_measured() && matches!(target, Target::Type(_)) {
                return refuse("a ladder takes either file types or sizes, but not both".into());
            }
        }
        for ty in [self.output_tensor_type, self.token_embedding_type]
            .into_iter()
            .flatten()
        {
            writable_type(&ty.to_string())?;
        }
        let is_calibrated = self.calibration.is_some();
        let is_pruned = !self.prune_layers.is_empty();
        let conflicts = [
            (
                is_calibrated && self.imatrix.is_some(),
                Setting::Calibrate,
                Setting::Imatrix,
            ),
            (is_calibrated && is_pruned, Setting::Calibrate, Setting::PruneLayers),
            (self.is_measured() && self.pure, Setting::TargetSize, Setting::Pure),
            (
                self.is_measured() && is_pruned,
                Setting::TargetSize,
                Setting::PruneLayers,
            ),
            (
                self.keep_split && self.split_max_size.is_some(),
                Setting::KeepSplit,
                Setting::SplitMaxSize,
            ),
            (
                self.dry_run && self.validation.is_some(),
                Setting::DryRun,
                Setting::Validate,
            ),
        ];
        for (is_given, one, other) in conflicts {
            if is_given {
                return Err(Error::invalid_options(diagnostic![one, " does not go with ", other]));
            }
        }
        Ok(())
    }

    /// The files beside the source that the job reads, which no output may replace.
    pub(super) fn input_files(&self) -> Vec<PathBuf> {
        let mut files = self.tensor_type_files.clone();
        files.extend(self.imatrix.clone());
        if let Some(calibration) = &self.calibration {
            files.extend(calibration.text_file.clone());
        }
        if let Some(validation) = &self.validation {
            files.extend(validation.files.clone());
        }
        files
    }

    fn read_imatrix(&self) -> Result<Option<Imatrix>> {
        let Some(path) = &self.imatrix else { return Ok(None) };
        let mut imatrix = Imatrix::read(path)?;
        imatrix.select(&self.include_weights, true).in_file(path)?;
        imatrix.select(&self.exclude_weights, false).in_file(path)?;
        Ok(Some(imatrix))
    }

    fn read_type_rules(&self) -> Result<Vec<TypeRule>> {
        let mut rules = self.tensor_types.clone();
        for path in &self.tensor_type_files {
            for rule in text::read(path)?.split_whitespace() {
                match rule.parse() {
                    Ok(rule) => rules.push(rule),
                    Err(problem) => return Err(Error::file(path, format!("in the rule {rule:?}: {problem}"))),
                }
            }
        }
        Ok(rules)
    }

    /// Reads the files that the options name, and gathers all that decides each tensor's type. The caller sets the file type.
    pub(crate) fn for_recipes(&self, source: &Source) -> Result<RecipeOptions> {
        let sharding = match self.split_max_size {
            Some(bytes) => Sharding::MaxBytes(bytes),
            None if self.keep_split && source.shard_count() > 1 => Sharding::LikeInput(source.shard_count()),
            None => Sharding::OneFile,
        };
        Ok(RecipeOptions {
            file_type: FileType::Q8_0,
            pure: self.pure,
            allow_requantize: self.allow_requantize,
            strict: self.strict,
            force: self.force,
            is_provisional: self.calibration.is_some() || self.dry_run,
            for_arclight: self.runtime == Runtime::ArcLight,
            leave_output: self.leave_output_tensor,
            output_type: self.output_tensor_type,
            embedding_type: self.token_embedding_type,
            type_rules: self.read_type_rules()?,
            key_overrides: self.key_overrides.clone(),
            imatrix: self.read_imatrix()?,
            pruned_layers: self.prune_layers.clone(),
            sharding,
        })
    }
}
