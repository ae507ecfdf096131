//! Decides each tensor's type and the output's metadata, before anything is written.

use std::collections::BTreeMap;

use super::mix::{self, Mix, is_embedding};
use super::{FileType, Imatrix, Options, prune, ternary};
use crate::arch::layer_of;
use crate::error::{Error, InFile, Result};
use crate::output::{Plan, Planned, Sharding};
use crate::progress::Progress;
use crate::quant::{self, TensorType};
use crate::source::Source;
use crate::{repack, runtime, text};

/// Why a tensor has its type.
#[derive(Clone)]
pub(crate) struct Choice {
    pub rule: String,
    /// The type that the rule asked for, if the tensor's rows do not divide into its blocks.
    pub instead_of: Option<TensorType>,
}

/// A plan, with a choice for each of its tensors.
pub(crate) struct Recipe {
    pub plan: Plan,
    pub choices: Vec<Choice>,
    /// The layout that Q4_0 matrices were given, if not the plain one.
    pub repacked: Option<(TensorType, repack::Tally)>,
}

struct Chooser<'a> {
    options: &'a Options,
    base: Option<TensorType>,
    mix: Mix,
    /// For each explicit rule that matched a tensor, whether it also decided one.
    matched: BTreeMap<String, bool>,
}

const OUTPUT_FLAG: &str = "--output-tensor-type";
const EMBEDDING_FLAG: &str = "--token-embedding-type";

impl Chooser<'_> {
    /// The explicit rules that apply to a tensor, strongest first.
    fn explicit_rules(&self, name: &str) -> Vec<(TensorType, String)> {
        let flag =
            |ty: Option<TensorType>, applies: bool, flag: &str| ty.filter(|_| applies).map(|ty| (ty, flag.to_owned()));
        let (output, embedding) = (self.options.output_type, self.options.embedding_type);
        let patterns = self.options.type_rules.iter().filter(|rule| rule.pattern.is_match(name));
        (flag(embedding, name == "token_embd.weight", EMBEDDING_FLAG).into_iter())
            .chain(flag(output, name == "output.weight", OUTPUT_FLAG))
            .chain(patterns.map(|rule| (rule.ty, format!("--tensor-type {}", rule.text))))
            .chain(flag(embedding, is_embedding(name), EMBEDDING_FLAG))
            .chain(flag(output, self.mix.serves_as_output(name), OUTPUT_FLAG))
            .collect()
    }

    fn choose(&mut self, tensor: &Planned) -> (TensorType, Choice) {
        let (name, origin) = (&tensor.name, &tensor.origin);
        let explicit = if mix::is_quantizable(origin) { self.explicit_rules(name) } else { Vec::new() };
        for (rank, (_, rule)) in explicit.iter().enumerate() {
            *self.matched.entry(rule.clone()).or_default() |= rank == 0;
        }
        let (wanted, rule) = explicit.into_iter().next().unwrap_or_else(|| {
            let (ty, rule) = match self.base {
                _ if !mix::is_quantizable(origin) => (origin.ty, "never quantized"),
                _ if self.options.leave_output && name == "output.weight" => (origin.ty, "--leave-output-tensor"),
                None => (origin.ty, "copied"),
                Some(base) if base.is_float() => (base, "base type"),
                Some(base) if self.options.pure => (base, "--pure"),
                Some(_) => self.mix.choose(name, origin.row_len()),
            };
            (ty, rule.into())
        });
        match wanted.fits(origin.row_len()) {
            true => (wanted, Choice { rule, instead_of: None }),
            false => (mix::fallback(wanted, origin.row_len()), Choice { rule, instead_of: Some(wanted) }),
        }
    }

    /// No explicit rule may go unheeded in silence.
    fn account_for_rules(&self, progress: &dyn Progress) -> Result<(), String> {
        let options = self.options;
        let flags =
            [options.output_type.map(|_| OUTPUT_FLAG.into()), options.embedding_type.map(|_| EMBEDDING_FLAG.into())];
        for rule in options
            .type_rules
            .iter()
            .map(|rule| format!("--tensor-type {}", rule.text))
            .chain(flags.into_iter().flatten())
        {
            match self.matched.get(&rule) {
                None => return Err(format!("{rule} matches no tensor that can be quantized")),
                Some(false) => {
                    progress.note(&format!("{rule} has no effect: a stronger or earlier rule takes all its tensors"))
                }
                Some(true) => {}
            }
        }
        if options.leave_output && self.mix.tied {
            progress.note("--leave-output-tensor has no effect: the embedding is the output matrix, so use --token-embedding-type");
        }
        Ok(())
    }
}

