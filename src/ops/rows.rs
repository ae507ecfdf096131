//! A matrix of f32 in row-major order; in a forward pass, a row for each token.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut, Range};

use super::Pool;
use crate::sys::memory;
use ggmill_kernels::{View, ViewMut};

/// Buffers of these lengths are reused. The allocator would hand them back to the system, and then pay a page fault
/// for every page of the next one.
const RECYCLED_LENGTHS: Range<usize> = 1 << 14..1 << 23;
const MAX_SPARES: usize = 8;
const HUGE_LEN: usize = 1 << 22;

thread_local! {
    static SPARES: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

pub(crate) struct Rows {
    /// May be longer than `len`.
    buffer: Vec<f32>,
    len: usize,
    width: usize,
}

impl Rows {
    /// With arbitrary contents, to be overwritten.
    pub fn scratch(count: usize, width: usize) -> Self {
        let len = count * width;
        let spare = SPARES.with_borrow_mut(|spares| {
            let fitting = (0..spares.len()).filter(|&index| (len..2 * len).contains(&spares[index].len()));
            fitting
                .min_by_key(|&index| spares[index].len())
                .map(|index| spares.remove(index))
        });
        let new = || {
            let mut buffer = vec![0.0; len];
            if len >= HUGE_LEN {
                memory::prefer_huge_pages(&mut buffer);
            }
            buffer
        };
        Self {
            buffer: spare.unwrap_or_else(new),
            len,
            width,
        }
    }

    pub fn zeros(count: usize, width: usize) -> Self {
        let mut rows = Self::scratch(count, width);
        rows.fill(0.0);
        rows
    }

    pub fn from_values(values: Vec<f32>, width: usize) -> Self {
        Self {
            len: values.len(),
            buffer: values,
            width,
        }
    }

    pub fn count(&self) -> usize {
        self.len / self.width
    }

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

    pub fn view(&self) -> View<'_> {
        View::new(self, self.width)
    }

    pub fn view_mut(&mut self) -> ViewMut<'_> {
        let width = self.width;
        ViewMut::new(self, width)
    }

    pub fn transposed(&self) -> Self {
        const BAND: usize = 16;
        let count = self.count();
        let mut transposed = Self::scratch(self.width, self.count());
        for (band, rows) in self.chunks(BAND * self.width).enumerate() {
            for (column, to) in transposed.chunks_exact_mut(count).enumerate() {
                to[band * BAND..]
                    .iter_mut()
                    .zip(rows.chunks_exact(self.width))
                    .for_each(|(to, row)| *to = row[column]);
            }
        }
        transposed
    }

    /// A copy of the given rows.
    pub fn select(&self, rows: impl ExactSizeIterator<Item = usize>) -> Self {
        let mut selected = Self::scratch(rows.len(), self.width);
        for (to, from) in selected.rows_mut().zip(rows) {
            to.copy_from_slice(self.row(from));
        }
        selected
    }

    /// Calls `task` with each row and its number, on all threads.
    pub fn update(&mut self, pool: &Pool, task: impl Fn(usize, &mut [f32]) + Sync) {
        let width = self.width;
        let run = (16_384 / self.width).max(1);
        pool.for_each(self.chunks_mut(run * width).enumerate(), |(index, rows)| {
            rows.chunks_exact_mut(width)
                .enumerate()
                .for_each(|(offset, row)| task(index * run + offset, row));
        });
    }

    pub fn add(&mut self, pool: &Pool, other: &Self) {
        self.update(pool, |index, row| {
            row.iter_mut().zip(other.row(index)).for_each(|(x, y)| *x += y)
        });
    }

    pub fn scale(&mut self, factor: f32) {
        if factor != 1.0 {
            self.iter_mut().for_each(|x| *x *= factor);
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
        if RECYCLED_LENGTHS.contains(&self.buffer.len()) {
            let _thread_is_ending = SPARES.try_with(|spares| {
                let mut spares = spares.borrow_mut();
                spares.push(std::mem::take(&mut self.buffer));
                if spares.len() > MAX_SPARES {
                    spares.remove(0);
                }
            });
        }
    }
}
