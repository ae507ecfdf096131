//! Gives each tensor its type: by the user's rules first, then by the mix.

use std::collections::BTreeMap;

use super::Options;
use super::mix::{self, Mix, is_embedding};
use crate::output::{Plan, Planned};
use crate::progress::Progress;
use crate::quant::TensorType;

/// Why a tensor has its type.
#[derive(Clone)]
pub(crate) struct Choice {
    pub rule: String,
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

const OUTPUT_FLAG: &str = "--output-tensor-type";
const EMBEDDING_FLAG: &str = "--token-embedding-type";

impl<'a> Chooser<'a> {
    pub fn new(options: &'a Options, plan: &Plan) -> Result<Self, String> {
        let base = options.file_type.id_and_base().map(|(_, base)| base);
        let names = Vec::from_iter(plan.tensors.iter().map(|tensor| tensor.name.as_str()));
        let has_imatrix = options.imatrix.is_some();
        let mix = Mix::new(options.file_type, base.unwrap_or(TensorType::F32), &plan.metadata, &names, has_imatrix)?;
        Ok(Self { options, base, mix, matched: BTreeMap::new() })
    }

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

    pub fn choose(&mut self, tensor: &Planned) -> (TensorType, Choice) {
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
    pub fn account_for_rules(&self, progress: &dyn Progress) -> Result<(), String> {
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
