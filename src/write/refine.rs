//! Rounds more closely than llama-quantize, for a file that need not have its bytes.

use ggmill_kernels::{Isa, Trials};

use crate::gguf::TensorType;

/// `bytes` are the rows `values`, rounded. Each group gets the grid on which its weighted error is least.
pub(crate) fn refine(ty: TensorType, values: &[f32], importance: &[f32], bytes: &mut [u8]) {
    let Some(grid) = ty.encoder().and_then(|encoder| encoder.grid) else {
        return;
    };
    let codec = ty.codec();
    let mut trials = Trials::default();
    let importance = importance.chunks_exact(ty.block_len()).cycle();
    let blocks = values.chunks_exact(ty.block_len()).zip(importance);
    for ((values, importance), block) in blocks.zip(bytes.chunks_exact_mut(ty.block_bytes())) {
        let mut codes = codec.unpack(block);
        grid.refine(Isa::best(), ty.layout(), values, importance, &mut codes, &mut trials);
        codec.pack(&codes, block);
    }
}

#[cfg(test)]
#[test]
fn no_type_gets_worse_and_the_coarse_ones_get_better() {
    let mut random = fastrand::Rng::with_seed(0);
    let values = Vec::from_iter((0..4096).map(|_| (0..4).map(|_| random.f32() - 0.5).sum::<f32>()));
    let importance = Vec::from_iter((0..512).map(|_| (5.0 * random.f32()).exp()));
    for &ty in TensorType::KNOWN
        .iter()
        .filter(|ty| ty.has_grids() && !ty.is_interleaved())
    {
        let error = |bytes: &[u8]| {
            let mut rounded = vec![0.0; values.len()];
            ty.decode(bytes, &mut rounded);
            let terms = values.iter().zip(rounded).zip(importance.iter().cycle());
            terms
                .map(|((x, rounded), weight)| weight * (x - rounded).powi(2))
                .sum::<f32>()
        };
        let mut bytes = vec![0; ty.bytes_for(values.len())];
        ty.encode(&values, Some(&importance), &mut bytes);
        let before = error(&bytes);
        refine(ty, &values, &importance, &mut bytes);
        let most = if [TensorType::Q3_K, TensorType::IQ4_XS].contains(&ty) {
            0.95
        } else {
            1.0
        };
        assert!(error(&bytes) <= most * before, "{ty}: {} of {before}", error(&bytes));
    }
}
