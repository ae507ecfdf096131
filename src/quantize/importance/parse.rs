//! Parses an importance matrix file, in llama.cpp's GGUF format or in its older `.dat` format.
//!
//! The GGUF format has two F32 tensors for each weight tensor, one with the sums of squared activations and one with
//! the token counts. `dat.rs` describes the older format. The file is untrusted, so every length and value is checked.

use std::collections::BTreeMap;
use std::path::Path;

use super::entry::Entry;
use super::{COUNTS_SUFFIX, Imatrix, SUMS_SUFFIX};
use crate::common::error::{InFile, Result};
use crate::common::text;
use crate::gguf::cursor::Cursor;
use crate::gguf::{Gguf, TensorType};
use crate::sys::bytes::Bytes;

impl Imatrix {
    /// Maps and parses the file at `path`. The sums stay in the file, and are read again when they are used.
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = Bytes::map(path)?;
        let mut imatrix = Self::parse(bytes.clone()).in_file(path)?;
        bytes.release();
        imatrix.path = path.into();
        Ok(imatrix)
    }

    /// Parses the contents of a file in either format. The result's `path` is empty.
    pub fn parse(bytes: Bytes) -> Result<Self, String> {
        let parsed = if bytes.starts_with(b"GGUF") {
            Gguf::parse(bytes).and_then(parse_gguf)
        } else {
            // The older format has no magic number, so any unrelated file ends up here too. The error says what it may
            // be.
            parse_dat(&bytes).map_err(|problem| format!("{}; as a .dat file: {problem}", text::describe_start(&bytes)))
        };
        parsed.map_err(|problem| format!("not a usable importance matrix: {problem}"))
    }
}

/// Reads an importance matrix from a GGUF file. Tensors that are not F32 sums or counts are ignored.
fn parse_gguf(gguf: Gguf) -> Result<Imatrix, String> {
    gguf.check_complete()?;
    let datasets: Vec<String> = gguf.metadata.required("imatrix.datasets")?;
    let chunk_count = gguf.metadata.required("imatrix.chunk_count")?;
    let f32_tensors: BTreeMap<_, _> = gguf
        .tensors
        .iter()
        .filter(|info| info.ty == TensorType::F32)
        .map(|info| (info.name(), info))
        .collect();

    let mut entries = BTreeMap::new();
    for (tensor_name, sums_info) in &f32_tensors {
        let Some(name) = tensor_name.strip_suffix(SUMS_SUFFIX) else {
            continue;
        };
        let Some(counts_info) = f32_tensors.get(&*format!("{name}{COUNTS_SUFFIX}")) else {
            return Err(format!("{name} has no counts"));
        };
        // The counts are whole numbers that are stored as F32.
        let count_bytes = gguf.data(counts_info);
        let (words, _) = count_bytes.as_chunks();
        let counts = words.iter().map(|&word| f32::from_le_bytes(word).round()).collect();
        count_bytes.release();
        entries.insert(name.into(), Entry::new(name, gguf.data(sums_info), counts)?);
    }
    Ok(Imatrix {
        entries,
        dataset: datasets.into_iter().next(),
        chunk_count,
        ..Imatrix::default()
    })
}

/// Reads an importance matrix from a file in the older `.dat` format.
fn parse_dat(bytes: &Bytes) -> Result<Imatrix, String> {
    let mut cursor = Cursor::new(bytes);
    let mut imatrix = Imatrix::default();
    // At least one entry is read, so that a file which merely starts with zeros is not taken for an empty matrix.
    let entry_count = cursor.u32()?.max(1);
    for _ in 0..entry_count {
        let name = read_string(&mut cursor)?;
        let call_count = cursor.u32()? as i32;
        let value_count = cursor.u32()?;
        let values_start = cursor.position;
        cursor.take(size_of::<f32>() as u64 * u64::from(value_count))?;
        let values = bytes.slice(values_start..cursor.position);
        let entry = Entry::new(&name, values, [call_count.max(1) as f32].into())?;
        imatrix.entries.insert(name, entry);
    }
    // The oldest files end here, without the number of chunks and the name of the data set.
    if cursor.remaining() > 0 {
        imatrix.chunk_count = cursor.u32()?;
        let dataset = read_string(&mut cursor)?;
        if !dataset.is_empty() {
            imatrix.dataset = Some(dataset);
        }
    }
    Ok(imatrix)
}

/// Reads a string of the `.dat` format, which is a 32-bit length followed by that many bytes.
fn read_string(cursor: &mut Cursor) -> Result<String, String> {
    let len = cursor.u32()?;
    Ok(String::from_utf8_lossy(cursor.take(len.into())?).into_owned())
}
