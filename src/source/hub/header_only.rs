//! Fetches only the header of a weight file on the Hub, with HTTP range requests.
//!
//! The result is a sparse buffer as long as the whole file, in which everything but the header is zeros. The ordinary
//! readers of safetensors, GGUF and PyTorch files can parse it, so a model is checked before its weights are
//! downloaded.

use std::collections::HashMap;
use std::ops::Range;

use memmap2::MmapMut;
use safetensors::SafeTensors;

use super::download::Download;
use crate::common::error::{IoContext, Result};
use crate::common::progress::Progress;
use crate::common::text;
use crate::gguf::Gguf;
use crate::gguf::cursor::CUT_SHORT;
use crate::source::checkpoint::{quantized, torch, zip};
use crate::source::folder::MAX_SMALL_FILE_BYTES;
use crate::sys::bytes::Bytes;
use crate::sys::os;

/// How much of a file is fetched first. It covers a magic number, or the `u64` in which safetensors gives the length of
/// its header.
const PREFIX_BYTES: usize = 8;
/// How much of a GGUF file is fetched before the first attempt to parse its header.
const FIRST_GGUF_BYTES: usize = 8 << 10;
/// The limit on a tensor that only describes a quantized matrix.
const MAX_DESCRIPTION_BYTES: usize = 4 << 10;

/// Fetches the header of the file `name`, and returns it in a buffer of the file's full length.
///
/// It returns `None` for a `pytorch_model.bin` from before PyTorch 1.6, whose header cannot be fetched by itself.
pub(super) fn fetch(download: &Download, name: &str, progress: &dyn Progress) -> Result<Option<Bytes>> {
    let bytes =
        os::sparse_zeros(download.len as usize).io_context("make room for its header", &download.display_path)?;
    let name = name.to_lowercase();
    let mut file = SparseFile {
        download,
        progress,
        bytes,
    };
    file.fetch_range(0..PREFIX_BYTES)?;
    if name.ends_with(".safetensors") {
        file.fetch_safetensors_header()?;
        file.fetch_shapes_of_packed_matrices()?;
    } else if file.bytes.starts_with(b"GGUF") {
        file.fetch_gguf_header()?;
    } else if file.bytes.starts_with(zip::LOCAL_HEADER_SIGNATURE) {
        file.fetch_torch_archive_header()?;
    } else if name.ends_with(".bin") {
        return Ok(None);
    }
    Ok(Some(file.bytes.into()))
}

/// Removes the numbers of layers and experts from a tensor's name. A digit within a word, as in `w2`, stays.
fn without_layer_numbers(name: &str) -> String {
    name.split('.').filter(|part| part.parse::<usize>().is_err()).collect()
}

/// An image in memory of a file on the Hub, which is zeros except for the ranges that have been fetched.
struct SparseFile<'a> {
    download: &'a Download,
    progress: &'a dyn Progress,
    bytes: MmapMut,
}

impl SparseFile<'_> {
    /// Fetches the part of `range` that lies within the file. A range that is larger than any real header is skipped
    /// without an error, and the file's parser then reports what is wrong.
    fn fetch_range(&mut self, range: Range<usize>) -> Result<()> {
        let range = range.start..range.end.min(self.bytes.len());
        if range.is_empty() || range.len() as u64 > MAX_SMALL_FILE_BYTES {
            return Ok(());
        }
        self.download
            .read_at(range.start as u64, &mut self.bytes[range], self.progress)
    }

    /// Fetches the JSON header of a safetensors file, whose length is in the file's prefix.
    fn fetch_safetensors_header(&mut self) -> Result<()> {
        let header_len = self.bytes.first_chunk().map_or(0, |&len| u64::from_le_bytes(len));
        self.fetch_range(PREFIX_BYTES..(header_len as usize).saturating_add(PREFIX_BYTES))
    }

    /// Fetches the small tensors in which some quantized checkpoints keep each matrix's shape.
    ///
    /// A model may have thousands. Matrices with the same role and size have the same shape, so only the shortest
    /// description of each such kind is fetched, and it is copied over the others. JSON may end in spaces.
    fn fetch_shapes_of_packed_matrices(&mut self) -> Result<()> {
        // A damaged header is left to the parser, which reports it.
        let header_len = self.bytes.first_chunk().map_or(0, |&len| u64::from_le_bytes(len));
        let json = self
            .bytes
            .get(PREFIX_BYTES..)
            .and_then(|rest| rest.get(..header_len as usize));
        if json.is_none_or(|json| text::check_json_values(json, text::MAX_JSON_VALUES).is_err()) {
            return Ok(());
        }
        let Ok((header_len, header)) = SafeTensors::read_metadata(&self.bytes) else {
            return Ok(());
        };
        let data_start = PREFIX_BYTES + header_len;
        let mut by_kind = HashMap::<_, Vec<Range<usize>>>::new();
        for (name, info) in header.tensors() {
            let (start, end) = info.data_offsets;
            if let Some(codes_name) = quantized::codes_described_by(&name)
                && end - start <= MAX_DESCRIPTION_BYTES
            {
                // If the codes are in another shard, the matrix is a kind of its own.
                let kind = match header.info(&codes_name) {
                    Some(codes) => (without_layer_numbers(&name), codes.shape.clone()),
                    None => (name, Vec::new()),
                };
                by_kind
                    .entry(kind)
                    .or_default()
                    .push(data_start + start..data_start + end);
            }
        }
        for mut places in by_kind.into_values() {
            places.sort_by_key(Range::len);
            self.fetch_range(places[0].clone())?;
            for place in &places[1..] {
                self.bytes[place.clone()].fill(b' ');
                self.bytes.copy_within(places[0].clone(), place.start);
            }
        }
        Ok(())
    }

    /// Fetches the header of a GGUF file. Its length is not stored, so this fetches half as much again until it parses.
    fn fetch_gguf_header(&mut self) -> Result<()> {
        let mut fetched = PREFIX_BYTES;
        while fetched < self.bytes.len().min(MAX_SMALL_FILE_BYTES as usize) {
            let end = (fetched + fetched / 2).max(FIRST_GGUF_BYTES).min(self.bytes.len());
            self.fetch_range(fetched..end)?;
            fetched = end;
            let parsed = Gguf::parse(self.bytes[..fetched].to_vec().into());
            let needs_more = parsed.is_err_and(|problem| problem.contains(CUT_SHORT));
            if !needs_more {
                break;
            }
        }
        Ok(())
    }

    /// Fetches what describes the tensors in a ZIP archive from `torch.save`: the end records, the central directory
    /// and the pickle. If any of them is damaged, this stops and leaves the error to the parser.
    fn fetch_torch_archive_header(&mut self) -> Result<()> {
        let tail_start = self.bytes.len().saturating_sub(zip::TAIL_BYTES);
        self.fetch_range(tail_start..self.bytes.len())?;

        let directory = zip::find_central_directory(&self.bytes).unwrap_or_default();
        self.fetch_range(directory.start..directory.end.min(tail_start))?;
        let Ok(entries) = zip::read_entries(&self.bytes) else {
            return Ok(());
        };
        let Some(&pickle) = entries.get(torch::PICKLE_NAME) else {
            return Ok(());
        };

        // The fixed part of the pickle's local header is needed to tell where its data ends.
        let header_start = pickle.local_header_offset as usize;
        let header_end = header_start.saturating_add(zip::LOCAL_HEADER_BYTES);
        self.fetch_range(header_start..header_end)?;
        match pickle.data_range(&self.bytes) {
            Ok(data) => self.fetch_range(header_end..data.end),
            Err(_) => Ok(()),
        }
    }
}
