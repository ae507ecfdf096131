//! Weights times activations: rounds each input once, then cuts all products of a step into one burst of tiles.

use std::ops::Range;

use std::sync::Arc;

use super::{Packed, Pool, Rows, numa};
use crate::sys::bytes::Bytes;
use ggmill_kernels::{ActivationFormat, Codec, Isa, QuantizedGroup, STRIP, TOKEN_TILE, ViewMut};

/// Floats in one group of quantized activations, which borrow the buffers of [`Rows`].
const GROUP_FLOATS: usize = size_of::<QuantizedGroup>() / size_of::<f32>();
/// A tile has at least this many multiplications, so that handing it out costs little.
const MIN_TILE_WORK: usize = 1 << 15;

/// A matrix of weights, where it lies in its file, and its bias.
#[derive(Clone)]
pub(crate) struct Linear {
    /// The tensor that it is part of, and its first row there.
    pub name: String,
    pub first_row: usize,
    pub codec: &'static Codec,
    pub columns: usize,
    pub bytes: Bytes,
    pub bias: Option<Vec<f32>>,
    /// For each adapter, two narrow matrices of floats: the input goes through both in turn, and joins the result.
    pub loras: Vec<[Linear; 2]>,
    /// A copy that is faster for very many tokens, but less exact. It is used if it is there.
    pub packed: Option<Arc<Packed>>,
}

impl Linear {
    pub fn rows(&self) -> usize {
        self.bytes.len() / self.row_bytes()
    }

    pub fn row_bytes(&self) -> usize {
        self.codec.layout.bytes_for(self.columns)
    }

    pub fn apply(&self, pool: &Pool, input: &Rows) -> Rows {
        multiply(pool, &[Product::plain(self, input)]).remove(0)
    }

    /// Several matrices on one input, which is rounded only once.
    pub fn apply_all<const N: usize>(matrices: &[Self; N], pool: &Pool, input: &Rows) -> [Rows; N] {
        let mut results =
            multiply(pool, &matrices.each_ref().map(|weights| Product::plain(weights, input))).into_iter();
        [(); N].map(|()| results.next().expect("each product has a result"))
    }
}

/// What turns a gate's and an up matrix's results into one.
#[derive(Clone, Copy)]
pub(crate) struct Gate {
    /// See [`Isa::gate`].
    pub curve: [f32; 2],
    pub clamp: Option<f32>,
    /// Added to the up matrix's result, after the clamp.
    pub offset: f32,
}

impl Gate {
    pub const SILU: [f32; 2] = [1.0, 0.0];

    pub fn combine(self, gate: &mut [f32], up: &mut [f32]) {
        if let Some(limit) = self.clamp {
            for z in gate.iter_mut() {
                *z = z.min(limit);
            }
            for z in up.iter_mut() {
                *z = z.clamp(-limit, limit) + self.offset;
            }
        } else if self.offset != 0.0 {
            for z in up.iter_mut() {
                *z += self.offset;
            }
        }
        Isa::best().gate(self.curve, gate, up);
    }
}

pub(crate) struct Product<'a> {
    pub input: &'a Rows,
    pub weights: &'a Linear,
    /// If given, `weights` is a gate, and this is the matrix that it lets through.
    pub gated: Option<(Gate, &'a Linear)>,
}

impl<'a> Product<'a> {
    pub fn plain(weights: &'a Linear, input: &'a Rows) -> Self {
        Self {
            input,
            weights,
            gated: None,
        }
    }
}

/// An input in 8 bits: one tile of tokens after another.
struct Rounded<'a> {
    input: &'a Rows,
    format: ActivationFormat,
    groups: Rows,
}

impl Rounded<'_> {
    fn serves(&self, input: &Rows, format: ActivationFormat) -> bool {
        std::ptr::eq(self.input, input) && self.format == format
    }
}

fn round_inputs<'a>(pool: &Pool, products: &[Product<'a>]) -> Vec<Rounded<'a>> {
    let mut all: Vec<Rounded> = Vec::new();
    for &Product { input, weights, gated } in products {
        let matrices = [weights]
            .into_iter()
            .chain(gated.map(|(_, up)| up))
            .filter(|matrix| matrix.packed.is_none());
        for format in matrices.filter_map(|matrix| matrix.codec.activations()) {
            if !all.iter().any(|rounded| rounded.serves(input, format)) {
                all.push(Rounded {
                    input,
                    format,
                    groups: Rows::scratch(input.len() / 32, GROUP_FLOATS),
                });
            }
        }
    }

    let mut parts = Vec::new();
    for Rounded { input, format, groups } in &mut all {
        let (width, groups): (_, &mut [QuantizedGroup]) = (input.width(), bytemuck::cast_slice_mut(groups));
        for (tile, groups) in groups.chunks_mut(TOKEN_TILE * width / 32).enumerate() {
            let tokens = tile * TOKEN_TILE..input.count().min((tile + 1) * TOKEN_TILE);
            let columns = (MIN_TILE_WORK / tokens.len()).next_multiple_of(256);
            for (part, groups) in groups.chunks_mut(tokens.len() * columns / 32).enumerate() {
                parts.push((
                    *format,
                    input
                        .view()
                        .part(tokens.clone(), part * columns..width.min((part + 1) * columns)),
                    groups,
                ));
            }
        }
    }
    pool.for_each(parts, |(format, values, groups)| {
        Isa::best().quantize_activations(format, values, groups)
    });
    all
}

