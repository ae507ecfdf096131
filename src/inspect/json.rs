//! A model's header in the form of `gguf-dump --json`.

use serde_json::{Map, Value as Json, json};

use super::{Contents, Summary};
use crate::gguf::Value;

/// Arrays have their values only `with_arrays`. Of keys and tensors, only the `wanted` ones appear.
pub(crate) fn to_json(
    contents: &Contents,
    summary: &Summary,
    with_arrays: bool,
    with_tensors: bool,
    wanted: impl Fn(&str) -> bool,
) -> Json {
    let first = contents.first();
    let counts = [
        ("GGUF.version", Value::U32(first.version), 4),
        ("GGUF.tensor_count", Value::U64(first.tensors.len() as u64), 8),
        ("GGUF.kv_count", Value::U64(first.key_offsets.len() as u64), 16),
    ];
    let keys = first
        .metadata
        .iter()
        .zip(&first.key_offsets)
        .map(|((key, value), &offset)| (key, value, offset));
    let mut metadata = Map::new();
    for (index, (key, value, offset)) in counts
        .iter()
        .map(|(key, value, offset)| (*key, value, *offset))
        .chain(keys)
        .enumerate()
    {
        let mut entry = json!({"index": index, "type": value.value_type().name(), "offset": offset});
        if let Value::Array(array) = value {
            entry["array_types"] = json!(Vec::from_iter((!array.is_empty()).then(|| array.element.name())));
            entry["length"] = json!(array.len());
        }
        if wanted(key) {
            if with_arrays || !matches!(value, Value::Array(_)) {
                entry["value"] = json!(value);
            }
            metadata.insert(key.into(), entry);
        }
    }
    let tensors = contents
        .tensors()
        .enumerate()
        .filter(|(_, tensor)| with_tensors && wanted(&tensor.name))
        .map(|(index, tensor)| {
            let entry = json!({
                "index": index, "shape": tensor.shape, "type": tensor.ty.to_string(), "offset": tensor.record_offset,
                "data_offset": tensor.offset, "bytes": tensor.byte_len,
            });
            (tensor.name.clone(), entry)
        });
    let filename = contents.path.to_string_lossy();
    json!({"filename": filename, "endian": "LITTLE", "summary": summary, "metadata": metadata, "tensors": Map::from_iter(tensors)})
}
