//! Gives each tensor its type: by the user's rules first, then by the mix.

use std::collections::BTreeMap;

use super::Options;
use super::mix::{self, Mix, is_embedding};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::gguf::TensorType;
use crate::write::{Plan, Planned};

/// Why a tensor has its type.
#[derive(Clone)]
pub(crate) struct Choice {
    pub rule: String,
    /// Whether the user named this tensor's type.
    pub is_explicit: bool,
    /// The type that the rule asked for, if the tensor's rows do not divide into its blocks.
    pub instead_of: Option<TensorType>,
}

pub(super) struct Chooser<'a> {
    options: &'a Options,
    base: Option<TensorType>,
    mix: Mix,
    /// For each explicit rule that matched a tensor, whether it also decided one.
    matched: BTreeMap<String, bool>,
}

impl<'a> Chooser<'a> {
    pub fn new(options: &'a Options, plan: &Plan) -> Result<Self, String> {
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
    fn explicit_rules(&self, name: &str) -> Vec<(TensorType, String)> {
        let output = self.options.output_type.map(|ty| (ty, Setting::OutputType.to_string()));
        let embedding = self
            .options
            .embedding_type
            .map(|ty| (ty, Setting::EmbeddingType.to_string()));
        let patterns = self
            .options
            .type_rules
            .iter()
            .filter(|rule| rule.pattern.is_match(name));
        let mut rules = Vec::new();
        rules.extend(embedding.clone().filter(|_| name == "token_embd.weight"));
        rules.extend(output.clone().filter(|_| name == "output.weight"));
        rules.extend(patterns.map(|rule| (rule.ty, rule.to_string())));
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
            _ if is_left => (origin.ty, Setting::LeaveOutput.to_string()),
            None => (origin.ty, "copied".into()),
            Some(base) if base.is_float() => (base, "base type".into()),
            Some(base) if self.options.pure => (base, Setting::Pure.to_string()),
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
    pub fn account_for_rules(&self, progress: &dyn Progress) -> Result<(), String> {
        let options = self.options;
        let mut rules = Vec::from_iter(options.type_rules.iter().map(ToString::to_string));
        rules.extend(options.output_type.map(|_| Setting::OutputType.to_string()));
        rules.extend(options.embedding_type.map(|_| Setting::EmbeddingType.to_string()));
        for rule in rules {
            match self.matched.get(&rule) {
                None => return Err(format!("{rule} matches no tensor that can be quantized")),
                Some(false) => progress.note(&format!(
                    "{rule} has no effect: a stronger or earlier rule takes all its tensors"
                )),
                Some(true) => {}
            }
        }
        if options.leave_output && self.mix.tied {
            progress.note(&format!(
                "{} has no effect: the embedding is the output matrix, so use {}",
                Setting::LeaveOutput,
                Setting::EmbeddingType
            ));
        }
        Ok(())
    }
}
