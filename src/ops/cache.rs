//! One layer's keys and values, in F16, laid out as the right-hand sides of attention's two products.

use half::f16;
use memmap2::MmapMut;

use super::{Pool, Rows};
use ggmill_kernels::{Float, Isa, STRIP, View};

#[derive(Clone, Copy)]
pub(crate) struct CacheShape {
    pub heads: usize,
    pub head_dim: usize,
    /// A position goes in the slot that is its remainder. So a sliding layer needs only a little more than its window.
    pub slots: usize,
}

impl CacheShape {
    /// Values are padded to whole strips.
    pub(super) fn value_width(self) -> usize {
        self.head_dim.next_multiple_of(STRIP)
    }

    /// A strip of positions holds its keys (dimension × position), then its values (position × dimension).
    fn strip_len(self) -> usize {
        STRIP * (self.head_dim + self.value_width())
    }

    fn strips(self) -> usize {
        self.slots.div_ceil(STRIP)
    }

    pub fn bytes(self) -> u64 {
        [self.heads, self.strips(), self.strip_len(), size_of::<f16>()]
            .iter()
            .fold(1u64, |product, &size| product.saturating_mul(size as u64))
    }
}

pub(crate) struct LayerCache {
    pub(super) shape: CacheShape,
    /// An anonymous mapping is aligned, and takes memory only as the context fills.
    memory: MmapMut,
}

impl LayerCache {
    pub fn new(shape: CacheShape) -> std::io::Result<Self> {
        Ok(Self {
            shape,
            memory: MmapMut::map_anon(shape.bytes() as usize)?,
        })
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.memory
    }

    /// The keys and the values of the strip that begins at `position`.
    pub(super) fn strip(&self, head: usize, position: usize) -> (View<'_, f16>, View<'_, f16>) {
        let shape = self.shape;
        let all = bytemuck::cast_slice::<u8, f16>(&self.memory);
        let strip = &all[(head * shape.strips() + position / STRIP % shape.strips()) * shape.strip_len()..]
            [..shape.strip_len()];
        let (keys, values) = strip.split_at(STRIP * shape.head_dim);
        (View::new(keys, STRIP), View::new(values, shape.value_width()))
    }

    /// Stores the rows `tokens` of `keys` and `values` from `first_position` on.
    pub fn store(
        &mut self,
        pool: &Pool,
        first_position: usize,
        tokens: std::ops::Range<usize>,
        keys: &Rows,
        values: &Rows,
    ) {
        let shape = self.shape;
        let all = self.memory.as_chunks_mut::<2>().0;
        let store_head = |(head, strips): (usize, &mut [[u8; 2]])| {
            let narrow = |rows: &Rows, token: usize, to: &mut [[u8; 2]]| {
                let from = &rows.row(token)[head * shape.head_dim..][..shape.head_dim];
                Float::F16.encode(Isa::best(), from, to[..shape.head_dim].as_flattened_mut());
            };
            let mut key = vec![[0; 2]; shape.head_dim];
            for (token, position) in tokens.clone().zip(first_position..) {
                let strip = &mut strips[position / STRIP % shape.strips() * shape.strip_len()..];
                narrow(keys, token, &mut key);
                for (dimension, &number) in key.iter().enumerate() {
                    strip[dimension * STRIP + position % STRIP] = number;
                }
                narrow(
                    values,
                    token,
                    &mut strip[STRIP * shape.head_dim + position % STRIP * shape.value_width()..],
                );
            }
        };
        let heads = all.chunks_exact_mut(shape.strips() * shape.strip_len()).enumerate();
        if tokens.len() > 1 {
            pool.for_each(heads, store_head)
        } else {
            heads.for_each(store_head)
        }
    }
}
