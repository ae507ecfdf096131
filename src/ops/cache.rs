//! One layer's keys and values, laid out as the right-hand sides of attention's two products.

use half::f16;
use memmap2::MmapMut;

use super::{Pool, Rows};
use crate::arch::CacheType;
use crate::gguf::TensorType;
use ggmill_kernels::{Float, Isa, STRIP, View, ViewMut};

/// Numbers that share a scale in Q8_0.
const BLOCK: usize = 32;
const SCALE_BYTES: usize = size_of::<f16>();

#[derive(Clone, Copy)]
pub(crate) struct CacheShape {
    pub heads: usize,
    pub head_dim: usize,
    /// A position goes in the slot that is its remainder. So a sliding layer needs only a little more than its window.
    pub slots: usize,
    /// Of the keys, and of the values.
    pub types: [CacheType; 2],
}

/// The keys or the values of one head, at a strip of positions. In Q8_0, the scales follow the codes, in the same order.
#[derive(Clone, Copy)]
struct Part {
    ty: CacheType,
    /// Of one position.
    numbers: usize,
    /// Keys are dimension × position, and values are position × dimension.
    is_keys: bool,
}

impl Part {
    fn bytes(self) -> usize {
        STRIP
            * match self.ty {
                CacheType::F16 => self.numbers * size_of::<f16>(),
                CacheType::Q8_0 => self.numbers + self.numbers.div_ceil(BLOCK) * SCALE_BYTES,
            }
    }

    /// Puts one position's `items` where they belong among those of the strip, of which each position has `count`.
    fn place<T>(self, items: impl Iterator<Item = T>, strip: &mut [T], position: usize, count: usize) {
        let (first, step) = if self.is_keys {
            (position, STRIP)
        } else {
            (position * count, 1)
        };
        items
            .enumerate()
            .for_each(|(index, item)| strip[first + index * step] = item);
    }

    /// `encoded` is only room to work in.
    fn store(self, numbers: &[f32], strip: &mut [u8], position: usize, encoded: &mut Vec<u8>) {
        if self.ty == CacheType::F16 {
            encoded.resize(numbers.len() * size_of::<f16>(), 0);
            Float::F16.encode(Isa::best(), numbers, encoded);
            let halves = encoded.as_chunks::<2>().0.iter().copied();
            return self.place(halves, strip.as_chunks_mut().0, position, self.numbers);
        }
        let mut padded = numbers.to_vec();
        padded.resize(numbers.len().next_multiple_of(BLOCK), 0.0);
        encoded.resize(TensorType::Q8_0.bytes_for(padded.len()), 0);
        TensorType::Q8_0.encode(&padded, None, encoded);
        let blocks = encoded.as_chunks::<{ SCALE_BYTES + BLOCK }>().0.iter();
        let (codes, scales) = strip.split_at_mut(STRIP * self.numbers);
        let all_codes = blocks.clone().flat_map(|block| &block[SCALE_BYTES..]);
        self.place(all_codes.copied().take(numbers.len()), codes, position, self.numbers);
        let all_scales = blocks.map(|block| [block[0], block[1]]);
        self.place(
            all_scales,
            scales.as_chunks_mut().0,
            position,
            self.numbers.div_ceil(BLOCK),
        );
    }

    /// `sums += left·strip`. For values, `left` may have fewer columns than a strip has positions.
    fn multiply_add(self, left: View, strip: &[u8], sums: ViewMut) {
        let isa = Isa::best();
        let (rows, width) = (left.columns(), sums.columns());
        if self.ty == CacheType::F16 {
            let numbers = bytemuck::cast_slice(strip);
            return isa.multiply_add_f16(left, View::new(&numbers[..rows * width], width), sums);
        }
        let (codes, halves) = strip.split_at(STRIP * self.numbers);
        let mut scales = Rows::scratch(1, halves.len() / SCALE_BYTES);
        Float::F16.decode(isa, halves, &mut scales);
        let codes = bytemuck::cast_slice(&codes[..rows * width]);
        let mut widened = Rows::scratch(rows, width);
        match self.is_keys {
            true => isa.widen_by_columns(codes, &scales, &mut widened),
            false => isa.widen_by_blocks(codes, &scales, &mut widened),
        }
        isa.multiply_add(left, widened.view(), sums);
    }
}

impl CacheShape {
    /// Values are padded to whole strips.
    pub(super) fn value_width(self) -> usize {
        self.head_dim.next_multiple_of(STRIP)
    }

    /// A strip of positions holds its keys, then its values.
    fn parts(self) -> [Part; 2] {
        [(0, self.head_dim), (1, self.value_width())].map(|(index, numbers)| Part {
            ty: self.types[index],
            numbers,
            is_keys: index == 0,
        })
    }

    fn strip_bytes(self) -> usize {
        self.parts().map(Part::bytes).iter().sum()
    }

    fn strips(self) -> usize {
        self.slots.div_ceil(STRIP)
    }

    /// Within one head's strips.
    fn strip_start(self, position: usize) -> usize {
        position / STRIP % self.strips() * self.strip_bytes()
    }

    pub fn bytes(self) -> u64 {
        [self.heads, self.strips(), self.strip_bytes()]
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

    /// The bytes of the keys and of the values in the strip that begins at `position`.
    fn strip(&self, head: usize, position: usize) -> (&[u8], &[u8]) {
        let shape = self.shape;
        let start = head * shape.strips() * shape.strip_bytes() + shape.strip_start(position);
        self.memory[start..][..shape.strip_bytes()].split_at(shape.parts()[0].bytes())
    }

    /// Adds each query's product with the key at each position of the strip that begins at `position`.
    pub(super) fn add_scores(&self, head: usize, position: usize, queries: View, scores: ViewMut) {
        self.shape.parts()[0].multiply_add(queries, self.strip(head, position).0, scores);
    }

    /// Adds the values of that strip, each times its weight.
    pub(super) fn add_values(&self, head: usize, position: usize, weights: View, sums: ViewMut) {
        self.shape.parts()[1].multiply_add(weights, self.strip(head, position).1, sums);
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
        let store_head = |(head, strips): (usize, &mut [u8])| {
            let mut encoded = Vec::new();
            for (token, position) in tokens.clone().zip(first_position..) {
                let mut start = shape.strip_start(position);
                for (part, rows) in shape.parts().into_iter().zip([keys, values]) {
                    let numbers = &rows.row(token)[head * shape.head_dim..][..shape.head_dim];
                    part.store(
                        numbers,
                        &mut strips[start..][..part.bytes()],
                        position % STRIP,
                        &mut encoded,
                    );
                    start += part.bytes();
                }
            }
        };
        let heads = self
            .memory
            .chunks_exact_mut(shape.strips() * shape.strip_bytes())
            .enumerate();
        if tokens.len() > 1 {
            pool.for_each(heads, store_head)
        } else {
            heads.for_each(store_head)
        }
    }
}
