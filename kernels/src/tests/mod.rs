//! The crate's unit tests, and the helpers that they share.
//!
//! They compare every kernel with scalar code, on every instruction set that this CPU supports. One test in `tiles.rs`
//! prints the sets that it does not support. All random cases are seeded.

mod codebook_grid;
mod formats;
mod tiles;

use fastrand::Rng;

use crate::{Codec, Isa, codec};

/// Returns the codec of every tensor type.
fn codecs() -> impl Iterator<Item = &'static Codec> {
    (0..256).filter_map(codec)
}

/// Returns the codec of the type with this name.
fn named(name: &str) -> &'static Codec {
    codecs().find(|codec| codec.name == name).unwrap()
}

/// Runs `case` with each of `count` seeds. The output of a failed test ends with the seed that failed.
fn for_seeds(count: u64, case: impl Fn(&mut Rng)) {
    for seed in 0..count {
        println!("seed {seed}");
        case(&mut Rng::with_seed(seed));
    }
}

/// Returns `len` values that are spread evenly from −1 to 1.
fn noise(random: &mut Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| random.f32() * 2.0 - 1.0).collect()
}

/// Encodes `values` with the scalar code, which is the reference.
fn encoded(codec: &Codec, values: &[f32], importance: Option<&[f32]>) -> Vec<u8> {
    let mut bytes = vec![0; codec.layout.bytes_for(values.len())];
    codec.encode(Isa::PORTABLE, values, importance, &mut bytes);
    bytes
}

/// Decodes `bytes` with the scalar code, which is the reference.
fn decoded(codec: &Codec, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / codec.layout.block_bytes * codec.layout.block_len];
    codec.decode(Isa::PORTABLE, bytes, &mut values);
    values
}

#[test]
fn the_best_instruction_set_is_the_one_chosen() {
    #[cfg(target_arch = "x86_64")]
    let expected = match (is_x86_feature_detected!("avx512bw"), is_x86_feature_detected!("avx2")) {
        (true, _) if is_x86_feature_detected!("avx512vnni") => "vnni",
        (true, _) => "avx512",
        (_, true) if is_x86_feature_detected!("avxvnni") => "avxvnni",
        (_, true) => "avx2",
        _ => "portable",
    };
    // `make test-arm` says what each emulated CPU must get.
    #[cfg(not(target_arch = "x86_64"))]
    let expected =
        &std::env::var("GGMILL_EXPECTED_ISA").unwrap_or_else(|_| Isa::available().last().unwrap().name().into());
    assert_eq!(Isa::best().name(), expected);
}
