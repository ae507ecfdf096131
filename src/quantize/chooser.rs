//! Chooses the output type of each tensor when a model is quantized to a file type.
//!
//! The user's explicit rules come first: the options for the embedding and the output matrix, and patterns of tensor
//! names. Any other tensor gets its type from llama-quantize's built-in rules, which are in `mix.rs`. `Recipe::draft`
//! calls this once for each tensor, in the order of the output.
//!
//! An output tensor's `origin` is the tensor of the source model from which it is made.

use std::collections::BTreeMap;
use std::path::Path;

use super::RecipeOptions;
use super::mix::{self, Mix, is_embedding};
use crate::arch::{Head, Hyperparameters};
use crate::common::diagnostic::{Diagnostic, diagnostic};
use crate::common::error::{Error, Refusal, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::gguf::TensorType;
use crate::source::Tensor;
use crate::write::{OutputTensor, Plan};

/// Records why a tensor was given its type, for dry runs and error messages.
#[derive(Clone)]
pub(crate) struct Choice {
    /// The name of the rule or option that decided the type.
    pub rule: Diagnostic,
    /// Whether the user asked for this tensor's type, in which case later steps must not change it.
    pub is_explicit: bool,
    /// The type that the rule asked for, if a fallback replaced it because its block size does not divide the row
    /// length.
    pub instead_of: Option<TensorType>,
}

/// Chooses the types of one model's tensors, and keeps track of which of the user's rules were used.
pub(super) struct Chooser<'a> {
    options: &'a RecipeOptions,
    /// The type that the file type gives to most tensors. It is `None` for COPY, which keeps every tensor's type.
    base_type: Option<TensorType>,
    mix: Mix,
    /// The model's hyperparameters, if its family is known.
    hyperparameters: Option<Hyperparameters>,
    /// Holds the name of each explicit rule that has matched a tensor. The value says whether the rule has also decided
    /// some tensor's type, instead of always losing to a rule with higher priority.
    matched_rules: BTreeMap<Diagnostic, bool>,
}

impl<'a> Chooser<'a> {
    /// Creates a chooser for the tensors of `plan`. Fails if the metadata that the built-in rules read is invalid.
    pub fn new(options: &'a RecipeOptions, plan: &Plan) -> Result<Self, String> {
        let base_type = options.file_type.id_and_base().map(|(_, base_type)| base_type);
        let names: Vec<&str> = plan.tensors.iter().map(|tensor| tensor.name.as_str()).collect();
        let has_imatrix = options.imatrix.is_some();
        let mix = Mix::new(
            options.file_type,
            base_type.unwrap_or(TensorType::F32),
            &plan.metadata,
            &names,
            has_imatrix,
        )?;
        Ok(Self {
            options,
            base_type,
            mix,
            hyperparameters: Hyperparameters::with_vocabulary(&plan.metadata, 1).ok(),
            matched_rules: BTreeMap::new(),
        })
    }

    /// Returns the output type of the next tensor, and the reason for it.
    pub fn choose(&mut self, tensor: &OutputTensor) -> (TensorType, Choice) {
        let (name, origin) = (&tensor.name, &tensor.origin);
        let mut is_explicit = false;
        let (wanted, rule) = if !mix::is_quantizable(origin) {
            (origin.ty, "never quantized".into())
        } else if let Some(explicit) = self.apply_explicit_rules(name) {
            is_explicit = true;
            explicit
        } else if self.options.leave_output && name == "output.weight" {
            is_explicit = true;
            (origin.ty, Setting::LeaveOutput.into())
        } else {
            self.default_type(name, origin)
        };

        let (ty, instead_of) = if wanted.fits(origin.row_len()) {
            (wanted, None)
        } else {
            (mix::fallback_type(wanted, origin.row_len()), Some(wanted))
        };
        let choice = Choice {
            rule,
            is_explicit,
            instead_of,
        };
        (ty, choice)
    }

