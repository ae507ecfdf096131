//! [`Rows`], the row-major f32 matrix that holds all activations, and calibration's working matrices.
//!
//! In a forward pass it has a row for each token. A pass makes and drops many such matrices, so each thread recycles
//! their buffers.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut, Range};

use ggmill_kernels::{View, ViewMut};

use super::{Pool, add_assign};
use crate::sys::memory;

/// The lengths, in floats, of the buffers that are recycled. The allocator would hand such a buffer back to the system,
/// and then pay a page fault for every page of the next one. The range is 64 KiB to 32 MiB: smaller buffers are cheap
/// to allocate, and larger ones would hold too much memory while idle.
const RECYCLED_LENGTHS: Range<usize> = 1 << 14..1 << 23;
/// The most buffers that one thread keeps for reuse, which bounds its idle memory at 256 MiB.
const MAX_FREE_BUFFERS: usize = 8;
/// The length, in floats, from which a new buffer asks the system for huge pages. It is 16 MiB, or eight pages of
/// 2 MiB, so little is lost to a partly used page.
const MIN_HUGE_PAGE_LEN: usize = 1 << 22;
/// The approximate number of floats that [`Rows::update`] hands to a thread at a time. It is 64 KiB, enough work
/// to outweigh the cost of handing it over.
const FLOATS_PER_TASK: usize = 16_384;

thread_local! {
    /// The buffers of the matrices that were last dropped on this thread, oldest first.
    static FREE_BUFFERS: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

/// A row-major matrix of f32, of shape `[count, width]`. It dereferences to the slice of all its elements.
pub(crate) struct Rows {
    /// The storage, which may be longer than `len` if it was recycled.
    buffer: Vec<f32>,
    /// The number of elements in the matrix.
    len: usize,
    width: usize,
}

/// Takes the shortest free buffer that holds `len` floats, provided that it is less than twice as long.
fn take_free_buffer(len: usize) -> Option<Vec<f32>> {
    FREE_BUFFERS.with_borrow_mut(|buffers| {
        let best_fit = (0..buffers.len())
            .filter(|&index| (len..2 * len).contains(&buffers[index].len()))
            .min_by_key(|&index| buffers[index].len())?;
        Some(buffers.remove(best_fit))
    })
}

fn allocate_buffer(len: usize) -> Vec<f32> {
    let mut buffer = vec![0.0; len];
    if len >= MIN_HUGE_PAGE_LEN {
        memory::prefer_huge_pages(&mut buffer);
    }
    buffer
}

impl Rows {
    /// Returns a `[count, width]` matrix with arbitrary contents, which the caller must overwrite.
    pub fn scratch(count: usize, width: usize) -> Self {
        let len = count * width;
        let buffer = take_free_buffer(len).unwrap_or_else(|| allocate_buffer(len));
        Self { buffer, len, width }
    }

    /// Returns a `[count, width]` matrix of zeros.
    pub fn zeros(count: usize, width: usize) -> Self {
        let mut rows = Self::scratch(count, width);
        rows.fill(0.0);
        rows
    }

    /// Takes `values` as consecutive rows of `width` elements, without copying them.
    pub fn from_values(values: Vec<f32>, width: usize) -> Self {
        Self {
            len: values.len(),
            buffer: values,
            width,
        }
    }

    /// Copies the rectangle that `view` shows.
    pub fn from_view(view: View) -> Self {
        let mut copy = Self::scratch(view.rows(), view.columns());
        for (index, row) in copy.rows_mut().enumerate() {
            row.copy_from_slice(view.row(index));
        }
        copy
    }

    /// Returns the number of rows.
    pub fn count(&self) -> usize {
        self.len / self.width
    }

    /// Returns the number of columns.
    pub fn width(&self) -> usize {
        self.width
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self[row * self.width..][..self.width]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        let width = self.width;
        &mut self[row * width..][..width]
    }

    pub fn rows(&self) -> std::slice::ChunksExact<'_, f32> {
        self.chunks_exact(self.width)
    }

    pub fn rows_mut(&mut self) -> std::slice::ChunksExactMut<'_, f32> {
        let width = self.width;
        self.chunks_exact_mut(width)
    }

    /// Borrows the matrix in the form that the kernels take.
    pub fn view(&self) -> View<'_> {
        View::new(self, self.width)
    }

    /// Borrows the matrix in the form that the kernels write to.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        let width = self.width;
        ViewMut::new(self, width)
    }

    /// Returns a copy with rows and columns exchanged. `[width, count]`
    pub fn transposed(&self) -> Self {
        /// The number of rows that are read side by side, so that each run of writes is as long as a cache line.
        const BAND_ROWS: usize = 16;
        let count = self.count();
        let mut transposed = Self::scratch(self.width, count);
        for (band_index, band) in self.chunks(BAND_ROWS * self.width).enumerate() {
            for (column, transposed_row) in transposed.chunks_exact_mut(count).enumerate() {
                let targets = &mut transposed_row[band_index * BAND_ROWS..];
                for (target, row) in targets.iter_mut().zip(band.chunks_exact(self.width)) {
                    *target = row[column];
                }
            }
        }
        transposed
    }

    /// Gathers the rows with the given indices into a new matrix.
    pub fn select(&self, indices: impl ExactSizeIterator<Item = usize>) -> Self {
        let mut selected = Self::scratch(indices.len(), self.width);
        for (target, index) in selected.rows_mut().zip(indices) {
            target.copy_from_slice(self.row(index));
        }
        selected
    }

    /// Calls `task` with the index and the contents of each row, in parallel.
    pub fn update(&mut self, pool: &Pool, task: impl Fn(usize, &mut [f32]) + Sync) {
        let width = self.width;
        let rows_per_task = (FLOATS_PER_TASK / width).max(1);
        let chunks = self.chunks_mut(rows_per_task * width).enumerate();
        pool.for_each(chunks, |(chunk_index, chunk)| {
            for (offset, row) in chunk.chunks_exact_mut(width).enumerate() {
                task(chunk_index * rows_per_task + offset, row);
            }
        });
    }

    /// Adds `other`, which has the same shape, element by element.
    pub fn add(&mut self, pool: &Pool, other: &Self) {
        self.update(pool, |index, row| add_assign(row, other.row(index)));
    }

    /// Multiplies every element by `factor`, on the calling thread. A factor of 1 costs nothing.
    pub fn scale(&mut self, factor: f32) {
        if factor != 1.0 {
            super::scale(self, factor);
        }
    }
}

impl Clone for Rows {
    fn clone(&self) -> Self {
        self.select(0..self.count())
    }
}

impl Deref for Rows {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.buffer[..self.len]
    }
}

impl DerefMut for Rows {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.buffer[..self.len]
    }
}

impl Drop for Rows {
    fn drop(&mut self) {
        if !RECYCLED_LENGTHS.contains(&self.buffer.len()) {
            return;
        }
        // This fails only while the thread is ending, and the buffer is then simply freed.
        let _ = FREE_BUFFERS.try_with(|buffers| {
            let mut buffers = buffers.borrow_mut();
            buffers.push(std::mem::take(&mut self.buffer));
            if buffers.len() > MAX_FREE_BUFFERS {
                buffers.remove(0);
            }
        });
    }
}
