//! What an adapter changes in one matrix. It is worked out as rows are read, so no merged copy is ever held.

use std::borrow::Cow;
use std::ops::Range;

use ggmill_kernels::{Isa, STRIP, View, ViewMut};

use super::Tensor;

#[derive(Clone)]
pub(crate) struct Patch {
    /// The matrix's rows within its tensor.
    pub rows: Range<usize>,
    pub change: Change,
    /// The weights move this share of the way to what the change makes of them.
    pub strength: f32,
}

#[derive(Clone)]
pub(crate) enum Change {
    /// LoRA.
    Add(LowRank),
    /// DoRA: the same, and then each row is given this length.
    AddAndSetLengths(LowRank, Vec<f32>),
    /// DoRA on an embedding: the same, and then each column is multiplied by this.
    AddAndScaleColumns(LowRank, Vec<f32>),
    Replace(Tensor),
    /// Marks a tensor that an adapter has exchanged for one with another number of rows.
    Resize,
    /// The rows with these numbers become the tensor's rows.
    ReplaceRows(Vec<usize>, Tensor),
}

/// `scale·left·right`
#[derive(Clone)]
pub(crate) struct LowRank {
    /// A row for each of the matrix's, as long as the rank. PEFT's B.
    left: Tensor,
    /// Several products may take turns in the columns of `left`: this one's number, and how many there are.
    turn: [usize; 2],
    /// As many rows as the rank, as long as the matrix's. PEFT's A.
    pub right: Tensor,
    pub scale: f32,
}

impl LowRank {
    pub(super) fn new(left: Tensor, right: Tensor, scale: f32) -> Self {
        Self {
            left,
            turn: [0, 1],
            right,
            scale,
        }
    }

    /// One expert's product, from PEFT's two matrices for all `count` of them.
    pub(super) fn of_expert(left: Tensor, right: &Tensor, scale: f32, [expert, count]: [usize; 2]) -> Self {
        let rank = right.row_count() / count;
        Self {
            left,
            turn: [expert, count],
            right: right.part(expert * rank..(expert + 1) * rank),
            scale,
        }
    }

    pub fn rank(&self) -> usize {
        self.left.row_len() / self.turn[1]
    }

    /// Rows of the left factor, times `factor`.
    pub fn left(&self, rows: Range<usize>, factor: f32) -> Vec<f32> {
        let [first, step] = self.turn;
        self.left
            .values(rows)
            .into_iter()
            .skip(first)
            .step_by(step)
            .map(|x| factor * x)
            .collect()
    }

    /// Adds `factor` times these rows of the product to `values`.
    pub(super) fn add(&self, rows: Range<usize>, factor: f32, values: &mut [f32]) {
        let columns = self.right.row_len();
        let left = self.left(rows.clone(), self.scale * factor);
        let right = self
            .right
            .as_floats()
            .map_or_else(|| Cow::Owned(self.right.values(0..self.rank())), Cow::Borrowed);

        let in_strips = columns / STRIP * STRIP;
        let left = View::new(&left, self.rank());
        let right = View::new(&right, columns);
        let mut sums = ViewMut::new(values, columns);
        Isa::best().multiply_add(
            left,
            right.part(0..self.rank(), 0..in_strips),
            sums.part(0..rows.len(), 0..in_strips),
        );
        for row in 0..if in_strips < columns { rows.len() } else { 0 } {
            for (k, share) in left.row(row).iter().enumerate() {
                sums.row(row)[in_strips..]
                    .iter_mut()
                    .zip(&right.row(k)[in_strips..])
                    .for_each(|(sum, x)| *sum += share * x);
            }
        }
    }
}

