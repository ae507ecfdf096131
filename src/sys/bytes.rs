//! Shared, read-only bytes: a part of a mapped file, or a buffer.

use std::fs::File;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use super::mapped::Mapping;
use super::os;
use crate::common::error::{Error, IoContext, Result};

#[derive(Debug)]
enum Owner {
    Mapped(Mapping),
    Buffer(Vec<u8>),
    /// Zeros, but for what was written. It takes no memory for the rest.
    #[cfg(feature = "hub")]
    Sparse(memmap2::MmapMut),
}

/// A view that is cheap to clone and keeps its bytes alive.
#[derive(Clone, Debug)]
pub(crate) struct Bytes {
    owner: Arc<Owner>,
    range: Range<usize>,
}

/// To be asked before opening, which would wait forever on a pipe that has no writer.
pub(super) fn check_regular(path: &Path) -> Result<()> {
    match path.metadata().io_context("open", path)?.is_file() {
        true => Ok(()),
        false => Err(Error::file(path, "not a regular file")),
    }
}

impl Bytes {
    /// Maps a whole file.
    pub fn map(path: &Path) -> Result<Self> {
        check_regular(path)?;
        let file = File::open(path).io_context("open", path)?;
        let map = Mapping::new(&file, path).io_context("map", path)?;
        Ok(Self {
            range: 0..map.0.len(),
            owner: Arc::new(Owner::Mapped(map)),
        })
    }

    pub fn slice(&self, part: Range<usize>) -> Self {
        assert!(part.start <= part.end && part.end <= self.range.len());
        Self {
            owner: self.owner.clone(),
            range: self.range.start + part.start..self.range.start + part.end,
        }
    }

    /// Takes the view's pages out of this process's memory. They come back if they are read again.
    pub fn release(&self) {
        if let Owner::Mapped(Mapping(map)) = &*self.owner {
            // A fault may map the whole huge page around it, so all of that goes, or the edges would pile up.
            const HUGE_PAGE: usize = 2 << 20;
            let start = self.range.start / HUGE_PAGE * HUGE_PAGE;
            let end = self.range.end.next_multiple_of(HUGE_PAGE).min(map.len());
            os::drop_pages(map, start..end);
        }
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(buffer: Vec<u8>) -> Self {
        Self {
            range: 0..buffer.len(),
            owner: Arc::new(Owner::Buffer(buffer)),
        }
    }
}

#[cfg(feature = "hub")]
impl From<memmap2::MmapMut> for Bytes {
    fn from(map: memmap2::MmapMut) -> Self {
        Self {
            range: 0..map.len(),
            owner: Arc::new(Owner::Sparse(map)),
        }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &*self.owner {
            Owner::Mapped(Mapping(map)) => &map[self.range.clone()],
            Owner::Buffer(buffer) => &buffer[self.range.clone()],
            #[cfg(feature = "hub")]
            Owner::Sparse(map) => &map[self.range.clone()],
        }
    }
}
