//! SHA-256 of tensor data, as llama-gguf-hash computes it: with no header and no padding.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use rayon::prelude::*;
use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::common::error::{Error, Result};
use crate::common::escape::printable;
use crate::common::{json, ranges, text};
use crate::gguf::{Gguf, TensorInfo};
use crate::source::shards;
use crate::sys::mapped;

/// What to [`hash`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct HashOptions {
    /// Compares the digests with those in this manifest, which is an earlier output of `ggmill hash` or llama-gguf-hash.
    pub manifest: Option<PathBuf>,
    /// Leaves out the digests of single tensors.
    pub whole_only: bool,
}

/// The digests of one GGUF file, in hexadecimal.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FileDigests {
    /// The file, as it was named.
    #[serde(serialize_with = "json::path")]
    pub path: PathBuf,
    /// The digest of all its tensors, joined in the order of the file.
    pub sha256: String,
    /// The digest of each tensor, by its name.
    pub tensors: IndexMap<String, String>,
}

/// How the digests compare with a manifest.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ManifestCheck {
    /// Whether no digest differs, and the manifest covers every tensor of every shard.
    pub passed: bool,
    /// How many digests agree.
    pub agreeing: usize,
    /// How many digests the manifest has no line for.
    pub missing: usize,
    /// The manifest's names for the digests that differ.
    pub differing: Vec<String>,
    /// The files of which the manifest has neither the whole digest, nor that of every tensor.
    pub uncovered: Vec<String>,
    /// For each of [`HashReport::lines`], whether it agrees, or `None` if the manifest lacks it.
    #[serde(skip)]
    pub agreements: Vec<Option<bool>>,
}

/// The result of [`hash`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct HashReport {
    /// The file that was named.
    #[serde(flatten)]
    pub file: FileDigests,
    /// If that is the first shard of a set, the other shards.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shards: Vec<FileDigests>,
    /// The comparison with a manifest, if one was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub check: Option<ManifestCheck>,
}

fn digest(gguf: &Gguf, tensors: &[TensorInfo]) -> String {
    // Each piece is released after it is hashed, so that memory does not grow with the model.
    const PIECE_BYTES: usize = 4 << 20;
    let mut digest = Sha256::new();
    for data in tensors.iter().map(|tensor| gguf.data(tensor)) {
        for piece in ranges::cut(0..data.len(), PIECE_BYTES).map(|range| data.slice(range)) {
            digest.update(&*piece);
            piece.release();
        }
    }
    hex::encode(digest.finalize())
}

impl FileDigests {
    pub(crate) fn new(path: &Path, gguf: &Gguf, with_tensors: bool) -> Self {
        let listed = if with_tensors { &gguf.tensors[..] } else { &[] };
        let of_each = || -> Vec<_> {
            let named = |one: &[TensorInfo]| (one[0].name.clone(), digest(gguf, one));
            listed.par_chunks(1).map(named).collect()
        };
        let (sha256, tensors) = rayon::join(|| digest(gguf, &gguf.tensors), of_each);
        Self {
            path: path.into(),
            sha256,
            tensors: tensors.into_iter().collect(),
        }
    }

    /// Each digest under its name in a manifest: `PATH:TENSOR` for each tensor, and then `PATH`.
    fn lines(&self) -> Vec<(String, &str)> {
        let path = self.path.display();
        let mut lines = Vec::new();
        for (tensor, digest) in &self.tensors {
            lines.push((printable(&format!("{path}:{tensor}")), digest.as_str()));
        }
        lines.push((printable(&path.to_string()), &self.sha256));
        lines
    }
}

impl HashReport {
    fn files(&self) -> impl Iterator<Item = &FileDigests> {
        [&self.file].into_iter().chain(&self.shards)
    }

    /// The name and the digest of each line of a manifest, for all shards.
    pub fn lines(&self) -> Vec<(String, &str)> {
        self.files().flat_map(FileDigests::lines).collect()
    }

    fn compare_with(&self, manifest: &HashMap<String, String>) -> ManifestCheck {
        let mut agreements = Vec::new();
        let mut differing = Vec::new();
        let mut uncovered = Vec::new();
        for file in self.files() {
            let lines = file.lines();
            for (name, digest) in &lines {
                let agrees = manifest.get(name).map(|listed| listed == digest);
                if agrees == Some(false) {
                    differing.push(name.clone());
                }
                agreements.push(agrees);
            }
            let ((whole, _), tensors) = lines.split_last().expect("the whole file has a digest");
            let has_every_tensor = !tensors.is_empty() && tensors.iter().all(|(name, _)| manifest.contains_key(name));
            if !has_every_tensor && !manifest.contains_key(whole) {
                uncovered.push(whole.clone());
            }
        }
        ManifestCheck {
            passed: differing.is_empty() && uncovered.is_empty(),
            agreeing: agreements.iter().filter(|&&agrees| agrees == Some(true)).count(),
            missing: agreements.iter().filter(|agrees| agrees.is_none()).count(),
            differing,
            uncovered,
            agreements,
        }
    }
}

/// The digest on each SHA-256 line of a manifest, by its name.
fn read_manifest(path: &Path) -> Result<HashMap<String, String>> {
    let mut digests = HashMap::new();
    for line in text::read(path)?.lines() {
        if let Some(rest) = line.trim().strip_prefix("sha256")
            && let Some((digest, name)) = rest.trim_start().split_once(char::is_whitespace)
        {
            digests.insert(name.trim_start().to_owned(), digest.to_lowercase());
        }
    }
    if digests.is_empty() {
        return Err(Error::file(
            path,
            "it has no sha256 line; other algorithms are not supported",
        ));
    }
    Ok(digests)
}

/// Computes the digests of the GGUF at `path`. The first shard of a set stands for the whole set, and any other for itself.
pub fn hash(path: &Path, options: &HashOptions) -> Result<HashReport> {
    let manifest = options.manifest.as_deref().map(read_manifest).transpose()?;
    shards::complete_if_interrupted(path);
    let first = Gguf::open(path)?;
    let paths = shards::paths(path, &first.metadata).unwrap_or_else(|_not_a_first_shard| vec![path.into()]);
    let others: Vec<Gguf> = paths[1..].iter().map(Gguf::open).collect::<Result<_>>()?;

    let digests = |(path, gguf): (&PathBuf, &Gguf)| FileDigests::new(path, gguf, !options.whole_only);
    let mut report = HashReport {
        file: digests((&paths[0], &first)),
        shards: paths[1..].iter().zip(&others).map(digests).collect(),
        check: None,
    };
    mapped::check_unchanged(&paths)?;
    report.check = manifest.map(|manifest| report.compare_with(&manifest));
    Ok(report)
}
