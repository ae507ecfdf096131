//! Reads an importance matrix, in llama.cpp's GGUF form or its older `.dat` form.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use std::sync::Arc;

use super::entry::Entry;
use crate::arch::{Hyperparameters, layer_of};
use crate::common::error::{InFile, Result};
use crate::common::progress::Progress;
use crate::common::text;
use crate::gguf::TensorType;
use crate::gguf::cursor::Cursor;
use crate::gguf::{Gguf, Metadata};
use crate::quantize::mix::is_embedding;
use crate::source::Source;
use crate::sys::bytes::Bytes;
use crate::write::{Importance, Planned};

pub(super) const SUMS_SUFFIX: &str = ".in_sum2";
pub(super) const COUNTS_SUFFIX: &str = ".counts";

/// An entry for each weight tensor, by its name.
#[derive(Clone, Debug, Default)]
pub(crate) struct Imatrix {
    pub path: PathBuf,
    entries: BTreeMap<String, Entry>,
    dataset: Option<String>,
    chunks: u32,
}

impl Imatrix {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = Bytes::map(path)?;
        let parsed = Self::parse(bytes.clone()).in_file(path)?;
        bytes.release();
        Ok(Self {
            path: path.into(),
            ..parsed
        })
    }

    pub fn parse(bytes: Bytes) -> Result<Self, String> {
        let parsed = if bytes.starts_with(b"GGUF") {
            Gguf::parse(bytes).and_then(Self::from_gguf)
        } else {
            // This form has no magic number, so a file of another kind also ends up here.
            Self::from_dat(&bytes)
                .map_err(|problem| format!("{}; as a .dat file: {problem}", text::describe_start(&bytes)))
        };
        parsed.map_err(|problem| format!("not a usable importance matrix: {problem}"))
    }

    /// One that was collected just now, from the model at `path`.
    pub(super) fn of_entries(path: &Path, entries: BTreeMap<String, Entry>) -> Self {
        Self {
            path: path.into(),
            entries,
            ..Self::default()
        }
    }

    fn from_gguf(gguf: Gguf) -> Result<Self, String> {
        gguf.check_whole()?;
        let datasets: Vec<String> = gguf.metadata.required("imatrix.datasets")?;
        let dataset = datasets.into_iter().next();
        let chunks = gguf.metadata.required("imatrix.chunk_count")?;
        let tensors: BTreeMap<_, _> = gguf
            .tensors
            .iter()
            .filter(|info| info.ty == TensorType::F32)
            .map(|info| (info.name(), info))
            .collect();
        let mut entries = BTreeMap::new();
        for (name, sums) in tensors
            .iter()
            .filter_map(|(name, info)| Some((name.strip_suffix(SUMS_SUFFIX)?, info)))
        {
            let counts = tensors
                .get(&*format!("{name}{COUNTS_SUFFIX}"))
                .ok_or_else(|| format!("{name} has no counts"))?;
            let counts = gguf.data(counts);
            let rounded = counts
                .as_chunks()
                .0
                .iter()
                .map(|&count| f32::from_le_bytes(count).round())
                .collect();
            counts.release();
            entries.insert(name.into(), Entry::new(name, gguf.data(sums), rounded)?);
        }
        Ok(Self {
            entries,
            dataset,
            chunks,
            ..Self::default()
        })
    }

    fn from_dat(bytes: &Bytes) -> Result<Self, String> {
        fn text(cursor: &mut Cursor) -> Result<String, String> {
            let len = cursor.u32()?;
            Ok(String::from_utf8_lossy(cursor.take(len.into())?).into_owned())
        }
        let mut cursor = Cursor::new(bytes);
        let mut imatrix = Self::default();
        for _ in 0..cursor.u32()?.max(1) {
            let name = text(&mut cursor)?;
            let calls = cursor.u32()? as i32;
            let len = cursor.u32()?;
            let start = cursor.position;
            cursor.take(4 * u64::from(len))?;
            let entry = Entry::new(&name, bytes.slice(start..cursor.position), [calls.max(1) as f32].into())?;
            imatrix.entries.insert(name, entry);
        }
        if cursor.remaining() > 0 {
            imatrix.chunks = cursor.u32()?;
            imatrix.dataset = Some(text(&mut cursor)?).filter(|name| !name.is_empty());
        }
        Ok(imatrix)
    }

    /// Whether this could have been collected from `source`: each entry fits one of its tensors, and each layer has some.
    pub(super) fn is_for(&self, source: &Source) -> bool {
        let fits = |(name, entry): (&String, &Entry)| {
            let tensor = source.tensor(name);
            tensor.is_some_and(|tensor| entry.len() == tensor.weight_count() / tensor.matrix_rows().max(1))
        };
        let layers: BTreeSet<usize> = self.entries.keys().filter_map(|name| Some(layer_of(name)?.0)).collect();
        let has_all_layers =
            Hyperparameters::read(&source.metadata).is_ok_and(|model| model.layers.len() == layers.len());
        has_all_layers && self.entries.iter().all(fits)
    }

    /// Keeps the entries whose names contain one of `parts`, or with `keep` false, the others.
    pub fn select(&mut self, parts: &[String], keep: bool) -> Result<(), String> {
        if let Some(part) = parts
            .iter()
            .find(|&part| !self.entries.keys().any(|name| name.contains(part)))
        {
            return Err(format!("no entry's name contains {part:?}"));
        }
        self.entries
            .retain(|name, _| parts.is_empty() || parts.iter().any(|part| name.contains(part)) == keep);
        Ok(())
    }

    /// Gives the tensors their entries. It compares all names and widths first, so that no run stops halfway.
    pub fn attach(&self, tensors: &mut [Planned], progress: &dyn Progress) -> Result<(), String> {
        let mut covered = 0;
        let mut missing = Vec::new();
        let mut blank = Vec::new();
        for tensor in tensors
            .iter_mut()
            .filter(|tensor| tensor.ty.uses_importance() && tensor.is_rounded())
        {
            let origin = &tensor.origin;
            let needed = origin.weight_count() / origin.matrix_rows().max(1);
            match self.entries.get(&origin.name) {
                Some(values) if values.len() == needed => {
                    tensor.importance = Some(Arc::new(values.clone()));
                    covered += 1;
                    if (0..needed / origin.row_len().max(1))
                        .any(|index| values.of_matrix(index, origin.row_len()).is_none())
                    {
                        blank.push(&origin.name);
                    }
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
            (0, _) => {
                let missing = text::some_of(&missing);
                return Err(format!(
                    "it has no entry for any tensor that it could help to round, such as {missing}"
                ));
            }
            _ => progress.note(&format!(
                "the importance matrix covers {covered} of {} tensors; rounded without it: {}",
                covered + missing.len(),
                text::some_of(&missing)
            )),
        }
        if !blank.is_empty() {
            progress.note(&format!(
                "the importance matrix has no data for all or for some experts of {}; there, all columns count alike",
                text::some_of(&blank)
            ));
        }
        Ok(())
    }

    /// Records in a model's metadata where its importance data came from.
    pub fn credit(&self, metadata: &mut Metadata) {
        let bare_name = |path: &Path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            name[..name.floor_char_boundary(127)].to_owned()
        };
        metadata.set("quantize.imatrix.file", bare_name(&self.path));
        if let Some(dataset) = &self.dataset {
            metadata.set("quantize.imatrix.dataset", bare_name(Path::new(dataset)));
        }
        metadata.set("quantize.imatrix.entries_count", self.entries.len() as u32);
        if self.chunks > 0 {
            metadata.set("quantize.imatrix.chunks_count", self.chunks);
        }
    }
}
