//! Fetches just the parts of a file of weights that say what is in it.

use std::ops::Range;

use memmap2::MmapMut;

use super::download::Download;
use crate::common::error::{IoContext, Result};
use crate::common::progress::Progress;
use crate::gguf::Gguf;
use crate::gguf::cursor::CUT_SHORT;
use crate::source::checkpoint::{torch, zip};
use crate::source::folder::MAX_TEXT_FILE;
use crate::sys::bytes::Bytes;
use crate::sys::os;

/// A file with holes.
struct Sparse<'a> {
    download: &'a Download,
    progress: &'a dyn Progress,
    bytes: MmapMut,
}

impl Sparse<'_> {
    /// What lies beyond the file, or beyond any real header's size, stays out. The parser then names the fault.
    fn load(&mut self, part: Range<usize>) -> Result<()> {
        let part = part.start..part.end.min(self.bytes.len());
        if part.is_empty() || part.len() as u64 > MAX_TEXT_FILE {
            return Ok(());
        }
        self.download
            .read(part.start as u64, &mut self.bytes[part], self.progress)
    }

    fn safetensors(&mut self) -> Result<()> {
        let len = self.bytes.first_chunk().map_or(0, |&len| u64::from_le_bytes(len));
        self.load(8..(len as usize).saturating_add(8))
    }

    /// A GGUF does not say how long its header is, so ever more is fetched until it parses.
    fn gguf(&mut self) -> Result<()> {
        let mut loaded = 8;
        while loaded < self.bytes.len().min(MAX_TEXT_FILE as usize) {
            let end = (loaded + loaded / 2).max(8 << 10).min(self.bytes.len());
            self.load(loaded..end)?;
            loaded = end;
            if !Gguf::parse(self.bytes[..loaded].to_vec().into()).is_err_and(|problem| problem.contains(CUT_SHORT)) {
                break;
            }
        }
        Ok(())
    }

    fn archive(&mut self) -> Result<()> {
        let tail = self.bytes.len().saturating_sub(zip::TAIL_BYTES);
        self.load(tail..self.bytes.len())?;
        let directory = zip::directory(&self.bytes).unwrap_or_default();
        self.load(directory.start..directory.end.min(tail))?;
        let Some(pickle) = zip::entries(&self.bytes)
            .ok()
            .and_then(|entries| entries.get(torch::PICKLE_NAME).copied())
        else {
            return Ok(());
        };
        let header_end = (pickle.header as usize).saturating_add(30);
        self.load(pickle.header as usize..header_end)?;
        self.load(header_end..pickle.data(&self.bytes).map_or(0, |data| data.end))
    }
}

/// The whole file's length, with zeros for its weights. `None` if it has no header that stands apart.
pub(super) fn preview(download: &Download, name: &str, progress: &dyn Progress) -> Result<Option<Bytes>> {
    let bytes = os::sparse_zeros(download.len as usize).io_context("make room for its header", &download.label)?;
    let name = name.to_lowercase();
    let mut file = Sparse {
        download,
        progress,
        bytes,
    };
    file.load(0..8)?;
    if name.ends_with(".safetensors") {
        file.safetensors()?;
    } else if file.bytes.starts_with(b"GGUF") {
        file.gguf()?;
    } else if file.bytes.starts_with(zip::MAGIC) {
        file.archive()?;
    } else if name.ends_with(".bin") {
        return Ok(None);
    }
    Ok(Some(file.bytes.into()))
}
