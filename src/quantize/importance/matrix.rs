//! Defines [`Imatrix`], a loaded importance matrix, and matches its entries with the tensors of a model.
//!
//! It comes either from a file (`parse.rs`) or from running the model (`collect.rs`). The quantizer attaches its
//! entries to the planned tensors, and the encoders then use them to weight the quantization error of each column.
//!
//! An output tensor's `origin` is the tensor of the source model from which it is made.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::entry::Entry;
use crate::arch::{Hyperparameters, layer_of};
use crate::common::progress::Progress;
use crate::common::text;
use crate::gguf::Metadata;
use crate::quantize::mix::is_embedding;
use crate::source::{Source, Tensor};
use crate::write::{Importance, OutputTensor};

/// The most bytes of a file name that are recorded in a model's metadata, which is llama-quantize's limit.
const MAX_RECORDED_NAME_BYTES: usize = 127;

/// An importance matrix, which has the mean squared input activation of each column of a model's weight tensors.
#[derive(Clone, Debug, Default)]
pub(crate) struct Imatrix {
    /// The file that it was read from, or the model that it was collected from if it was never written.
    pub path: PathBuf,
    /// The entry of each weight tensor, by the tensor's name.
    pub(super) entries: BTreeMap<String, Entry>,
    /// The name of the text that it was collected on, if that is known.
    pub(super) dataset: Option<String>,
    /// The number of chunks of that text, or 0 if that is not known.
    pub(super) chunk_count: u32,
}

/// Says which of the tensors that could use importance data were given some.
#[derive(Default)]
struct Coverage<'a> {
    /// The number of tensors that have an entry.
    covered: usize,
    /// The names of the tensors that have no entry.
    missing: Vec<&'a String>,
    /// The names of the tensors whose entry is all zero, for the whole tensor or for some of its experts.
    without_data: Vec<&'a String>,
}

/// Returns the number of values that a tensor's entry must have, which is one for each column of each expert.
fn expected_entry_len(tensor: &Tensor) -> usize {
    tensor.weight_count() / tensor.matrix_rows().max(1)
}

impl Imatrix {
    /// Wraps entries that were collected in memory from the model at `model_path`.
    pub(super) fn from_entries(model_path: &Path, entries: BTreeMap<String, Entry>) -> Self {
        Self {
            path: model_path.into(),
            entries,
            ..Self::default()
        }
    }

    /// Returns whether this could have been collected from `source`. For that, it must have entries for as many layers
    /// as the model has, and each entry must have the right length for one of the model's tensors.
    pub(super) fn matches_model(&self, source: &Source) -> bool {
        let Ok(hyperparameters) = Hyperparameters::read(&source.metadata) else {
            return false;
        };
        let mut layers = BTreeSet::new();
        for (name, entry) in &self.entries {
            let Some(tensor) = source.tensor(name) else {
                return false;
            };
            if entry.len() != expected_entry_len(tensor) {
                return false;
            }
            if let Some((layer, _)) = layer_of(name) {
                layers.insert(layer);
            }
        }
        layers.len() == hyperparameters.layers.len()
    }

    /// Keeps only the entries whose names contain one of `substrings`. An empty list keeps all entries.
    pub fn keep_matching(&mut self, substrings: &[String]) -> Result<(), String> {
        self.check_each_matches(substrings)?;
        if !substrings.is_empty() {
            self.entries.retain(|name, _| contains_any(name, substrings));
        }
        Ok(())
    }

    /// Removes the entries whose names contain one of `substrings`.
    pub fn remove_matching(&mut self, substrings: &[String]) -> Result<(), String> {
        self.check_each_matches(substrings)?;
        self.entries.retain(|name, _| !contains_any(name, substrings));
        Ok(())
    }

    /// Fails if one of `substrings` is in no entry's name, since it is then probably a typing error.
    fn check_each_matches(&self, substrings: &[String]) -> Result<(), String> {
        for substring in substrings {
            if !self.entries.keys().any(|name| name.contains(substring)) {
                return Err(format!("no entry's name contains {substring:?}"));
            }
        }
        Ok(())
    }

    /// Gives its entry to each of `tensors` that will be quantized to a type that uses importance data. All names and
    /// lengths are compared here, before any tensor is written, so that a mismatch cannot stop a job halfway.
    pub fn attach(&self, tensors: &mut [OutputTensor], progress: &dyn Progress) -> Result<(), String> {
        let mut coverage = Coverage::default();
        for tensor in tensors {
            if !tensor.ty.uses_importance() || !tensor.is_reencoded() {
                continue;
            }
            // Entries go by the source's names, since pruning may have renumbered the layers of the output.
            let origin = &tensor.origin;
            let expected_len = expected_entry_len(origin);
            match self.entries.get(&origin.name) {
                Some(entry) if entry.len() == expected_len => {
                    tensor.importance = Some(Arc::new(entry.clone()));
                    coverage.covered += 1;
                    let columns = origin.row_len();
                    let expert_count = expected_len / columns.max(1);
                    if (0..expert_count).any(|expert| entry.of_matrix(expert, columns).is_none()) {
                        coverage.without_data.push(&origin.name);
                    }
                }
                // llama-imatrix collects nothing for embeddings, and for the output matrix only if it is asked to.
                _ if is_embedding(&origin.name) => {}
                None if origin.name == "output.weight" => {}
                None => coverage.missing.push(&origin.name),
                Some(entry) => {
                    return Err(format!(
                        "it has {} values for {}, which needs {expected_len}; it was made for another model",
                        entry.len(),
                        origin.name
                    ));
                }
            }
        }
        coverage.report(progress)
    }

    /// Sets the `quantize.imatrix.*` keys of a quantized model, which record where its importance data came from.
    pub fn record_provenance(&self, metadata: &mut Metadata) {
        metadata.set("quantize.imatrix.file", recorded_name(&self.path));
        if let Some(dataset) = &self.dataset {
            metadata.set("quantize.imatrix.dataset", recorded_name(Path::new(dataset)));
        }
        metadata.set("quantize.imatrix.entries_count", self.entries.len() as u32);
        if self.chunk_count > 0 {
            metadata.set("quantize.imatrix.chunks_count", self.chunk_count);
        }
    }
}

impl Coverage<'_> {
    /// Tells the user which tensors get no importance data. Fails if some tensors need an entry and none has one.
    fn report(&self, progress: &dyn Progress) -> Result<(), String> {
        if !self.missing.is_empty() {
            let missing = text::abbreviated_list(&self.missing);
            if self.covered == 0 {
                return Err(format!(
                    "it has no entry for any tensor that it could help to round, such as {missing}"
                ));
            }
            progress.note(&format!(
                "the importance matrix covers {} of {} tensors; rounded without it: {missing}",
                self.covered,
                self.covered + self.missing.len()
            ));
        } else if self.covered == 0 {
            progress.note("the importance matrix has no effect on these types");
        }
        if !self.without_data.is_empty() {
            progress.note(&format!(
                "the importance matrix has no data for all or for some experts of {}; there, all columns count alike",
                text::abbreviated_list(&self.without_data)
            ));
        }
        Ok(())
    }
}

fn contains_any(name: &str, substrings: &[String]) -> bool {
    substrings.iter().any(|substring| name.contains(substring))
}

/// Returns the file name of `path`, cut to [`MAX_RECORDED_NAME_BYTES`]. The folders are left out, so that a published
/// model does not reveal them.
fn recorded_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name[..name.floor_char_boundary(MAX_RECORDED_NAME_BYTES)].to_owned()
}
