//! Looks at what an output would replace, since swapped arguments or a shell's `*` make an output of a model that was
//! meant to be read.

use std::path::{Path, PathBuf};

use ggmill_kernels::Isa;

use super::plan::{Plan, Planned, Shard};
use super::transfer;
use crate::common::error::{Error, Result};
use crate::common::text;
use crate::gguf::{FileType, Metadata};
use crate::source::{Source, Tensor, shards};
use crate::sys::atomic;

/// Enough rows that those of unrelated models cannot seem alike by chance.
const SAMPLED_MATRICES: usize = 16;
/// The cosine between a model's weights and their coarsest rounding is far above this.
const MIN_LIKENESS: f32 = 0.3;

/// A file that holds something other than what is to be written over it.
pub(crate) struct Replaced {
    pub path: PathBuf,
    pub description: String,
}

fn first_row(tensor: &Tensor) -> Vec<f32> {
    let row = tensor.values(0..1);
    tensor.release(0..1);
    row
}

fn describe(model: &Source) -> String {
    let text = |key| model.metadata.optional::<String>(key).ok().flatten();
    let label = model
        .metadata
        .optional(FileType::KEY)
        .ok()
        .flatten()
        .and_then(FileType::name_of);
    let facts = [
        text("general.name").or_else(|| text("general.type")),
        label,
        Some(text::size(model.file_bytes())),
    ];
    let facts = Vec::from_iter(facts.into_iter().flatten().map(|fact| format!("{fact:.80}")));
    format!("a different model ({})", facts.join(", "))
}

impl Plan {
    /// Refuses outputs that must not be replaced. Returns the model that they hold, if they hold one.
    pub(super) fn check_targets(&self, shards: &[Shard]) -> Result<Option<Source>> {
        let kept = &self.inputs[usize::from(self.is_in_place)..];
        shards
            .iter()
            .try_for_each(|shard| atomic::check_target(&shard.path, kept))?;
        let path = &shards[0].path;
        let older = shards::open(path).ok();
        let is_checkpoint =
            path.extension().is_some_and(|ending| ending == "safetensors") || path.ends_with("pytorch_model.bin");
        let is_model = |metadata: &Metadata| metadata.optional("general.type") != Ok(Some("imatrix".to_owned()));
        let holds_weights = older.as_ref().map_or(is_checkpoint && path.exists(), |older| {
            is_model(&older.metadata) && !is_model(&self.metadata)
        });
        if holds_weights {
            return Err(Error::file(
                path,
                "it holds a model's weights, and the output is another kind of file; if it is to go, remove it first",
            ));
        }
        if older.as_ref().is_some_and(|older| self.was_rounded_from(older)) {
            let problem = "it holds the unquantized form of the model that is being read, which cannot be made again \
                from that; are the arguments swapped? If it is to go, remove it first";
            return Err(Error::file(&shards[0].path, problem));
        }
        Ok(older)
    }

    /// What writing to `path` would do away with, unless that is nothing or the same weights again.
    pub fn replaces(&self, path: &Path) -> Result<Option<Replaced>> {
        let shards = self.shards(path)?;
        let replaced = |path: &Path, description| Replaced {
            path: path.into(),
            description,
        };
        if let Some(older) = self.check_targets(&shards)? {
            return Ok((!self.has_weights_of(&older)).then(|| replaced(&older.path, describe(&older))));
        }
        Ok(shards.iter().find_map(|shard| {
            let len = shard
                .path
                .metadata()
                .ok()
                .map(|file| file.len())
                .filter(|&len| len > 0)?;
            Some(replaced(&shard.path, format!("another file ({})", text::size(len))))
        }))
    }

    /// Whether `older` has the same model in floats, with detail that the quantized origins have lost.
    fn was_rounded_from(&self, older: &Source) -> bool {
        let quantized = self
            .tensors
            .iter()
            .map(|tensor| &tensor.origin)
            .filter(|origin| origin.ty.is_quantized());
        let pairs = Vec::from_iter(quantized.filter_map(|origin| {
            let twin = older
                .tensor(&origin.name)
                .filter(|twin| twin.trimmed_shape() == origin.trimmed_shape())?;
            Some((origin, twin)).filter(|_| twin.weight_count() > 0)
        }));
        // A quantized file may keep some matrices in floats, but not most.
        let floats = Vec::from_iter(pairs.iter().filter(|(_, twin)| twin.ty.is_float()));
        if 2 * floats.len() <= pairs.len() {
            return false;
        }
        let mut likeness = 0.0;
        let mut has_more_detail = false;
        let sample = floats.iter().step_by(floats.len().div_ceil(SAMPLED_MATRICES));
        for (origin, twin) in sample.clone() {
            if !origin.ty.is_readable() {
                return true;
            }
            let [rounded, whole] = [origin, twin].map(|tensor| first_row(tensor));
            let dot = |a, b| Isa::best().dot(a, b);
            likeness += dot(&rounded, &whole)
                / (dot(&rounded, &rounded) * dot(&whole, &whole))
                    .sqrt()
                    .max(f32::MIN_POSITIVE);
            let mut bytes = vec![0; twin.ty.bytes_for(rounded.len())];
            twin.ty.encode(&rounded, None, &mut bytes);
            has_more_detail |= bytes != *twin.encoded_rows(0..1);
        }
        has_more_detail && likeness > MIN_LIKENESS * sample.count() as f32
    }

    /// Judged by the start of every tensor.
    fn has_weights_of(&self, older: &Source) -> bool {
        let is_there = |tensor: &Planned| {
            let twin = older
                .tensor(&tensor.name)
                .filter(|twin| (twin.ty, twin.byte_len()) == (tensor.ty, tensor.byte_len()));
            let Some((stored, start)) = twin.and_then(Tensor::as_stored).zip(transfer::start_of(tensor).ok()) else {
                return false;
            };
            let is_same = stored.starts_with(&start);
            stored.slice(0..start.len()).release();
            is_same
        };
        self.tensors.len() == older.tensors.len() && self.tensors.iter().all(is_there)
    }
}