    /// Returns the type and the rule's name for a quantizable tensor that none of the user's rules covers.
    fn default_type(&mut self, name: &str, tensor: &Tensor) -> (TensorType, Diagnostic) {
        let Some(base_type) = self.base_type else {
            return (tensor.ty, "copied".into());
        };
        if base_type.is_float() {
            return (base_type, "base type".into());
        }
        let (ty, rule) = if self.options.pure {
            (base_type, Setting::Pure.into())
        } else {
            let (ty, rule) = self.mix.choose(name, tensor);
            (ty, rule.into())
        };
        if self.options.will_calibrate && Head::has_tensor(name) {
            return (TensorType::F16, "not calibrated".into());
        }
        if self.would_spoil_draft(tensor, ty, base_type) {
            return (mix::draft_type(tensor.row_len()), "multi-token prediction".into());
        }
        (ty, rule)
    }

    /// Whether `tensor` belongs to a multi-token prediction block, and `ty` is good only with the importance data,
    /// calibration or ternary training that the rest of the model has.
    fn would_spoil_draft(&self, tensor: &Tensor, ty: TensorType, base_type: TensorType) -> bool {
        let is_draft = |hyperparameters: &Hyperparameters| hyperparameters.is_mtp_tensor(&tensor.name);
        let needs_importance = |ty| mix::needs_importance(self.options.file_type, &tensor.name, ty);
        let is_below_4_bits = 8 * ty.block_bytes() < 4 * ty.block_len();
        self.hyperparameters.as_ref().is_some_and(is_draft)
            && is_below_4_bits
            && (self.options.will_calibrate || ty.is_ternary() || needs_importance(ty) || needs_importance(base_type))
    }

    /// Records which explicit rules match the tensor `name`, and returns the type and the name of the one that wins.
    fn apply_explicit_rules(&mut self, name: &str) -> Option<(TensorType, Diagnostic)> {
        let rules = self.matching_rules(name);
        for (index, (_, rule)) in rules.iter().enumerate() {
            let has_decided = self.matched_rules.entry(rule.clone()).or_default();
            *has_decided |= index == 0;
        }
        rules.into_iter().next()
    }

    /// Returns the type and the name of each explicit rule that matches the tensor `name`, highest priority first.
    fn matching_rules(&self, name: &str) -> Vec<(TensorType, Diagnostic)> {
        let options = self.options;
        let mut rules = Vec::new();
        // The options for the embedding and the output matrix override patterns on the tensors that they name exactly.
        if name == "token_embd.weight"
            && let Some(ty) = options.embedding_type
        {
            rules.push((ty, Setting::EmbeddingType.into()));
        }
        if name == "output.weight"
            && let Some(ty) = options.output_type
        {
            rules.push((ty, Setting::OutputType.into()));
        }
        for rule in &options.type_rules {
            if rule.pattern.is_match(name) {
                rules.push((rule.ty, rule.name()));
            }
        }
        // With a lower priority, they also cover a per-layer embedding, and an embedding that is tied to the output.
        if is_embedding(name)
            && let Some(ty) = options.embedding_type
        {
            rules.push((ty, Setting::EmbeddingType.into()));
        }
        if self.mix.is_output_matrix(name)
            && let Some(ty) = options.output_type
        {
            rules.push((ty, Setting::OutputType.into()));
        }
        rules
    }

    /// Makes sure that no explicit rule is silently ignored, once all types have been chosen. A rule that matched no
    /// tensor of the model at `model_path` is an error, and one that was always overridden gets a warning.
    pub fn check_unused_rules(&self, model_path: &Path, progress: &dyn Progress) -> Result<()> {
        let options = self.options;
        let mut rules: Vec<Diagnostic> = options.type_rules.iter().map(|rule| rule.name()).collect();
        if options.output_type.is_some() {
            rules.push(Setting::OutputType.into());
        }
        if options.embedding_type.is_some() {
            rules.push(Setting::EmbeddingType.into());
        }
        for rule in rules {
            let Some(&has_decided) = self.matched_rules.get(&rule) else {
                let message = diagnostic![rule, " matches no tensor that can be quantized"];
                return Err(Error::refused(Refusal::InvalidOptions, model_path, message));
            };
            if !has_decided {
                progress.advise(&diagnostic![
                    rule,
                    " has no effect: a stronger or earlier rule takes all its tensors"
                ]);
            }
        }
        if options.leave_output && self.mix.has_tied_embedding {
            progress.advise(&diagnostic![
                Setting::LeaveOutput,
                " has no effect: the embedding is the output matrix, so use ",
                Setting::EmbeddingType
            ]);
        }
        Ok(())
    }
}