impl Recipe {
    pub fn new(source: &Source, options: &Options, progress: &dyn Progress) -> Result<Self> {
        if let Some((_, layout)) =
            options.file_type.id_and_base().filter(|(_, base)| base.is_interleaved() && !options.for_arclight)
        {
            let mut recipe = Self::new(source, &Options { file_type: FileType::Q4_0, ..options.clone() }, progress)?;
            recipe.repacked = Some((layout, repack::arrange(&mut recipe.plan, layout)));
            return Ok(recipe);
        }
        let mut plan = Plan { checks_copies: true, sharding: options.sharding, ..Plan::copy_of(source) };
        if plan.tensors.is_empty() {
            return Err(Error::file(&source.path, "it has no tensors to quantize"));
        }
        plan.inputs
            .extend(options.other_inputs.iter().chain(options.imatrix.as_ref().map(|imatrix| &imatrix.path)).cloned());
        if !matches!(options.sharding, Sharding::LikeInput(_)) {
            plan.tensors
                .sort_by_cached_key(|tensor| (layer_of(&tensor.name).map(|(layer, _)| layer), tensor.name.clone()));
        }
        let pruned_keys = prune::prune(&mut plan, &options.pruned_layers).in_file(&source.path)?;
        label(&mut plan, source, options);

        let base = options.file_type.id_and_base().map(|(_, base)| base);
        let names: Vec<_> = plan.tensors.iter().map(|tensor| tensor.name.as_str()).collect();
        let mix = Mix::new(
            options.file_type,
            base.unwrap_or(TensorType::F32),
            &plan.metadata,
            &names,
            options.imatrix.is_some(),
        );
        let mut chooser = Chooser { options, base, mix: mix.in_file(&source.path)?, matched: BTreeMap::new() };
        let mut choices = Vec::new();
        for tensor in &mut plan.tensors {
            let (ty, choice) = chooser.choose(tensor);
            (tensor.ty, tensor.shape) = (ty, tensor.origin.trimmed_shape());
            choices.push(choice);
        }
        chooser.account_for_rules(progress).in_file(&source.path)?;
        pruned_keys.into_iter().for_each(|(key, value)| plan.metadata.set(key, value));

        let mut recipe = Self { plan, choices, repacked: None };
        if options.for_arclight {
            recipe.suit_arclight(options, progress).in_file(&source.path)?;
        }
        recipe.check(source, options)?;
        if let Some(imatrix) = &options.imatrix {
            attach_importance(&mut recipe.plan.tensors, imatrix, progress).in_file(&imatrix.path)?;
        }
        Ok(recipe)
    }

    /// The tensors whose rows did not fit the type that was chosen for them, with that type.
    pub fn substitutions(&self) -> impl Iterator<Item = (&Planned, TensorType)> {
        self.plan.tensors.iter().zip(&self.choices).filter_map(|(tensor, choice)| Some((tensor, choice.instead_of?)))
    }

