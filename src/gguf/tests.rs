use super::*;
use crate::gguf::TensorType as T;

fn sample(change: impl FnOnce(&mut Metadata), second: T) -> Vec<u8> {
    let mut metadata = Metadata::default();
    metadata.set("text", "héllo");
    metadata.set("list", Value::array(ValueType::String, ["a", "bc"]));
    metadata.set("number", -3i16);
    change(&mut metadata);
    let tensors = [
        ("first", &[32, 3][..], T::Q4_0, 54),
        ("second", &[5], second, 20),
        ("third", &[2], T::F16, 4),
    ];
    let mut layout = Layout::new(&metadata, tensors.into_iter()).unwrap();
    layout.header.resize(layout.file_len as usize, 0);
    layout.header
}

fn parse(bytes: &[u8]) -> Result<Gguf, String> {
    Gguf::parse(bytes.to_vec().into()).and_then(|gguf| gguf.check_whole().map(|()| gguf))
}

/// `bytes` with what follows `after` replaced.
fn patched(mut bytes: Vec<u8>, after: &str, new: &[u8]) -> Vec<u8> {
    let at = bytes
        .windows(after.len())
        .position(|window| window == after.as_bytes())
        .unwrap()
        + after.len();
    bytes[at..at + new.len()].copy_from_slice(new);
    bytes
}

#[test]
fn versions_2_and_3_open_at_any_alignment() {
    for (version, alignment) in [(2, 32), (3, 256)] {
        let gguf = parse(&patched(
            sample(|keys| keys.set("general.alignment", alignment as u32), T::F32),
            "GGUF",
            &[version],
        ))
        .unwrap();
        assert_eq!(gguf.metadata.required::<Vec<String>>("list").unwrap(), ["a", "bc"]);
        assert_eq!(gguf.metadata.get("number"), Some(&Value::I16(-3)));
        assert_eq!(
            gguf.tensors[1].offset - gguf.tensors[0].offset,
            54u64.next_multiple_of(alignment)
        );
        assert_eq!(gguf.tensors[0].offset % alignment, 0);
    }
}

#[test]
fn a_tensor_of_an_unknown_type_is_sized_from_the_offsets() {
    assert_eq!(parse(&sample(|_| {}, T::from_id(200))).unwrap().tensors[1].byte_len, 32);
}

#[test]
fn a_file_cut_anywhere_before_its_last_weight_is_refused() {
    let bytes = sample(|_| {}, T::F32);
    for len in 0..bytes.len() {
        assert_eq!(parse(&bytes[..len]).is_ok(), len >= bytes.len() - 28, "cut to {len}");
    }
}

#[test]
fn each_malformed_header_gets_its_own_message() {
    let good = || sample(|keys| keys.set("general.alignment", 32u32), T::F32);
    let huge = (1u64 << 62).to_le_bytes();
    for (bytes, message) in [
        (patched(good(), "GGUF", &[1]), "version 1"),
        (patched(good(), "GGUF", &[0, 0, 0, 3]), "big-endian"),
        (
            patched(good(), "GGUF", &[&[3, 0, 0, 0], &huge[..]].concat()),
            "offset 8 announces",
        ),
        (
            patched(good(), "text", &[&[8, 0, 0, 0], &huge[..]].concat()),
            "offset 48 needs",
        ),
        (patched(good(), "text", &[13]), "unknown value type 13"),
        (patched(good(), "list", &[9, 0, 0, 0, 9]), "array of arrays"),
        (patched(good(), "alignment", &[4, 0, 0, 0, 0]), "power of two"),
        (patched(good(), "alignment", &[4, 0, 0, 0, 3]), "power of two"),
        (patched(good(), "alignment", &[6]), "is the FLOAT32"),
        (patched(good(), "first", &[5]), "5 dimensions"),
        (patched(good(), "first", &[2, 0, 0, 0, 33]), "do not divide"),
        (
            patched(good(), "first", &[&[2, 0, 0, 0], &huge[..]].concat()),
            "impossibly large",
        ),
        (patched(good(), "first", &[2, 0, 0, 0, 64]), "64 bytes instead of 108"),
    ] {
        let error = parse(&bytes).err().unwrap();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn each_type_has_one_layout_and_names_that_exist() {
    for &ty in T::KNOWN {
        assert!(ty.block_bytes() > 0, "{ty} has no layout");
        assert!(!ty.is_readable() || ty.codec().name == ty.to_string(), "{ty}");
        if let Some(encoder) = ty.encoder() {
            assert!(encoder.substitute.parse::<T>().unwrap().encoder().is_some(), "{ty}");
        }
    }
}

#[test]
fn every_readable_type_decodes_as_the_gguf_package_does() {
    let golden = Gguf::open("testdata/golden/blocks.gguf").unwrap();
    let decoded = |ty: T, name: &str| {
        let bytes = golden.tensor_data(name).unwrap();
        let mut values = vec![0.0; bytes.len() / ty.block_bytes() * ty.block_len()];
        ty.decode(bytes, &mut values);
        values
    };
    let types = Vec::from_iter(
        T::KNOWN
            .iter()
            .filter(|ty| ty.is_quantized() && ty.is_readable() && !ty.is_interleaved())
            .filter(|ty| ![T::Q1_0, T::Q2_0].contains(ty)),
    );
    assert!(types.len() >= 23);
    for &ty in types {
        assert_eq!(
            decoded(ty, &ty.to_string()),
            decoded(T::F32, &format!("{ty}.values")),
            "{ty}"
        );
    }
}

/// The gguf package does not decode these.
#[test]
fn the_types_of_one_and_two_bits_go_from_the_lowest_bits_up() {
    let half = half::f16::from_f32(0.5).to_le_bytes();
    let block = [&half[..], &[0b1110_0100], &[0; 14], &[0b1000_0000]].concat();
    for (ty, start, last) in [
        (T::Q1_0, [-0.5, -0.5, 0.5, -0.5], 0.5),
        (T::Q2_0, [-0.5, 0.0, 0.5, 1.0], 0.5),
    ] {
        let mut values = vec![0.0; ty.block_len()];
        ty.decode(&block, &mut values);
        assert_eq!(values[..4], start, "{ty}");
        assert_eq!(values[values.len() - 2..], [-0.5, last], "{ty}");
    }
}
