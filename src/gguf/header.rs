//! Encodes the header of a new GGUF file, and decides where each tensor's data goes.
//!
//! [`Layout`] needs only the tensors' sizes, so the writer in `write/` can size the file before any tensor is
//! quantized, and then fill it in from several threads. The constants and the rule for alignment are shared with
//! `reader.rs`.

use super::value::write_string;
use super::{Metadata, Value};
use crate::gguf::TensorType;

/// The bytes that every GGUF file starts with.
pub(super) const MAGIC: &[u8; 4] = b"GGUF";
/// The version of the format that ggmill writes.
const VERSION: u32 = 3;
/// The alignment of tensor data, in bytes, in a file that has no `general.alignment`.
pub(crate) const DEFAULT_ALIGNMENT: u64 = 32;
/// The largest alignment that is accepted. It is far above any page size in use, and bounds the padding that a file
/// can make a writer produce.
const MAX_ALIGNMENT: u32 = 1 << 21;

/// Returns the alignment of tensor data, in bytes, that `metadata` asks for.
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

/// The position of everything in a file that is yet to be written. The gaps between the parts are filled with zeros.
pub(crate) struct Layout {
    /// The encoded header, which goes at the start of the file.
    pub header: Vec<u8>,
    /// The offset of each tensor's data from the start of the file.
    pub offsets: Vec<u64>,
    /// The size of the whole file, including the padding after the last tensor.
    pub file_len: u64,
}

impl Layout {
    /// Lays out a file with this metadata and these tensors, each of which is given as
    /// `(name, shape, type, byte length)`.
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
        for (name, shape, ty, byte_len) in tensors {
            write_string(name.as_bytes(), &mut header);
            header.extend((shape.len() as u32).to_le_bytes());
            header.extend(shape.iter().flat_map(|&size| (size as u64).to_le_bytes()));
            header.extend(ty.id().to_le_bytes());
            header.extend(data_len.to_le_bytes());
            offsets.push(data_len);
            data_len += byte_len.next_multiple_of(alignment);
        }

        // The header counts offsets from the start of the data, but the writer needs them from the start of the file.
        let data_start = (header.len() as u64).next_multiple_of(alignment);
        for offset in &mut offsets {
            *offset += data_start;
        }
        Ok(Self {
            header,
            offsets,
            file_len: data_start + data_len,
        })
    }
}
