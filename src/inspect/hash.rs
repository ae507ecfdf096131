//! SHA-256 of tensor data, as llama-gguf-hash computes it: no header and no padding.

use std::collections::HashMap;
use std::path::Path;

use rayon::prelude::*;
use sha2::{Digest, Sha256};

use crate::common::error::{Error, Result};
use crate::common::{ranges, text};
use crate::gguf::{Gguf, TensorInfo};

pub(crate) struct Digests {
    /// Each tensor's name and digest, in the order of the file.
    pub tensors: Vec<(String, String)>,
    /// Of all tensors joined in that order.
    pub model: String,
}

fn digest(gguf: &Gguf, tensors: &[TensorInfo]) -> String {
    const STEP: usize = 4 << 20;
    let mut digest = Sha256::new();
    for data in tensors.iter().map(|tensor| gguf.data(tensor)) {
        for part in ranges::cut(0..data.len(), STEP).map(|part| data.slice(part)) {
            digest.update(&*part);
            part.release();
        }
    }
    hex::encode(digest.finalize())
}

impl Digests {
    pub fn of(gguf: &Gguf, with_tensors: bool) -> Self {
        let listed = if with_tensors { &gguf.tensors[..] } else { &[] };
        let each = || {
            listed
                .par_chunks(1)
                .map(|tensor| (tensor[0].name.clone(), digest(gguf, tensor)))
                .collect()
        };
        let (model, tensors) = rayon::join(|| digest(gguf, &gguf.tensors), each);
        Self { tensors, model }
    }
}

/// The SHA-256 lines of a manifest, by their names: `PATH` or `PATH:TENSOR`.
pub(crate) fn read_manifest(path: &Path) -> Result<HashMap<String, String>> {
    let entry = |line: &str| {
        let (digest, name) = line
            .trim()
            .strip_prefix("sha256")?
            .trim_start()
            .split_once(char::is_whitespace)?;
        Some((name.trim_start().to_owned(), digest.to_lowercase()))
    };
    let entries = HashMap::from_iter(text::read(path)?.lines().filter_map(entry));
    if entries.is_empty() {
        Err(Error::file(
            path,
            "it has no sha256 line; other algorithms are not supported",
        ))
    } else {
        Ok(entries)
    }
}
