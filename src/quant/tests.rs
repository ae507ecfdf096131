use proptest::prelude::*;

use super::search::Scalar;
use super::*;
use crate::gguf::Gguf;

/// Rows of 256 that mix ordinary values with zeros, subnormals, ties and the largest values that are allowed.
pub(crate) fn awkward_values(seed: u64, rows: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut values = Vec::new();
    while values.len() < 256 * rows {
        let (kind, scale) = (random.u8(..9), 10f32.powi(random.i32(-44..=3)));
        values.extend((0..16 << random.u8(..5)).map(|_| match kind {
            0 => [0.0, -0.0][random.usize(..2)],
            1 => f32::from_bits(random.u32(..1 << 23)) * [1.0, -1.0][random.usize(..2)],
            2 => random.i32(-16..=16) as f32 / 2.0,
            3 => random.i32(-254..=254) as f32 / 2.0,
            4 => (random.f32() - 0.5) * 131_000.0,
            5 => -scale,
            6 => (random.f32() - 0.5) * scale,
            _ => random.f32() + random.f32() - 1.0,
        }));
    }
    values.truncate(256 * rows);
    values
}

pub(crate) fn encoded(ty: T, values: &[f32], importance: Option<&[f32]>) -> Vec<u8> {
    let mut bytes = vec![0; ty.bytes_for(values.len())];
    encode(Scalar, ty, values, importance, &mut bytes);
    bytes
}

pub(crate) fn decoded(ty: T, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / ty.block_bytes() * ty.block_len()];
    decode(ty, bytes, &mut values);
    values
}

/// The same cases on every run.
pub(crate) fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

#[test]
fn every_readable_type_decodes_as_the_gguf_package_does() {
    let golden = Gguf::open("testdata/golden/blocks.gguf").unwrap();
    for ty in T::KNOWN.iter().copied().filter(|&ty| ty.is_quantized() && is_readable(ty)) {
        let expected = decoded(T::F32, golden.tensor_data(&format!("{ty}.values")).unwrap());
        assert_eq!(decoded(ty, golden.tensor_data(&ty.to_string()).unwrap()), expected, "{ty}");
    }
}

#[test]
fn ternary_weights_pass_through_tq2_0_exactly() {
    let values = Vec::from_iter((0..512).map(|i| (i * i % 7 % 3 - 1) as f32 * 0.375));
    assert_eq!(decoded(T::TQ2_0, &encoded(T::TQ2_0, &values, None)), values);
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn finite_input_gives_finite_blocks(seed: u64) {
        let values = awkward_values(seed, 8);
        // Zeros in an importance matrix are a known cause of NaN.
        let importance = Vec::from_iter((0..256).map(|column| (column / 32 % 3) as f32));
        for (&ty, importance) in WRITABLE.iter().flat_map(|ty| [(ty, None), (ty, Some(&importance[..]))]) {
            let values = Vec::from_iter(values.iter().map(|x| if importance.is_some() { x / 2.0 } else { *x }));
            let bytes = encoded(ty, &values, importance);
            prop_assert_eq!(first_non_finite(ty, &bytes), None, "{}", ty);
            prop_assert!(decoded(ty, &bytes).iter().all(|x| x.is_finite()));
        }
    }

    #[test]
    fn packing_undoes_unpacking(bytes in prop::collection::vec(any::<u8>(), 210)) {
        for &ty in WRITABLE.iter().filter(|ty| ty.is_quantized()) {
            let (mut codes, mut packed) = (Codes::new(ty), vec![0; ty.block_bytes()]);
            codes.unpack(&bytes[..ty.block_bytes()]);
            codes.pack(&mut packed);
            prop_assert_eq!(&packed, &bytes[..ty.block_bytes()], "{}", ty);
        }
    }
}
