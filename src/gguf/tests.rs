//! Tests that the GGUF reader accepts what the writer lays out and rejects damaged headers, and that each tensor type
//! decodes to the reference values.

use super::*;

/// Builds a GGUF file with three keys and three tensors of zeros. The second tensor has 20 bytes of type `second_type`.
fn sample_file(edit_metadata: impl FnOnce(&mut Metadata), second_type: TensorType) -> Vec<u8> {
    let mut metadata = Metadata::default();
    metadata.set("text", "héllo");
    metadata.set("list", Value::array(ValueType::String, ["a", "bc"]));
    metadata.set("number", -3i16);
    edit_metadata(&mut metadata);
    let tensors = [
        ("first", &[32, 3][..], TensorType::Q4_0, 54),
        ("second", &[5], second_type, 20),
        ("third", &[2], TensorType::F16, 4),
    ];
    let mut layout = Layout::new(&metadata, tensors.into_iter()).unwrap();
    layout.header.resize(layout.file_len as usize, 0);
    layout.header
}

fn parse(bytes: &[u8]) -> Result<Gguf, String> {
    Gguf::parse_complete(bytes.to_vec().into())
}

/// Overwrites the bytes that follow the first occurrence of `marker`. After a key's name come the value's type and the
/// value, and after a tensor's name come the number of dimensions and the dimensions.
fn patched(mut bytes: Vec<u8>, marker: &str, replacement: &[u8]) -> Vec<u8> {
    let marker_offset = bytes
        .windows(marker.len())
        .position(|window| window == marker.as_bytes());
    let start = marker_offset.unwrap() + marker.len();
    bytes[start..start + replacement.len()].copy_from_slice(replacement);
    bytes
}

#[test]
fn versions_2_and_3_open_at_any_alignment() {
    for (version, alignment) in [(2, 32), (3, 256)] {
        let bytes = sample_file(|keys| keys.set("general.alignment", alignment as u32), TensorType::F32);
        let gguf = parse(&patched(bytes, "GGUF", &[version])).unwrap();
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
    assert_eq!(
        parse(&sample_file(|_| {}, TensorType::from_id(200))).unwrap().tensors[1].byte_len,
        32
    );
}

#[test]
fn a_file_cut_anywhere_before_its_last_weight_is_refused() {
    let bytes = sample_file(|_| {}, TensorType::F32);
    // The last tensor has 4 bytes, which are padded to 32.
    let final_padding = 28;
    for len in 0..bytes.len() {
        assert_eq!(
            parse(&bytes[..len]).is_ok(),
            len >= bytes.len() - final_padding,
            "cut to {len}"
        );
    }
}

#[test]
fn each_malformed_header_gets_its_own_message() {
    let good = || sample_file(|keys| keys.set("general.alignment", 32u32), TensorType::F32);
    let huge = (1u64 << 62).to_le_bytes();
    for (bytes, message) in [
        (patched(good(), "GGUF", &[1]), "version 1"),
        (patched(good(), "GGUF", &[0, 0, 0, 3]), "big-endian"),
        (
            patched(good(), "GGUF", &[&[3, 0, 0, 0], &huge[..]].concat()),
            "damaged: offset 8 announces",
        ),
        (
            patched(good(), "text", &[&[8, 0, 0, 0], &huge[..]].concat()),
            "damaged: offset 48 needs",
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
    for &ty in TensorType::KNOWN {
        assert!(ty.block_bytes() > 0, "{ty} has no layout");
        assert!(!ty.is_readable() || ty.codec().name == ty.to_string(), "{ty}");
        if let Some(encoder) = ty.encoder() {
            assert!(
                encoder.substitute.parse::<TensorType>().unwrap().encoder().is_some(),
                "{ty}"
            );
        }
    }
}

#[test]
fn every_readable_type_decodes_as_the_gguf_package_does() {
    let golden = Gguf::open("testdata/golden/blocks.gguf").unwrap();
    let decoded = |ty: TensorType, name: &str| {
        let bytes = golden.tensor_data(name).unwrap();
        let mut values = vec![0.0; bytes.len() / ty.block_bytes() * ty.block_len()];
        ty.decode(bytes, &mut values);
        values
    };
    let types: Vec<_> = TensorType::KNOWN
        .iter()
        .filter(|ty| ty.is_quantized() && ty.is_readable() && !ty.is_interleaved())
        .filter(|ty| ![TensorType::Q1_0, TensorType::Q2_0].contains(ty))
        .collect();
    assert!(types.len() >= 23);
    for &ty in types {
        assert_eq!(
            decoded(ty, &ty.to_string()),
            decoded(TensorType::F32, &format!("{ty}.values")),
            "{ty}"
        );
    }
}

/// The gguf Python package does not decode Q1_0 and Q2_0, so the expected values are written out here.
#[test]
fn q1_0_and_q2_0_store_their_first_weight_in_the_lowest_bits() {
    let scale = half::f16::from_f32(0.5).to_le_bytes();
    let block = [&scale[..], &[0b1110_0100], &[0; 14], &[0b1000_0000]].concat();
    for (ty, first_four, last) in [
        (TensorType::Q1_0, [-0.5, -0.5, 0.5, -0.5], 0.5),
        (TensorType::Q2_0, [-0.5, 0.0, 0.5, 1.0], 0.5),
    ] {
        let mut values = vec![0.0; ty.block_len()];
        ty.decode(&block, &mut values);
        assert_eq!(values[..4], first_four, "{ty}");
        assert_eq!(values[values.len() - 2..], [-0.5, last], "{ty}");
    }
}
