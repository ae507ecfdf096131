//! Defines the public options of a quantization job, checks them for conflicts, and reads the files that they name.

use std::path::PathBuf;

use super::importance::Imatrix;
use super::overrides::{KeyOverride, TypeRule, writable_type};
use super::recipe::RecipeOptions;
use super::target::{self, Target};
use super::{Calibration, FileType, projector};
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

/// The options of [`quantize`](super::quantize()). The defaults are llama-quantize's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The targets to quantize to, with one output for each. They must be either all file types, or all sizes.
    pub targets: Vec<Target>,
    /// Reports each tensor's type, the exact size and the memory to run it, and writes nothing.
    pub dry_run: bool,
    /// Replaces files even if they are not an earlier output of the same job.
    pub overwrite: bool,
    /// Validates each output against the source. An output that fails never replaces an existing file.
    pub validation: Option<evaluate::Options>,
    /// Runs the model on text, and quantizes so as to preserve its activations. This is slower, and the result is much
    /// closer to the original.
    pub calibration: Option<Calibration>,

    /// Gives every matrix the file type's base type, instead of giving more bits to the sensitive ones.
    pub pure: bool,
    /// Copies `output.weight` as it is.
    pub leave_output_tensor: bool,
    /// The type of the output matrix.
    pub output_tensor_type: Option<TensorType>,
    /// The type of the token embedding.
    pub token_embedding_type: Option<TensorType>,
    /// Types for the tensors whose names match a pattern. The first rule that matches wins.
    pub tensor_types: Vec<TypeRule>,
    /// Files that hold further `PATTERN=TYPE` rules, separated by white space. They apply after `tensor_types`.
    pub tensor_type_files: Vec<PathBuf>,
    /// Fails instead of using a fallback type for a tensor whose row length is not a multiple of its type's block size.
    pub strict: bool,
    /// The runtime that must be able to load the output, which may restrict the tensor types and the order of keys.
    pub runtime: Runtime,
    /// Accepts tensors that are already quantized.
    pub allow_requantize: bool,
    /// Writes a ternary type even from weights that are not ternary, the smallest types with no importance matrix,
    /// and overridden keys that break the tokenizer.
    pub force: bool,

    /// An importance matrix to quantize with, in GGUF or in the older `.dat` format.
    pub imatrix: Option<PathBuf>,
    /// If this is not empty, the importance matrix is used only for tensors whose names contain one of these strings.
    pub include_weights: Vec<String>,
    /// The importance matrix is not used for tensors whose names contain one of these strings.
    pub exclude_weights: Vec<String>,

    /// Drops these layers, and renumbers the rest.
    pub prune_layers: Vec<usize>,
    /// Metadata keys to set in the output.
    pub key_overrides: Vec<KeyOverride>,
    /// Writes shards with at most this many bytes of tensor data.
    pub split_max_size: Option<u64>,
    /// Writes the same shards as the source has.
    pub keep_split: bool,

    /// The context length that the output will be run with, where 0 means the length that the model was trained on. It
    /// affects only the memory estimates of a dry run and of [`Target::Memory`].
    pub context: Option<usize>,
    /// The types of the K cache and of the V cache that the output will be run with, for those memory estimates.
    pub cache_types: [CacheType; 2],
}

impl Options {
    /// Returns the default options for writing one file of `file_type`.
    pub fn new(file_type: FileType) -> Self {
        Self::for_targets(vec![file_type.into()])
    }

    /// Returns the default options for writing the best mix of types that fits in `bytes`. Such a job first measures
    /// how sensitive each tensor is, which takes long.
    pub fn for_size(bytes: u64) -> Self {
        Self::for_targets(vec![Target::Size(bytes.into())])
    }

    /// Returns the default options for writing one file for each target. The files of one job, which are called a
    /// ladder, share the work of measuring and calibration.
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

    /// Returns the output path that the program uses if it is given none. For one target, that is
    /// `ggml-model-TYPE.gguf` beside a GGUF file, and `NAME-TYPE.gguf` in the current folder for any other source. For
    /// several targets, it is the current folder.
    pub fn default_output(&self, source: &Source) -> PathBuf {
        match &self.targets[..] {
            [Target::Type(file_type)] if source.is_checkpoint && source.is_projector() => {
                target::default_path(source, &projector::file_type_for(source, Some(*file_type)))
            }
            [target] => target::default_path(source, target),
            _ => PathBuf::new(),
        }
    }