/// A matrix with its input in the form that its type needs.
struct Operands<'a> {
    weights: &'a Linear,
    input: &'a Rows,
    groups: Option<&'a [QuantizedGroup]>,
    /// The input after the first matrix of each detour.
    narrowed: Vec<Rows>,
    is_batch_invariant: bool,
}

impl<'a> Operands<'a> {
    fn new(pool: &Pool, weights: &'a Linear, input: &'a Rows, all: &'a [Rounded]) -> Self {
        assert_eq!(input.width(), weights.columns);
        let rounded = weights
            .codec
            .activations()
            .and_then(|format| all.iter().find(|rounded| rounded.serves(input, format)));
        Self {
            weights,
            input,
            groups: rounded.map(|rounded| bytemuck::cast_slice(&rounded.groups)),
            narrowed: weights
                .loras
                .iter()
                .map(|[first, _]| first.apply(pool, input))
                .collect(),
            is_batch_invariant: pool.is_batch_invariant,
        }
    }

    /// `tokens` starts at a multiple of the token tile.
    fn fill(&self, tokens: Range<usize>, first_row: usize, out: &mut ViewMut) {
        let isa = Isa::best();
        let Linear {
            codec,
            columns,
            bytes,
            bias,
            ..
        } = self.weights;
        let rows = out.columns();
        let row_bytes = self.weights.row_bytes();
        let bytes = &bytes[first_row * row_bytes..][..rows * row_bytes];
        let mut whole = out.part(0..tokens.len(), 0..rows);
        if let Some(packed) = &self.weights.packed {
            (0..tokens.len()).for_each(|token| whole.row(token).fill(0.0));
            packed.multiply_add(self.input.view().part(tokens.clone(), 0..*columns), whole);
        } else if let Some(float) = codec.as_float() {
            let input = self.input.view().part(tokens.clone(), 0..*columns);
            match self.is_batch_invariant {
                true => isa.dot_floats(float, bytes, input, whole),
                false => isa.multiply_floats(float, bytes, input, whole),
            }
        } else {
            let groups = self.groups.expect("the input was rounded for every block format");
            let groups =
                groups[tokens.start * columns / 32..tokens.end * columns / 32].chunks(TOKEN_TILE * columns / 32);
            for (groups, (_, _, tile)) in groups.zip(whole.tiles(TOKEN_TILE, rows)) {
                codec.multiply(isa, bytes, groups, tile);
            }
        }
        for ([_, weights], input) in self.weights.loras.iter().zip(&self.narrowed) {
            let mut changes = Rows::scratch(tokens.len(), rows);
            let second = Operands {
                weights,
                input,
                groups: None,
                narrowed: Vec::new(),
                ..*self
            };
            second.fill(tokens.clone(), first_row, &mut changes.view_mut());
            for (token, changes) in changes.rows().enumerate() {
                out.row(token)
                    .iter_mut()
                    .zip(changes)
                    .for_each(|(x, change)| *x += change);
            }
        }
        if let Some(bias) = bias {
            for token in 0..tokens.len() {
                out.row(token)
                    .iter_mut()
                    .zip(&bias[first_row..])
                    .for_each(|(x, bias)| *x += bias);
            }
        }
    }
}

/// The result of each product, with a row for each token.
pub(crate) fn multiply(pool: &Pool, products: &[Product]) -> Vec<Rows> {
    let rounded = round_inputs(pool, products);
    let operands = products.iter().map(|&Product { input, weights, gated }| {
        (
            Operands::new(pool, weights, input, &rounded),
            gated.map(|(gate, up)| (gate, Operands::new(pool, up, input, &rounded))),
        )
    });
    let operands: Vec<_> = operands.collect();
    let mut results: Vec<_> = products
        .iter()
        .map(|product| Rows::scratch(product.input.count(), product.weights.rows()))
        .collect();

    let mut teams = (0..pool.nodes).map(|_| Vec::new()).collect::<Vec<_>>();
    for (operands, result) in operands.iter().zip(&mut results) {
        // Laying out float weights costs more than unpacking quantized ones, so it is spread over more tokens.
        let is_packed = operands.0.weights.packed.is_some();
        let tokens = if is_packed || operands.0.groups.is_some() {
            TOKEN_TILE
        } else {
            2 * TOKEN_TILE
        };
        let rows = (MIN_TILE_WORK / operands.0.input.len().max(1))
            .max(1)
            .next_multiple_of(STRIP);
        let all_rows = result.width();
        // A tile packs its own tokens, so it takes them through all rows.
        let rows = if is_packed { all_rows } else { rows };
        for tile in result.view_mut().tiles(tokens, rows) {
            let owner = (1..pool.nodes).find(|&node| numa::share(node, pool.nodes, all_rows).contains(&tile.1));
            teams[owner.unwrap_or(0)].push((operands, tile));
        }
    }
    pool.for_each_in_teams(teams, |((main, gated), (first_token, first_row, mut out))| {
        let tokens = first_token..first_token + out.rows();
        main.fill(tokens.clone(), first_row, &mut out);
        if let Some((gate, up)) = gated {
            let mut passed = Rows::scratch(out.rows(), out.columns());
            up.fill(tokens, first_row, &mut passed.view_mut());
            passed
                .rows_mut()
                .enumerate()
                .for_each(|(token, passed)| gate.combine(out.row(token), passed));
        }
    });
    results
}
