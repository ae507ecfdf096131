//! [`Bytes`], a reference-counted view of read-only bytes, through which all model files and tensor data are read.
//!
//! The bytes are usually a range of a memory-mapped file, so tensors can share their file without copying or borrowing.

use std::fs::File;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use super::mapped::Mapping;
use super::os;
use crate::common::error::{Error, IoContext, Result};

/// The memory that one or more views point into.
#[derive(Debug)]
enum Storage {
    /// A memory-mapped file.
    Mapped(Mapping),
    /// A buffer on the heap.
    Buffer(Vec<u8>),
    /// A stand-in for a file on the Hugging Face Hub of which only the header has been downloaded. The rest reads as
    /// zeros, and takes no memory.
    #[cfg(feature = "hub")]
    Sparse(memmap2::MmapMut),
}

/// A range of read-only bytes that dereferences to `[u8]`. It is cheap to clone, and keeps its storage alive.
#[derive(Clone, Debug)]
pub(crate) struct Bytes {
    storage: Arc<Storage>,
    /// The part of the storage that this view covers.
    range: Range<usize>,
}

/// Fails unless `path` is a regular file. Call this before opening it, which would block for ever on a named pipe that
/// has no writer.
pub(super) fn check_regular_file(path: &Path) -> Result<()> {
    if !path.metadata().io_context("open", path)?.is_file() {
        return Err(Error::file(path, "not a regular file"));
    }
    Ok(())
}

impl Bytes {
    /// Memory-maps the whole file at `path`.
    pub fn map(path: &Path) -> Result<Self> {
        check_regular_file(path)?;
        let file = File::open(path).io_context("open", path)?;
        let map = Mapping::new(&file, path).io_context("map", path)?;
        Ok(Self {
            range: 0..map.0.len(),
            storage: Arc::new(Storage::Mapped(map)),
        })
    }

    /// Returns a view of `part`, whose offsets are relative to this view. Panics if that is out of bounds.
    pub fn slice(&self, part: Range<usize>) -> Self {
        assert!(part.start <= part.end && part.end <= self.range.len());
        Self {
            storage: self.storage.clone(),
            range: self.range.start + part.start..self.range.start + part.end,
        }
    }

    /// Drops the view's pages from the process's resident memory, so that streaming through a large file does not keep
    /// all of it there. The view stays valid, and its pages are faulted in again if it is read. This does nothing
    /// unless the bytes are those of a mapped file.
    pub fn release(&self) {
        const HUGE_PAGE_BYTES: usize = 2 << 20;
        let Storage::Mapped(Mapping(map)) = &*self.storage else {
            return;
        };
        // A page fault may map the whole huge page around it. So the range is widened to whole huge pages, or else the
        // pages at the edges of all views would accumulate.
        let start = self.range.start / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
        let end = self.range.end.next_multiple_of(HUGE_PAGE_BYTES).min(map.len());
        os::drop_pages(map, start..end);
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(buffer: Vec<u8>) -> Self {
        Self {
            range: 0..buffer.len(),
            storage: Arc::new(Storage::Buffer(buffer)),
        }
    }
}

#[cfg(feature = "hub")]
impl From<memmap2::MmapMut> for Bytes {
    fn from(map: memmap2::MmapMut) -> Self {
        Self {
            range: 0..map.len(),
            storage: Arc::new(Storage::Sparse(map)),
        }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &*self.storage {
            Storage::Mapped(Mapping(map)) => &map[self.range.clone()],
            Storage::Buffer(buffer) => &buffer[self.range.clone()],
            #[cfg(feature = "hub")]
            Storage::Sparse(map) => &map[self.range.clone()],
        }
    }
}
