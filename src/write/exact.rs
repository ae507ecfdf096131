//! Keeps weights that already lie on a grid of their type, which plain rounding may miss.

use ggmill_kernels::Isa;

use super::Planned;
use crate::gguf::TensorType;

const SAMPLED_ROWS: usize = 16;
const SAMPLED_COLUMNS: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OnGrid {
    No,
    /// And plain rounding finds the grid.
    Plainly,
    /// But plain rounding changes them.
    Hidden,
}

/// What [`restore`] did with the blocks that are not all zero.
#[derive(Default)]
pub(super) struct Tally {
    off_grid: usize,
    kept: usize,
    restored: usize,
}

/// `bytes` are `values`, plainly rounded. Blocks that can be exact, and are not, are written again.
pub(super) fn restore(ty: TensorType, values: &[f32], bytes: &mut [u8], tally: &mut Tally) {
    let Some(grid) = ty.encoder().and_then(|encoder| encoder.grid) else {
        return;
    };
    let mut held = vec![0.0; ty.block_len()];
    let mut error = |values: &[f32], block: &[u8]| {
        ty.decode(block, &mut held);
        values
            .iter()
            .zip(&held)
            .map(|(value, held)| (value - held).powi(2))
            .sum::<f32>()
    };
    let mut exact = vec![0; ty.block_bytes()];
    for (values, block) in values
        .chunks_exact(ty.block_len())
        .zip(bytes.chunks_exact_mut(ty.block_bytes()))
    {
        if Isa::best().largest_magnitude(values) == 0.0 {
            continue;
        }
        let Some(codes) = grid.find_exact(values) else {
            tally.off_grid += 1;
            continue;
        };
        ty.codec().pack(&codes, &mut exact);

        let [plain, least] = [&*block, &exact].map(|block| error(values, block));
        if plain <= least {
            tally.kept += 1;
        } else {
            block.copy_from_slice(&exact);
            tally.restored += 1;
        }
    }
}

impl Planned {
    /// Judged by some rows, of which ordinary weights need only the first.
    pub fn on_grid(&self) -> OnGrid {
        let origin = &self.origin;
        let ty = self.ty.plain();
        if !self.is_rounded() || !ty.is_quantized() || !origin.ty.is_readable() || origin.weight_count() == 0 {
            return OnGrid::No;
        }
        let mut tally = Tally::default();
        for row in (0..origin.row_count()).step_by(origin.row_count().div_ceil(SAMPLED_ROWS)) {
            let mut values = origin.values(row..row + 1);
            origin.release(row..row + 1);
            values.truncate(SAMPLED_COLUMNS);
            if ty
                .encoder()
                .is_none_or(|encoder| !values.iter().all(|x| x.abs() < encoder.limit))
            {
                return OnGrid::No;
            }
            let mut bytes = vec![0; ty.bytes_for(values.len())];
            ty.encode(&values, None, &mut bytes);
            restore(ty, &values, &mut bytes, &mut tally);
            if tally.off_grid > 1 + (tally.kept + tally.restored) / 16 {
                return OnGrid::No;
            }
        }
        match tally {
            Tally { restored: 1.., .. } => OnGrid::Hidden,
            Tally { kept: 1.., .. } => OnGrid::Plainly,
            _ => OnGrid::No,
        }
    }
}