    /// Keeps to what ArcLight loads where that is the mix's choice, and refuses where the user asked for something else.
    fn suit_arclight(&mut self, options: &Options, progress: &dyn Progress) -> Result<(), String> {
        use FileType as F;
        const TYPES: &str = "ArcLight loads only F32, F16, Q4_0, Q8_0 and Q6_K matrices, and no Q8_0 embedding";
        if !matches!(options.file_type, F::F32 | F::F16 | F::Q4_0 | F::Q8_0 | F::Q6_K | F::COPY) {
            return Err(format!("{TYPES}, so it cannot run {}; choose Q4_0, Q6_K or Q8_0", options.file_type));
        }
        if self.plan.sharding != Sharding::OneFile {
            return Err("ArcLight does not load split files".into());
        }
        runtime::arclight_family(&self.plan.metadata)?.inspect(|note| progress.note(note));
        self.plan.metadata = runtime::arclight_metadata(&self.plan.metadata)?;
        for (tensor, choice) in self.plan.tensors.iter_mut().zip(&mut self.choices) {
            let ty = runtime::arclight_type(&tensor.name, tensor.ty, tensor.origin.row_len());
            if ty != tensor.ty && choice.rule.starts_with("--") && choice.rule != "--pure" {
                return Err(format!("{TYPES}, but {} makes {} {}", choice.rule, tensor.name, tensor.ty));
            } else if ty != tensor.ty {
                (tensor.ty, *choice) = (ty, Choice { rule: "--runtime arclight".into(), instead_of: None });
            }
        }
        Ok(())
    }

    fn check(&self, source: &Source, options: &Options) -> Result<()> {
        let requantized =
            self.plan.tensors.iter().find(|tensor| tensor.origin.ty.is_quantized() && tensor.is_rounded());
        if let Some(Planned { origin, .. }) = requantized.filter(|_| !options.allow_requantize) {
            return Err(origin.fault(format!(
                "it is already {}, and rounding twice loses quality; start from the original, or give --allow-requantize",
                origin.ty
            )));
        }
        if let Some((first, wanted)) = self.substitutions().next().filter(|_| options.strict) {
            let (count, row_len) = (self.substitutions().count(), first.origin.row_len());
            let problem = format!(
                "--strict refuses to substitute the type of {count} tensors; the first, {}, has rows of {row_len}, which {wanted}'s \
                 blocks of {} do not divide, and would become {}",
                first.name,
                wanted.block_len(),
                first.ty
            );
            return Err(Error::file(&source.path, problem));
        }
        if options.force { Ok(()) } else { ternary::check(&self.plan.tensors) }
    }
}

/// Sets the keys that llama-quantize sets, in its order.
fn label(plan: &mut Plan, source: &Source, options: &Options) {
    let id =
        options.file_type.id_and_base().map(|(id, _)| id).or(source.metadata.optional(FileType::KEY).ok().flatten());
    plan.metadata.set("general.quantization_version", 2u32);
    plan.metadata.set(FileType::KEY, id.unwrap_or_else(|| guess_file_type(source)));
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
    let commonest = TensorType::KNOWN.iter().max_by_key(count).and_then(|&ty| FileType::id_for(ty));
    commonest.unwrap_or(0) + if source.is_checkpoint { 0 } else { GUESSED }
}

/// Compares all names and widths first, so that no run stops halfway.
fn attach_importance(tensors: &mut [Planned], imatrix: &Imatrix, progress: &dyn Progress) -> Result<(), String> {
    let (mut covered, mut missing) = (0, Vec::new());
    for tensor in tensors.iter_mut().filter(|tensor| quant::uses_importance(tensor.ty) && tensor.is_rounded()) {
        let origin = &tensor.origin;
        let needed = origin.weight_count() / origin.matrix_rows().max(1);
        match imatrix.entries.get(&origin.name) {
            Some(values) if values.len() == needed => {
                tensor.importance = Some(values.clone());
                covered += 1;
            }
            // llama-imatrix collects nothing for these unless it is asked to.
            _ if is_embedding(&origin.name) => {}
            None if origin.name == "output.weight" => {}
            None => missing.push(&origin.name),
            Some(values) => {
                return Err(format!(
                    "it has {} values for {}, which needs {needed}; it was made for another model",
                    values.len(),
                    origin.name
                ));
            }
        }
    }
    match (covered, &missing[..]) {
        (0, []) => progress.note("the importance matrix has no effect on these types"),
        (_, []) => {}
        _ => progress.note(&format!(
            "the importance matrix covers {covered} of {} tensors; rounded without it: {}",
            covered + missing.len(),
            text::some_of(&missing)
        )),
    }
    Ok(())
}