    /// Returns whether the targets are sizes, for which the tensor types are chosen by measuring the model.
    pub(super) fn has_size_targets(&self) -> bool {
        self.targets.iter().any(|target| !matches!(target, Target::Type(_)))
    }

    /// Returns the context length and the KV cache types that the output will be run with, for estimating its memory.
    pub(super) fn run_settings(&self) -> RunSettings {
        RunSettings {
            context: self.context,
            cache_types: self.cache_types,
        }
    }

    /// Fails if the options are invalid or contradict each other.
    pub(super) fn check(&self) -> Result<()> {
        self.check_targets()?;
        if let Some(ty) = self.output_tensor_type {
            writable_type(&ty.to_string())?;
        }
        if let Some(ty) = self.token_embedding_type {
            writable_type(&ty.to_string())?;
        }
        if let Some((one, other)) = self.first_conflict() {
            return Err(Error::invalid_options(diagnostic![one, " does not go with ", other]));
        }
        Ok(())
    }

    /// Fails unless there is a target, no target is repeated, and file types are not mixed with sizes.
    fn check_targets(&self) -> Result<()> {
        let invalid = |problem: String| Err(Error::invalid_options(problem.into()));
        if self.targets.is_empty() {
            return invalid("there is no type or size to quantize to".into());
        }
        for (index, target) in self.targets.iter().enumerate() {
            if self.targets[..index].contains(target) {
                return invalid(format!("{target} is given twice"));
            }
            if self.has_size_targets() && matches!(target, Target::Type(_)) {
                return invalid("a ladder takes either file types or sizes, but not both".into());
            }
        }
        Ok(())
    }

    /// Returns the first pair of options that are both set but cannot be combined.
    fn first_conflict(&self) -> Option<(Setting, Setting)> {
        let is_calibrated = self.calibration.is_some();
        let is_pruned = !self.prune_layers.is_empty();
        if is_calibrated && self.imatrix.is_some() {
            Some((Setting::Calibrate, Setting::Imatrix))
        } else if is_calibrated && is_pruned {
            Some((Setting::Calibrate, Setting::PruneLayers))
        } else if self.has_size_targets() && self.pure {
            Some((Setting::TargetSize, Setting::Pure))
        } else if self.has_size_targets() && is_pruned {
            Some((Setting::TargetSize, Setting::PruneLayers))
        } else if self.keep_split && self.split_max_size.is_some() {
            Some((Setting::KeepSplit, Setting::SplitMaxSize))
        } else if self.dry_run && self.validation.is_some() {
            Some((Setting::DryRun, Setting::Validate))
        } else {
            None
        }
    }

    /// Returns the files that the job reads in addition to the source. No output may replace them.
    pub(super) fn input_files(&self) -> Vec<PathBuf> {
        let mut files = self.tensor_type_files.clone();
        if let Some(imatrix) = &self.imatrix {
            files.push(imatrix.clone());
        }
        if let Some(calibration) = &self.calibration
            && let Some(text_file) = &calibration.text_file
        {
            files.push(text_file.clone());
        }
        if let Some(validation) = &self.validation {
            files.extend(validation.files.clone());
        }
        files
    }

    /// Reads the importance matrix, if there is one, and applies `include_weights` and `exclude_weights` to it.
    fn read_imatrix(&self) -> Result<Option<Imatrix>> {
        let Some(path) = &self.imatrix else { return Ok(None) };
        let mut imatrix = Imatrix::read(path)?;
        imatrix.keep_matching(&self.include_weights).in_file(path)?;
        imatrix.remove_matching(&self.exclude_weights).in_file(path)?;
        Ok(Some(imatrix))
    }

    /// Returns the rules in `tensor_types`, followed by those in each of `tensor_type_files`.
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

    /// Gathers the options that decide the tensor types, and reads the files that they name. The result's file type is
    /// a placeholder, which the caller replaces with [`RecipeOptions::with_type`].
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
            will_calibrate: self.calibration.is_some(),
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
