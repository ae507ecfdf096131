//! Looks for everything that would keep a model from loading, or from working.

use std::collections::BTreeSet;
use std::path::Path;

use rayon::prelude::*;

use super::chatting::{self, Warning};
use super::{Contents, merges};
use crate::arch::{Family, Hyperparameters};

use crate::common::error::{Error, Result};
use crate::common::progress::Progress;
use crate::gguf::Metadata;
use crate::quantize::Imatrix;
use crate::source::{Source, SourceOptions, Tensor};
use crate::tokenizer::Tokenizer;
use crate::write::compatibility::{Objection, Runtime};

#[derive(Default)]
pub(crate) struct Findings {
    pub faults: Vec<String>,
    /// Faults for the runtime that was asked about.
    pub objections: Vec<Objection>,
    pub warnings: Vec<Warning>,
    /// What could not be checked, and what is odd but works.
    pub notes: Vec<String>,
}

fn is_a(kind: &str, contents: &Contents) -> bool {
    contents.first().metadata.optional("general.type") == Ok(Some(kind.to_owned()))
}

impl Findings {
    /// Fails only if the file cannot be read at all.
    pub fn of(path: &Path, options: &SourceOptions, runtime: Option<Runtime>, progress: &dyn Progress) -> Result<Self> {
        let contents = match Contents::open(path, options, progress) {
            Err(error @ (Error::File { .. } | Error::Refused { .. })) if path.exists() => {
                return Ok(Self {
                    faults: vec![error.message().with_flags()],
                    ..Self::default()
                });
            }
            other => other?,
        };
        let mut findings = Self::in_headers(&contents, runtime);
        if contents.gaps.is_empty() {
            match Source::open_with(path, options, &()) {
                Ok(source) => findings
                    .faults
                    .par_extend(source.tensors.par_iter().filter_map(Self::in_weights)),
                Err(error) => findings.faults.push(error.message().with_flags()),
            }
        }
        if is_a("imatrix", &contents) && findings.faults.is_empty() {
            findings
                .faults
                .extend(Imatrix::read(path).err().map(|error| error.message().with_flags()));
        }
        Ok(findings)
    }

    pub fn in_headers(contents: &Contents, runtime: Option<Runtime>) -> Self {
        let mut findings = Self {
            faults: contents.gaps.clone(),
            ..Self::default()
        };
        let other_kinds = [("imatrix", "an importance matrix"), ("adapter", "an adapter")];
        if let Some((_, what)) = other_kinds.into_iter().find(|(kind, _)| is_a(kind, contents)) {
            findings.notes.push(format!(
                "it is {what}, not a model, so only its structure and values were checked"
            ));
            return findings;
        }
        findings.check_model(contents);
        findings.check_vocabulary(contents);
        if let Some(runtime) = runtime {
            let tensors = Vec::from_iter(
                contents
                    .tensors()
                    .map(|tensor| (tensor.name(), tensor.ty, tensor.shape.first().copied().unwrap_or(1))),
            );
            let (objections, note) = runtime.objections(&contents.first().metadata, &tensors, contents.shards.len());
            findings.objections = objections;
            findings.notes.extend(note.map(String::from));
        }
        findings
    }

    /// A fault, or else a warning that is as bad as one.
    pub fn worst(&self) -> Option<&str> {
        let useless = self.warnings.iter().find(|warning| warning.makes_chat_useless);
        (self.faults.first().or(useless.map(|warning| &warning.problem))).map(String::as_str)
    }

    /// The first value or scale that is not finite.
    pub fn in_weights(tensor: &Tensor) -> Option<String> {
        // A tensor of an unknown type has no rows to look at.
        let place = tensor
            .runs_of_rows()
            .take_while(|_| tensor.ty.is_known())
            .find_map(|rows| {
                let found = if tensor.is_patched() {
                    tensor.values(rows.clone()).iter().position(|x| !x.is_finite())
                } else {
                    tensor.ty.first_non_finite(&tensor.encoded_rows(rows.clone()))
                };
                tensor.release(rows.clone());
                found.map(|at| tensor.position(rows.start * tensor.row_len() + at))
            })?;
        let what = if tensor.ty.is_quantized() { "a scale" } else { "a value" };
        Some(format!(
            "tensor {} has {what} that is NaN or infinite, first at {place}",
            tensor.name
        ))
    }

    fn check_model(&mut self, contents: &Contents) {
        let metadata = &contents.first().metadata;
        let unknown = BTreeSet::from_iter(
            contents
                .tensors()
                .filter(|tensor| !tensor.ty.is_known())
                .map(|tensor| tensor.ty.id()),
        );
        self.faults.extend(
            unknown
                .iter()
                .map(|id| format!("some tensors have the unknown type {id}")),
        );
        match metadata
            .architecture()
            .map(|name| Family::named(&name).map_err(|_| name))
        {
            Err(problem) => self.faults.push(problem),
            Ok(Err(name)) => self.notes.push(format!(
                "ggmill does not know the family {name}, so its keys and tensors were not checked"
            )),
            Ok(Ok(_)) => match Hyperparameters::read(metadata) {
                Ok(hyperparameters) => self.faults.extend(
                    hyperparameters.tensor_faults(contents.tensors().map(|tensor| (tensor.name(), tensor.shape()))),
                ),
                Err(problem) => self.faults.push(problem),
            },
        }
    }

    fn check_vocabulary(&mut self, contents: &Contents) {
        let metadata = &contents.first().metadata;
        let Some(tokens) = metadata.tokens() else {
            return;
        };
        let rows = contents
            .tensors()
            .find(|tensor| tensor.name == "token_embd.weight")
            .and_then(|tensor| tensor.shape.get(1));
        if let Some(rows) = rows.filter(|&&rows| rows != tokens.len()) {
            self.faults.push(format!(
                "the vocabulary has {} tokens, but the embedding has {rows} rows",
                tokens.len()
            ));
        }
        self.check_tokenizer(metadata);
    }

    /// The special tokens and the chat template.
    pub fn check_tokenizer(&mut self, metadata: &Metadata) {
        let Some(tokens) = metadata.tokens() else {
            return;
        };
        let mut in_range = metadata.clone();
        for (key, id) in metadata
            .iter()
            .filter(|(key, _)| key.starts_with("tokenizer.ggml.") && key.ends_with("_token_id"))
        {
            if id
                .as_integer()
                .is_none_or(|id| !(0..tokens.len() as i128).contains(&id))
            {
                self.faults
                    .push(format!("{key} is {id:.40}, but there are only {} tokens", tokens.len()));
                in_range.remove(key);
            }
        }
        self.faults.extend(merges::fault(metadata));
        match Tokenizer::unsupported(metadata) {
            Some(reason) => self.notes.push(format!("{reason}; so the template was not checked")),
            None => match chatting::warnings(&in_range) {
                Ok(warnings) => self.warnings = warnings,
                Err(fault) => self.faults.push(fault),
            },
        }
    }
}
