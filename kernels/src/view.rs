//! Rectangles of a row-major matrix. Mutable ones split by rows or columns, so that threads can share a result.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;

#[derive(Clone, Copy)]
pub struct View<'a, T = f32> {
    data: &'a [T],
    pub(crate) stride: usize,
    rows: usize,
    columns: usize,
}

impl<'a, T> View<'a, T> {
    /// All of `data`, in rows of `columns`.
    pub fn new(data: &'a [T], columns: usize) -> Self {
        Self {
            data,
            stride: columns,
            rows: data.len() / columns,
            columns,
        }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn row(&self, row: usize) -> &'a [T] {
        assert!(row < self.rows);
        &self.data[row * self.stride..][..self.columns]
    }

    pub fn part(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        let data = self
            .data
            .get(rows.start * self.stride + columns.start..)
            .unwrap_or_default();
        Self {
            data,
            stride: self.stride,
            rows: rows.len(),
            columns: columns.len(),
        }
    }

    /// Valid for reading any element of the rectangle.
    pub(crate) fn as_ptr(&self) -> *const T {
        self.data.as_ptr()
    }
}

/// Has the only access to the elements of its rectangle, though not to those between its rows.
pub struct ViewMut<'a> {
    first: *mut f32,
    pub(crate) stride: usize,
    rows: usize,
    columns: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: a view stands for an exclusive borrow of f32 values.
unsafe impl Send for ViewMut<'_> {}

impl<'a> ViewMut<'a> {
    pub fn new(data: &'a mut [f32], columns: usize) -> Self {
        Self {
            first: data.as_mut_ptr(),
            stride: columns,
            rows: data.len() / columns,
            columns,
            borrow: PhantomData,
        }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.rows);
        // SAFETY: the row lies within the rectangle, which `self` borrows exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.first.add(row * self.stride), self.columns) }
    }

    pub fn part(&mut self, rows: Range<usize>, columns: Range<usize>) -> ViewMut<'_> {
        self.unborrowed_part(rows, columns)
    }

    /// Cuts the view into tiles of at most `rows` × `columns`, by rows of tiles. Each comes with its first row and column.
    pub fn tiles(self, rows: usize, columns: usize) -> impl Iterator<Item = (usize, usize, Self)> {
        let across = self.columns.div_ceil(columns);
        (0..self.rows.div_ceil(rows) * across).map(move |tile| {
            let row = tile / across * rows;
            let column = tile % across * columns;
            // The tiles do not overlap, and `self` is used up.
            (
                row,
                column,
                self.unborrowed_part(
                    row..self.rows.min(row + rows),
                    column..self.columns.min(column + columns),
                ),
            )
        })
    }

    /// The caller must see to it that nothing else reaches this part while the result lives.
    fn unborrowed_part(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        let first = self.first.wrapping_add(rows.start * self.stride + columns.start);
        Self {
            first,
            stride: self.stride,
            rows: rows.len(),
            columns: columns.len(),
            borrow: PhantomData,
        }
    }

    /// Valid for writing any element of the rectangle.
    pub(crate) fn as_mut_ptr(&mut self) -> *mut f32 {
        self.first
    }
}
