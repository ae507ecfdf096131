//! The choices that a type leaves open for one group of weights, behind one interface for both kinds of type: those that
//! round each weight to a level of its own, and those that take four or eight weights from a codebook.

use ggmill_kernels::{CodebookGrid, Codec, Codes, Grid, Isa, Rounding, Trials};

use crate::gguf::TensorType;

/// The factor by which a super-block's `d` and `dmin` are enlarged, because its groups grow as they absorb errors.
const SUPER_BLOCK_HEADROOM: f32 = 1.1;

/// The grids of one type.
pub(super) struct Grids {
    pub codec: &'static Codec,
    kind: Kind,
}

enum Kind {
    Scalar(Grid),
    Codebook(CodebookGrid),
}

impl Grids {
    /// Returns the grids of `ty`, or `None` if calibration cannot round to it.
    pub fn of(ty: TensorType) -> Option<Self> {
        let encoder = ty.encoder()?;
        let kind = match encoder.grid {
            Some(grid) => Kind::Scalar(grid),
            None => Kind::Codebook(CodebookGrid::new(encoder.codebook?)),
        };
        Some(Self {
            codec: ty.codec(),
            kind,
        })
    }

    /// Whether a beam search is worth its time. A codebook's search is slow, and its scales are few.
    pub fn gains_from_beams(&self) -> bool {
        matches!(self.kind, Kind::Scalar(_))
    }

    /// Returns unpacked super-blocks for `weights`, whose `d` and `dmin` are final. The result is empty for a type that
    /// has no super-blocks.
    ///
    /// Each group's scale and minimum are small multiples of `d` and `dmin`. The groups of a super-block are rounded far
    /// apart in time, so those two are fixed first, by the type's usual encoder with the `importance` of each column.
    pub fn choose_super_blocks(&self, weights: &[f32], importance: &[f32]) -> Vec<Codes> {
        let layout = self.codec.layout;
        if layout.block_len == layout.group_len {
            return Vec::new();
        }
        let mut bytes = vec![0; layout.bytes_for(weights.len())];
        self.codec.encode(Isa::best(), weights, Some(importance), &mut bytes);
        layout.rescale(&mut bytes, SUPER_BLOCK_HEADROOM);
        bytes
            .chunks_exact(layout.block_bytes)
            .map(|block| self.codec.unpack(block))
            .collect()
    }

    /// Rounds group number `group` of `block` on several grids. `block` must be as [`Self::choose_super_blocks`] left it,
    /// or any block if the type has no super-blocks.
    pub fn try_all(&self, block: &Codes, group: usize, rounding: &Rounding, trials: &mut Trials) {
        match &self.kind {
            Kind::Scalar(grid) => grid.try_all(Isa::best(), block, rounding, trials),
            Kind::Codebook(grid) => {
                let usual_scale = block.d.to_f32() * block.scales[group] / SUPER_BLOCK_HEADROOM;
                grid.try_all(Isa::best(), block, usual_scale, rounding, trials);
            }
        }
    }

    /// Stores in `block` the scale and the minimum of one of the trials for group number `group`.
    pub fn adopt(&self, block: &mut Codes, group: usize, scale: f32, minimum: f32) {
        match &self.kind {
            Kind::Scalar(grid) => grid.adopt(block, group, scale, minimum),
            Kind::Codebook(grid) => grid.adopt(block, group, scale),
        }
    }

    /// Packs one finished block.
    pub fn pack(&self, codes: &Codes, bytes: &mut [u8]) {
        match &self.kind {
            Kind::Scalar(_) => self.codec.pack(codes, bytes),
            Kind::Codebook(grid) => grid.pack(codes, bytes),
        }
    }
}