impl Patch {
    /// Those of the tensor's `rows` that it changes.
    pub fn shared_with(&self, rows: &Range<usize>) -> Range<usize> {
        rows.start.max(self.rows.start)..rows.end.min(self.rows.end)
    }
    /// `values` hold the tensor's `rows`, of which some, all or none may be the patch's.
    pub(super) fn apply(&self, rows: Range<usize>, values: &mut [f32]) {
        let shared = self.shared_with(&rows);
        if shared.is_empty() {
            return;
        }
        let columns = values.len() / rows.len();
        let values = &mut values[(shared.start - rows.start) * columns..][..shared.len() * columns];
        let own = shared.start - self.rows.start..shared.end - self.rows.start;
        match &self.change {
            Change::Add(update) => update.add(own, self.strength, values),
            change if self.strength == 1.0 => change.make(own, columns, values),
            change => {
                let mut changed = values.to_vec();
                change.make(own, columns, &mut changed);
                values
                    .iter_mut()
                    .zip(changed)
                    .for_each(|(x, changed)| *x += self.strength * (changed - *x));
            }
        }
    }

    /// Lets the memory behind the adapter's weights go.
    pub(super) fn release(&self) {
        let tensors = match &self.change {
            Change::Add(update) | Change::AddAndSetLengths(update, _) | Change::AddAndScaleColumns(update, _) => {
                [&update.left, &update.right]
            }
            Change::Replace(tensor) | Change::ReplaceRows(_, tensor) => [tensor; 2],
            Change::Resize => return,
        };
        tensors.iter().for_each(|tensor| tensor.release(0..tensor.row_count()));
    }
}

impl Change {
    /// The tensor that has a column for each of the matrix's.
    pub(super) fn columns_mut(&mut self) -> Option<&mut Tensor> {
        match self {
            Self::Add(update) | Self::AddAndSetLengths(update, _) | Self::AddAndScaleColumns(update, _) => {
                Some(&mut update.right)
            }
            Self::Replace(tensor) | Self::ReplaceRows(_, tensor) => Some(tensor),
            Self::Resize => None,
        }
    }

    /// Whether it is for a matrix of these columns and rows.
    pub(super) fn fits(&self, [columns, rows]: [usize; 2]) -> bool {
        let fits = |update: &LowRank| {
            let LowRank { left, right, .. } = update;
            [right.row_len(), left.row_count(), right.row_count()] == [columns, rows, update.rank()]
                && update.rank() > 0
        };
        match self {
            Self::Add(update) => fits(update),
            Self::AddAndSetLengths(update, lengths) => fits(update) && lengths.len() == rows,
            Self::AddAndScaleColumns(update, gains) => fits(update) && gains.len() == columns,
            Self::Replace(tensor) => [tensor.row_len(), tensor.row_count()] == [columns, rows],
            Self::Resize => true,
            Self::ReplaceRows(numbers, tensor) => {
                [tensor.row_len(), tensor.row_count()] == [columns, numbers.len()]
                    && numbers.iter().all(|&row| row < rows)
            }
        }
    }
    fn make(&self, rows: Range<usize>, columns: usize, values: &mut [f32]) {
        match self {
            Self::Add(update) => update.add(rows, 1.0, values),
            Self::AddAndSetLengths(update, lengths) => {
                update.add(rows.clone(), 1.0, values);
                for (row, length) in values.chunks_exact_mut(columns).zip(&lengths[rows]) {
                    // A row of zeros has no direction to keep.
                    let gain = length / Isa::best().dot(row, row).sqrt().max(1e-30);
                    row.iter_mut().for_each(|x| *x *= gain);
                }
            }
            Self::AddAndScaleColumns(update, gains) => {
                update.add(rows, 1.0, values);
                for row in values.chunks_exact_mut(columns) {
                    row.iter_mut().zip(gains).for_each(|(x, gain)| *x *= gain);
                }
            }
            Self::Replace(tensor) => tensor.decode_rows(rows, values),
            Self::Resize => {}
            Self::ReplaceRows(numbers, tensor) => {
                for (index, number) in numbers.iter().enumerate().filter(|(_, number)| rows.contains(number)) {
                    tensor.decode_rows(
                        index..index + 1,
                        &mut values[(number - rows.start) * columns..][..columns],
                    );
                }
            }
        }
    }
}
