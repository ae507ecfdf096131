//! Gives each tensor its type: by the user's rules first, then by the mix.

use std::collections::BTreeMap;
use std::path::Path;

use super::RecipeOptions;
use super::mix::{self, Mix, is_embedding};
use crate::common::diagnostic::{Diagnostic, diagnostic};
use crate::common::error::{Error, Refusal, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::gguf::TensorType;
use crate::write::{Plan, Planned};

/// Why a tensor has its type.
#[derive(Clone)]
pub(crate) struct Choice {
    pub rule: Diagnostic,
    /// Whether the user named this tensor's type.
    pub is_explicit: bool,
    /// The type that the rule asked for, if the tensor's rows do not divide into its blocks.
    pub instead_of: Option<TensorType>,
}

pub(super) struct Chooser<'a> {
    options: &'a RecipeOptions,
    base: Option<TensorType>,
    mix: Mix,
    /// For each explicit rule that matched a tensor, whether it also decided one.
    matched: BTreeMap<Diagnostic, bool>,
}

impl<'a> Chooser<'a> {
    pub fn new(options: &'a RecipeOptions, plan: &Plan) -> Result<Self, String> {
        let base = options.file_type.id_and_base().map(|(_, base)| base);
        let names = Vec::from_iter(plan.tensors.iter().map(|tensor| tensor.name.as_str()));
        let has_imatrix = options.imatrix.is_some();
        let mix = Mix::new(
            options.file_type,
            base.unwrap_or(TensorType::F32),
            &plan.metadata,
            &names,
            has_imatrix,
        )?;
        Ok(Self {
            options,
            base,
            mix,
            matched: BTreeMap::new(),
        })
    }

    /// The explicit rules that apply to a tensor, strongest first.
    fn explicit_rules(&self, name: &str) -> Vec<(TensorType, Diagnostic)> {
        let output = self
            .options
            .output_type
            .map(|ty| (ty, Diagnostic::from(Setting::OutputType)));
        let embedding = self
            .options
            .embedding_type
            .map(|ty| (ty, Diagnostic::from(Setting::EmbeddingType)));
        let patterns = self
            .options
            .type_rules
            .iter()
            .filter(|rule| rule.pattern.is_match(name));
        let mut rules = Vec::new();
        rules.extend(embedding.clone().filter(|_| name == "token_embd.weight"));
        rules.extend(output.clone().filter(|_| name == "output.weight"));
        rules.extend(patterns.map(|rule| (rule.ty, rule.name())));
        rules.extend(embedding.filter(|_| is_embedding(name)));
        rules.extend(output.filter(|_| self.mix.serves_as_output(name)));
        rules
    }

    pub fn choose(&mut self, tensor: &Planned) -> (TensorType, Choice) {
        let name = &tensor.name;
        let origin = &tensor.origin;
        let explicit = if mix::is_quantizable(origin) {
            self.explicit_rules(name)
        } else {
            Vec::new()
        };
        for (rank, (_, rule)) in explicit.iter().enumerate() {
            *self.matched.entry(rule.clone()).or_default() |= rank == 0;
        }
        let is_left = self.options.leave_output && name == "output.weight" && mix::is_quantizable(origin);
        let is_explicit = is_left || !explicit.is_empty();
        let (wanted, rule) = explicit.into_iter().next().unwrap_or_else(|| match self.base {
            _ if !mix::is_quantizable(origin) => (origin.ty, "never quantized".into()),
            _ if is_left => (origin.ty, Diagnostic::from(Setting::LeaveOutput)),
            None => (origin.ty, "copied".into()),
            Some(base) if base.is_float() => (base, "base type".into()),
            Some(base) if self.options.pure => (base, Diagnostic::from(Setting::Pure)),
            Some(_) => {
                let (ty, rule) = self.mix.choose(name, origin);
                (ty, rule.into())
            }
        });
        let instead_of = Some(wanted).filter(|wanted| !wanted.fits(origin.row_len()));
        let ty = instead_of.map_or(wanted, |wanted| mix::fallback(wanted, origin.row_len()));
        (
            ty,
            Choice {
                rule,
                is_explicit,
                instead_of,
            },
        )
    }

    /// No explicit rule may go unheeded in silence.
    pub fn account_for_rules(&self, model: &Path, progress: &dyn Progress) -> Result<()> {
        let options = self.options;
        let mut rules: Vec<Diagnostic> = options.type_rules.iter().map(|rule| rule.name()).collect();
        if options.output_type.is_some() {
            rules.push(Setting::OutputType.into());
        }
        if options.embedding_type.is_some() {
            rules.push(Setting::EmbeddingType.into());
        }
        for rule in rules {
            match self.matched.get(&rule) {
                None => {
                    let message = diagnostic![rule, " matches no tensor that can be quantized"];
                    return Err(Error::refused(Refusal::InvalidOptions, model, message));
                }
                Some(false) => progress.advise(&diagnostic![
                    rule,
                    " has no effect: a stronger or earlier rule takes all its tensors"
                ]),
                Some(true) => {}
            }
        }
        if options.leave_output && self.mix.tied {
            progress.advise(&diagnostic![
                Setting::LeaveOutput,
                " has no effect: the embedding is the output matrix, so use ",
                Setting::EmbeddingType
            ]);
        }
        Ok(())
    }
}
