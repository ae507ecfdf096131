//! Decides each tensor's type and the output's metadata, before anything is written.

use super::chooser::{Choice, Chooser};
use super::overrides::{KeyOverride, TypeRule};
use super::{FileType, Imatrix, mix, prune, ternary};
use crate::arch::file_order;
use crate::common::diagnostic::{Diagnostic, diagnostic};
use crate::common::error::{Error, InFile, Refusal, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::common::text;
use crate::gguf::TensorType;
use crate::source::Source;
use crate::write::{Plan, Planned, Sharding, TARGET_KEY_PREFIX};
use crate::write::{compatibility, repack};

/// All that decides one output's types and keys. These are the public [`Options`](super::Options), with their files read.
#[derive(Clone)]
pub(crate) struct RecipeOptions {
    pub file_type: FileType,
    pub pure: bool,
    pub allow_requantize: bool,
    pub strict: bool,
    pub force: bool,
    /// Whether nothing will be rounded from this plan alone, because calibration follows or nothing is written. No
    /// type then needs an importance matrix.
    pub is_provisional: bool,
    pub for_arclight: bool,
    pub leave_output: bool,
    pub output_type: Option<TensorType>,
    pub embedding_type: Option<TensorType>,
    pub type_rules: Vec<TypeRule>,
    pub key_overrides: Vec<KeyOverride>,
    pub imatrix: Option<Imatrix>,
    pub pruned_layers: Vec<usize>,
    pub sharding: Sharding,
}

impl RecipeOptions {
    pub fn with_type(&self, file_type: FileType) -> Self {
        Self {
            file_type,
            ..self.clone()
        }
    }
}

/// A plan, with a choice for each of its tensors.
#[derive(Clone)]
pub(crate) struct Recipe {
    pub plan: Plan,
    pub choices: Vec<Choice>,
    /// The layout that Q4_0 matrices were given, if not the plain one.
    pub repacked: Option<repack::LayoutReport>,
}

impl Recipe {
    pub fn new(source: &Source, options: &RecipeOptions, progress: &dyn Progress) -> Result<Self> {
        if let Some((_, layout)) = options.file_type.id_and_base()
            && layout.is_interleaved()
            && !options.for_arclight
        {
            let mut recipe = Self::new(source, &options.with_type(FileType::Q4_0), progress)?;
            recipe.repacked = Some(repack::arrange(&mut recipe.plan, layout));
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

    /// With its types chosen, but not yet checked, and with no importance.
    pub(super) fn draft(source: &Source, options: &RecipeOptions, progress: &dyn Progress) -> Result<Self> {
        let mut plan = Plan {
            checks_copies: true,
            sharding: options.sharding,
            ..Plan::copy_of(source)
        };
        if plan.tensors.is_empty() {
            return Err(Error::file(&source.path, "it has no tensors to quantize"));
        }
        plan.inputs
            .extend(options.imatrix.as_ref().map(|imatrix| imatrix.path.clone()));
        if !matches!(options.sharding, Sharding::LikeInput(_)) {
            plan.tensors.sort_by_cached_key(|tensor| file_order(&tensor.name));
        }
        let pruned_keys = prune::prune(&mut plan, &options.pruned_layers).in_file(&source.path)?;
        label(&mut plan, source, options);

        let mut chooser = Chooser::new(options, &plan).in_file(&source.path)?;
        let mut choices = Vec::new();
        for tensor in &mut plan.tensors {
            let (ty, choice) = chooser.choose(tensor);
            tensor.ty = ty;
            tensor.shape = tensor.origin.trimmed_shape();
            choices.push(choice);
        }
        chooser.account_for_rules(&source.path, progress)?;
        pruned_keys
            .into_iter()
            .for_each(|(key, value)| plan.metadata.set(key, value));

        let mut recipe = Self {
            plan,
            choices,
            repacked: None,
        };
        if options.for_arclight {
            recipe
                .suit_arclight(options, progress)
                .map_err(|problem| Error::refused(Refusal::InvalidOptions, &source.path, problem))?;
        }
        Ok(recipe)
    }

    /// The tensors whose rows did not fit the type that was chosen for them, with that type.
    pub fn substitutions(&self) -> impl Iterator<Item = (&Planned, TensorType)> {
        self.plan
            .tensors
            .iter()
            .zip(&self.choices)
            .filter_map(|(tensor, choice)| Some((tensor, choice.instead_of?)))
    }

    /// Keeps to what ArcLight loads where that is the mix's choice, and refuses where the user asked for something else.
    fn suit_arclight(&mut self, options: &RecipeOptions, progress: &dyn Progress) -> Result<(), Diagnostic> {
        use FileType as F;
        const TYPES: &str = "ArcLight loads only F32, F16, Q4_0, Q8_0 and Q6_K matrices, and no Q8_0 embedding";
        if !matches!(
            options.file_type,
            F::F32 | F::F16 | F::Q4_0 | F::Q8_0 | F::Q6_K | F::COPY
        ) {
            return Err(format!(
                "{TYPES}, so it cannot run {}; choose Q4_0, Q6_K or Q8_0",
                options.file_type
            )
            .into());
        }
        if self.plan.sharding != Sharding::OneFile {
            return Err("ArcLight does not load split files".into());
        }
        if let Some(note) = compatibility::arclight_family(&self.plan.metadata)? {
            progress.note(note);
        }
        self.plan.metadata = compatibility::arclight_metadata(&self.plan.metadata)?;
        for (tensor, choice) in self.plan.tensors.iter_mut().zip(&mut self.choices) {
            let ty = compatibility::arclight_type(&tensor.name, tensor.ty, tensor.origin.row_len());
            if ty != tensor.ty && choice.is_explicit {
                let outcome = format!(" makes {} {}", tensor.name, tensor.ty);
                return Err(diagnostic![format!("{TYPES}, but "), choice.rule.clone(), outcome]);
            } else if ty != tensor.ty {
                tensor.ty = ty;
                *choice = Choice {
                    rule: Setting::ForArcLight.into(),
                    is_explicit: false,
                    instead_of: None,
                };
            }
        }
        Ok(())
    }

    /// The first tensor whose type gives nonsense without an importance matrix, and that has none.
    pub fn lacking_importance(&self, file_type: FileType) -> Option<&Planned> {
        let lacks = |tensor: &&Planned| {
            tensor.is_rounded()
                && tensor.importance.is_none()
                && mix::needs_importance(file_type, &tensor.name, tensor.ty)
        };
        self.plan.tensors.iter().find(lacks)
    }

    /// As in llama-quantize, such a tensor is refused.
    fn check_importance(&self, file_type: FileType) -> Result<()> {
        let Some(Planned { origin, ty, .. }) = self.lacking_importance(file_type) else {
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

    pub(super) fn check(&self, source: &Source, options: &RecipeOptions) -> Result<()> {
        let requantized = self
            .plan
            .tensors
            .iter()
            .find(|tensor| tensor.origin.ty.is_quantized() && tensor.is_rounded());
        if let Some(Planned { origin, .. }) = requantized.filter(|_| !options.allow_requantize) {
            let advice = match origin.ty {
                TensorType::MXFP4 => "choose MXFP4_MOE, which keeps it",
                _ => "start from the original",
            };
            let problem = format!(
                "it is already {}, and rounding twice loses quality; {advice}, or give ",
                origin.ty
            );
            return Err(origin.refusal(
                Refusal::AlreadyQuantized,
                diagnostic![problem, Setting::AllowRequantize],
            ));
        }
        if let Some((first, wanted)) = self.substitutions().next().filter(|_| options.strict) {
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
            return Err(Error::refused(Refusal::TypeSubstituted, &source.path, message));
        }
        if options.force {
            Ok(())
        } else {
            ternary::check(&self.plan.tensors)
        }
    }
}

/// Sets the keys that llama-quantize sets, in its order.
fn label(plan: &mut Plan, source: &Source, options: &RecipeOptions) {
    let id = options.file_type.id_and_base().map(|(id, _)| id).or(source
        .metadata
        .optional(FileType::KEY)
        .ok()
        .flatten());
    // A source that was made for a size no longer has that size once it is rounded again.
    if options.file_type != FileType::COPY {
        for (key, _) in source
            .metadata
            .iter()
            .filter(|(key, _)| key.starts_with(TARGET_KEY_PREFIX))
        {
            plan.metadata.remove(key);
        }
    }
    plan.metadata.set("general.quantization_version", 2u32);
    plan.metadata
        .set(FileType::KEY, id.unwrap_or_else(|| guess_file_type(source)));
    for change in &options.key_overrides {
        plan.metadata.set(&change.key, change.value.clone());
    }
    if let Some(imatrix) = &options.imatrix {
        imatrix.credit(&mut plan.metadata);
    }
}

/// From the commonest tensor type, marked as a guess.
fn guess_file_type(source: &Source) -> u32 {
    const GUESSED: u32 = 1024;
    let count = |ty: &&TensorType| source.tensors.iter().filter(|tensor| tensor.ty == **ty).count();
    let commonest = TensorType::KNOWN
        .iter()
        .max_by_key(count)
        .and_then(|&ty| FileType::id_for(ty));
    commonest.unwrap_or(0) + if source.is_checkpoint { 0 } else { GUESSED }
}
