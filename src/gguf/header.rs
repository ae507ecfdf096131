//! Encodes the header of a new file, and places its tensors.

use super::value::write_string;
use super::{Metadata, Value};
use crate::gguf::TensorType;

pub(super) const MAGIC: &[u8; 4] = b"GGUF";
const VERSION: u32 = 3;
pub(crate) const DEFAULT_ALIGNMENT: u64 = 32;
/// Far above any page size in use. It bounds the padding that a file can ask a writer for.
const MAX_ALIGNMENT: u32 = 1 << 21;

pub(crate) fn alignment(metadata: &Metadata) -> Result<u64, String> {
    match metadata.get("general.alignment") {
        None => Ok(DEFAULT_ALIGNMENT),
        Some(&Value::U32(alignment)) if alignment.is_power_of_two() && alignment <= MAX_ALIGNMENT => {
            Ok(alignment.into())
        }
        Some(other) => Err(format!(
            "general.alignment must be a UINT32 power of two up to {MAX_ALIGNMENT}, but is the {} {other:.40}",
            other.value_type().name()
        )),
    }
}

/// Where everything goes in a file that is yet to be written. What lies between is zeros.
pub(crate) struct Layout {
    pub header: Vec<u8>,
    /// For each tensor, from the start of the file.
    pub offsets: Vec<u64>,
    pub file_len: u64,
}

impl Layout {
    /// Lays out tensors that are given as name, shape, type and byte count.
    pub fn new<'a>(
        metadata: &Metadata,
        tensors: impl ExactSizeIterator<Item = (&'a str, &'a [usize], TensorType, u64)>,
    ) -> Result<Self, String> {
        let alignment = alignment(metadata)?;
        let mut header = MAGIC.to_vec();
        header.extend(VERSION.to_le_bytes());
        header.extend((tensors.len() as u64).to_le_bytes());
        header.extend((metadata.iter().len() as u64).to_le_bytes());
        for (key, value) in metadata.iter() {
            write_string(key.as_bytes(), &mut header);
            value.write(&mut header);
        }

        let mut offsets = Vec::new();
        let mut data_len = 0u64;
        for (name, shape, ty, bytes) in tensors {
            write_string(name.as_bytes(), &mut header);
            header.extend((shape.len() as u32).to_le_bytes());
            header.extend(shape.iter().flat_map(|&size| (size as u64).to_le_bytes()));
            header.extend(ty.id().to_le_bytes());
            header.extend(data_len.to_le_bytes());
            offsets.push(data_len);
            data_len += bytes.next_multiple_of(alignment);
        }

        let data_start = (header.len() as u64).next_multiple_of(alignment);
        offsets.iter_mut().for_each(|offset| *offset += data_start);
        Ok(Self {
            header,
            offsets,
            file_len: data_start + data_len,
        })
    }
}
