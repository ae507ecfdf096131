//! Builds the [`Recipe`] of one quantized output, which settles each tensor's type and the metadata before anything is
//! written.
//!
//! The quantization job and dry runs call [`Recipe::new`] once for each file type. The search for a target size starts
//! from [`Recipe::draft`] instead, and replaces the types with those that it has measured to be best.
//!
//! A target size is a limit on the file, such as `--target-size` sets, for which a type is chosen for each tensor. An
//! output tensor's `origin` is the tensor of the source model from which it is made.

use super::chooser::{Choice, Chooser};
use super::overrides::{KeyOverride, TypeRule};
use super::{FileType, Imatrix, mix, prune, ternary};
use crate::arch::file_order;
use crate::common::diagnostic::{Diagnostic, diagnostic};
use crate::common::error::{Error, InFile, Refusal, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::common::text;
use crate::gguf::{Metadata, TensorType};
use crate::source::{Source, Tensor};
use crate::write::{OutputTensor, Plan, Sharding, TARGET_KEY_PREFIX, compatibility, repack};

/// The value of `general.quantization_version` that llama.cpp writes for the current block formats.
pub(super) const QUANTIZATION_VERSION: u32 = 2;

/// The options that decide the tensor types and the metadata of one output. They come from the public
/// [`Options`](super::Options), with the files that those name already read.
#[derive(Clone)]
pub(crate) struct RecipeOptions {
    pub file_type: FileType,
    /// Whether every matrix gets the file type's base type, with no extra bits for sensitive ones.
    pub pure: bool,
    /// Whether tensors that are already quantized may be quantized again.
    pub allow_requantize: bool,
    /// Whether it is an error if a tensor needs a fallback type because of its row length.
    pub strict: bool,
    /// Whether to skip the checks for ternary weights and for a missing importance matrix.
    pub force: bool,
    /// Whether calibration follows.
    pub will_calibrate: bool,
    /// Whether the tensors will not be quantized from this recipe alone, because calibration follows or nothing is
    /// written. No type then needs an importance matrix.
    pub is_provisional: bool,
    /// Whether the output must keep to what the ArcLight runtime can load.
    pub for_arclight: bool,
    /// Whether `output.weight` keeps the type that it has in the source.
    pub leave_output: bool,
    /// The type that the user chose for the output matrix.
    pub output_type: Option<TensorType>,
    /// The type that the user chose for the token embedding.
    pub embedding_type: Option<TensorType>,
    /// The types that the user chose by tensor name. The first rule that matches wins.
    pub type_rules: Vec<TypeRule>,
    /// The metadata values that the user wants in the output.
    pub key_overrides: Vec<KeyOverride>,
    /// The importance matrix, with only the entries that the user selected.
    pub imatrix: Option<Imatrix>,
    /// The numbers of the layers to remove.
    pub pruned_layers: Vec<usize>,
    pub sharding: Sharding,
}

impl RecipeOptions {
    /// Returns a copy of the options with another file type.
    pub fn with_type(&self, file_type: FileType) -> Self {
        Self {
            file_type,
            ..self.clone()
        }
    }
}

/// The plan of one output, together with the reason for each tensor's type.
#[derive(Clone)]
pub(crate) struct Recipe {
    pub plan: Plan,
    /// The reason for the type of each of the plan's tensors, in the same order.
    pub choices: Vec<Choice>,
    /// If the file type is an interleaved layout of Q4_0, this says how many tensors were given that layout.
    pub repacked: Option<repack::LayoutReport>,
}

impl Recipe {
    /// Builds and checks the recipe for quantizing `source` to the options' file type.
    pub fn new(source: &Source, options: &RecipeOptions, progress: &dyn Progress) -> Result<Self> {
        // An interleaved file type is Q4_0 with its blocks rearranged afterwards. For ArcLight, `draft` refuses it.
        if let Some((_, base_type)) = options.file_type.id_and_base()
            && base_type.is_interleaved()
            && !options.for_arclight
        {
            let mut recipe = Self::new(source, &options.with_type(FileType::Q4_0), progress)?;
            recipe.repacked = Some(repack::apply_layout(&mut recipe.plan, base_type));
            return Ok(recipe);
        }
        let mut recipe = Self::draft(source, options, progress)?;
        recipe.check(source, options)?;
        if let Some(imatrix) = &options.imatrix {
            imatrix
                .attach(&mut recipe.plan.tensors, progress)
                .in_file(&imatrix.path)?;
        }
        if !options.force && !options.is_provisional {
            recipe.check_importance(options.file_type)?;
        }
        Ok(recipe)
    }

    /// Chooses the tensor types and the metadata. The result has not been through [`Self::check`], and its tensors have
    /// no importance data yet.
    pub(super) fn draft(source: &Source, options: &RecipeOptions, progress: &dyn Progress) -> Result<Self> {
        let mut plan = Plan {
            checks_copies_for_nan: true,
            sharding: options.sharding,
            ..Plan::copy_of(source)
        };
        if plan.tensors.is_empty() {
            return Err(Error::file(&source.path, "it has no tensors to quantize"));
        }
        if let Some(imatrix) = &options.imatrix {
            plan.inputs.push(imatrix.path.clone());
        }
        // llama-quantize sorts the tensors by layer and name, unless they have to stay in their shards.
        if !matches!(options.sharding, Sharding::LikeInput(_)) {
            plan.tensors.sort_by_cached_key(|tensor| file_order(&tensor.name));
        }
        let keys_after_pruning = prune::prune_layers(&mut plan, &options.pruned_layers).in_file(&source.path)?;
        set_quantization_keys(&mut plan.metadata, source, options);

        let mut chooser = Chooser::new(options, &plan).in_file(&source.path)?;
        let mut choices = Vec::new();
        for tensor in &mut plan.tensors {
            let (ty, choice) = chooser.choose(tensor);
            tensor.ty = ty;
            tensor.shape = tensor.origin.trimmed_shape();
            choices.push(choice);
        }
        chooser.check_unused_rules(&source.path, progress)?;
        for (key, value) in keys_after_pruning {
            plan.metadata.set(key, value);
        }

        let mut recipe = Self {
            plan,
            choices,
            repacked: None,
        };
        if options.for_arclight {
            recipe
                .adapt_to_arclight(options, progress)
                .map_err(|problem| Error::refused(Refusal::InvalidOptions, &source.path, problem))?;
        }
        Ok(recipe)
    }

    /// Returns each tensor that got a fallback type because of its row length, with the type that it was meant to have.
    pub fn substitutions(&self) -> impl Iterator<Item = (&OutputTensor, TensorType)> {
        self.plan
            .tensors
            .iter()
            .zip(&self.choices)
            .filter_map(|(tensor, choice)| Some((tensor, choice.instead_of?)))
    }

    /// Changes the recipe so that ArcLight can load the output. A type that the built-in rules chose is replaced by one
    /// that ArcLight supports, but an unsupported type that the user asked for is an error.
    fn adapt_to_arclight(&mut self, options: &RecipeOptions, progress: &dyn Progress) -> Result<(), Diagnostic> {
        use FileType::{COPY, F16, F32, Q4_0, Q6_K, Q8_0};
        const SUPPORTED: &str = "ArcLight loads only F32, F16, Q4_0, Q8_0 and Q6_K matrices, and no Q8_0 embedding";
        let file_type = options.file_type;
        if !matches!(file_type, F32 | F16 | Q4_0 | Q8_0 | Q6_K | COPY) {
            return Err(format!("{SUPPORTED}, so it cannot run {file_type}; choose Q4_0, Q6_K or Q8_0").into());
        }
        if self.plan.sharding != Sharding::OneFile {
            return Err("ArcLight does not load split files".into());
        }
        if let Some(warning) = compatibility::check_arclight_architecture(&self.plan.metadata)? {
            progress.note(warning);
        }
        self.plan.metadata = compatibility::arclight_metadata(&self.plan.metadata)?;

        for (tensor, choice) in self.plan.tensors.iter_mut().zip(&mut self.choices) {
            let supported_type = compatibility::arclight_type(&tensor.name, tensor.ty, tensor.origin.row_len());
            if supported_type == tensor.ty {
                continue;
            }
            if choice.is_explicit {
                let outcome = format!(" makes {} {}", tensor.name, tensor.ty);
                return Err(diagnostic![format!("{SUPPORTED}, but "), choice.rule.clone(), outcome]);
            }
            tensor.ty = supported_type;
            *choice = Choice {
                rule: Setting::ForArcLight.into(),
                is_explicit: false,
                instead_of: None,
            };
        }
        Ok(())
    }

    /// Returns the first tensor that has no importance data although its type is unusable without any.
    pub fn first_tensor_missing_importance(&self, file_type: FileType) -> Option<&OutputTensor> {
        self.plan.tensors.iter().find(|tensor| {
            tensor.is_reencoded()
                && tensor.importance.is_none()
                && mix::needs_importance(file_type, &tensor.name, tensor.ty)
        })
    }

    /// Fails if a tensor needs importance data and has none, as llama-quantize does.
    fn check_importance(&self, file_type: FileType) -> Result<()> {
        let Some(OutputTensor { origin, ty, .. }) = self.first_tensor_missing_importance(file_type) else {
            return Ok(());
        };
        let problem = format!("{ty} has too few bits to round it without knowing which weights matter; give ");
        let message = diagnostic![
            problem,
            Setting::Imatrix,
            ", ",
            Setting::Calibrate,
            " or ",
            Setting::Force
        ];
        Err(origin.refusal(Refusal::NeedsImportance, message))
    }

    /// Fails if the chosen types would requantize a tensor, use a fallback type, or make ordinary weights ternary,
    /// unless the options allow that.
    pub(super) fn check(&self, source: &Source, options: &RecipeOptions) -> Result<()> {
        if !options.allow_requantize {
            self.check_no_requantization(source, Setting::AllowRequantize)?;
        }
        if options.strict {
            self.check_no_substitutions(source)?;
        }
        if !options.force {
            ternary::check(&self.plan.tensors)?;
        }
        Ok(())
    }

    /// Fails if a tensor that is already quantized would be quantized again. The message names `remedy`.
    pub(super) fn check_no_requantization(&self, source: &Source, remedy: Setting) -> Result<()> {
        let merges_adapter = source.tensors.iter().any(Tensor::is_patched);
        for tensor in &self.plan.tensors {
            let origin = &tensor.origin;
            let Some(scheme) = origin.quantized_as() else { continue };
            // A checkpoint's weights lose nothing in a float type, and a model that an adapter was trained on has no other
            // original. llama-quantize asks for consent all the same, and so does ggmill for a type of GGUF's own.
            let is_gguf_type = !origin.is_packed() || origin.ty == TensorType::MXFP4;
            if !tensor.is_reencoded() || (!is_gguf_type && (merges_adapter || tensor.ty.is_float())) {
                continue;
            }
            let advice = match origin.ty {
                TensorType::MXFP4 => "choose MXFP4_MOE, which keeps it",
                _ if origin.is_packed() => "convert it, which keeps its values",
                _ => "start from the original",
            };
            let problem = format!("it is already {scheme}, and rounding twice loses quality; {advice}, or give ");
            return Err(origin.refusal(Refusal::AlreadyQuantized, diagnostic![problem, remedy]));
        }
        Ok(())
    }

    /// Fails if any tensor got a fallback type because of its row length.
    fn check_no_substitutions(&self, source: &Source) -> Result<()> {
        let Some((first, wanted)) = self.substitutions().next() else {
            return Ok(());
        };
        let count = text::count(self.substitutions().count(), "tensor");
        let row_len = first.origin.row_len();
        let problem = format!(
            " refuses to substitute the type of {count}; the first, {}, has rows of {row_len}, which {wanted}'s \
             blocks of {} do not divide, and would become {}",
            first.name,
            wanted.block_len(),
            first.ty
        );
        let message = diagnostic![Setting::Strict, problem];
        Err(Error::refused(Refusal::TypeSubstituted, &source.path, message))
    }
}

/// Sets the keys that llama-quantize sets in an output's `metadata`, in the same order.
fn set_quantization_keys(metadata: &mut Metadata, source: &Source, options: &RecipeOptions) {
    // The target size that the source was made for does not describe an output with other types.
    if options.file_type != FileType::COPY {
        for (key, _) in source.metadata.iter() {
            if key.starts_with(TARGET_KEY_PREFIX) {
                metadata.remove(key);
            }
        }
    }
    metadata.set("general.quantization_version", QUANTIZATION_VERSION);
    metadata.set(FileType::KEY, file_type_id(source, options.file_type));
    for key_override in &options.key_overrides {
        metadata.set(&key_override.key, key_override.value.clone());
    }
    if let Some(imatrix) = &options.imatrix {
        imatrix.record_provenance(metadata);
    }
}

/// Returns the output's `general.file_type`. COPY has no id of its own, so it takes over the source's.
fn file_type_id(source: &Source, file_type: FileType) -> u32 {
    if let Some((id, _)) = file_type.id_and_base() {
        return id;
    }
    match source.metadata.optional(FileType::KEY) {
        Ok(Some(id)) => id,
        _ => guess_file_type_id(source),
    }
}

/// Derives a `general.file_type` from the most common tensor type, for a source that has none.
fn guess_file_type_id(source: &Source) -> u32 {
    /// llama.cpp adds this flag, `LLAMA_FTYPE_GUESSED`, to a file type that the GGUF file did not state.
    const GUESSED_FLAG: u32 = 1024;
    let most_common_type = TensorType::KNOWN
        .iter()
        .max_by_key(|&&ty| source.tensors.iter().filter(|tensor| tensor.ty == ty).count());
    let id = most_common_type.and_then(|&ty| FileType::id_for(ty)).unwrap_or(0);
    if source.is_checkpoint { id } else { id + GUESSED_FLAG }
}
