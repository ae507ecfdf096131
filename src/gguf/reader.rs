//! Opens a GGUF file: maps it into memory, parses its header, and gives out views of the tensors' bytes.
//!
//! The file is untrusted. Every count, shape and offset is checked once, here, so later code can index by them.
//! Checking has two steps. [`Gguf::parse`] needs only the header, which is enough to inspect a damaged or partly
//! downloaded file. [`Gguf::check_complete`] then confirms that the data of every tensor is there.

use std::collections::HashSet;
use std::path::Path;

use super::cursor::Cursor;
use super::header::{MAGIC, alignment};
use super::{Metadata, Value};
use crate::common::error::{InFile, Result};
use crate::common::text::describe_start;
use crate::gguf::TensorType;
use crate::sys::bytes::Bytes;

/// The most dimensions that a ggml tensor can have (`GGML_MAX_DIMS`).
const MAX_DIMENSIONS: u32 = 4;
/// The longest tensor name that ggml can hold. Its buffer has 64 bytes, one of which is the terminator.
const MAX_NAME_BYTES: usize = 63;
/// The most weights that a tensor may have, which is low enough that its size in bytes cannot overflow.
const MAX_WEIGHTS: usize = 1 << 48;
/// The tensors' data must end before this offset, so that sums of offsets cannot overflow.
const DATA_LEN_LIMIT: u64 = 1 << 60;
/// The smallest record of a tensor: the name's length (8 bytes), the dimension count (4), the type (4) and the offset
/// (8).
const MIN_TENSOR_RECORD_BYTES: usize = 24;
/// The smallest record of a key: the name's length (8 bytes), the value's type (4) and a value of one byte.
const MIN_KEY_RECORD_BYTES: usize = 13;

/// The name, shape, type and position of one tensor in a [`Gguf`] file.
#[derive(Clone, Debug)]
pub struct TensorInfo {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) ty: TensorType,
    /// The offset in the file of the tensor's record in the header, which error messages quote.
    pub(crate) record_offset: usize,
    /// The offset of the tensor's data from the start of the file.
    pub(crate) offset: u64,
    pub(crate) byte_len: u64,
}

impl TensorInfo {
    /// Returns the tensor's name, such as `blk.0.attn_q.weight`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the dimensions in GGUF's order, with the row length first. That is the reverse of PyTorch's order.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Returns the type in which the weights are stored.
    pub fn tensor_type(&self) -> TensorType {
        self.ty
    }

    /// Returns the size of the data in bytes. If the type is unknown, this is the distance to the next tensor.
    pub fn byte_len(&self) -> u64 {
        self.byte_len
    }

    /// The number of weights in one row.
    pub(crate) fn row_len(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    /// The offset in the file at which the data ends. It is 0 for an empty tensor, which needs no byte of the file.
    fn data_end(&self) -> u64 {
        if self.byte_len == 0 {
            0
        } else {
            self.offset + self.byte_len
        }
    }

    /// Reads and checks one tensor's record. Its offset counts from the start of the data until [`resolve_offsets`] has
    /// run.
    fn read(cursor: &mut Cursor) -> Result<Self, String> {
        let record_offset = cursor.position;
        let name = cursor.name()?;
        if name.len() > MAX_NAME_BYTES {
            return Err(format!(
                "the tensor name at offset {record_offset} is longer than {MAX_NAME_BYTES} bytes"
            ));
        }
        let in_this_tensor = |problem: String| format!("tensor {name} (offset {record_offset}): {problem}");
        let dimensions = cursor.u32()?;
        if dimensions > MAX_DIMENSIONS {
            return Err(in_this_tensor(format!(
                "{dimensions} dimensions, where the limit is {MAX_DIMENSIONS}"
            )));
        }
        let mut shape = Vec::new();
        for _ in 0..dimensions {
            shape.push(cursor.u64()? as usize);
        }
        let ty = TensorType::from_id(cursor.u32()?);
        // Sizes of 0 count as 1 here, so that no partial product of the shape can overflow later.
        let mut weights = 1usize;
        for &size in &shape {
            weights = weights.saturating_mul(size.max(1));
        }
        if weights > MAX_WEIGHTS {
            return Err(in_this_tensor(format!("the shape {shape:?} is impossibly large")));
        }
        let rows = shape.get(1).copied().unwrap_or(1);
        if !rows.is_multiple_of(ty.interleaved_rows()) {
            return Err(in_this_tensor(format!(
                "its rows do not divide into the records of {ty}"
            )));
        }
        let byte_len = ty.bytes_for(shape.iter().product()) as u64;
        Ok(Self {
            name: name.into(),
            shape,
            ty,
            record_offset,
            offset: cursor.u64()?,
            byte_len,
        })
    }
}

/// A memory-mapped GGUF file of version 2 or 3.
pub struct Gguf {
    /// The contents of the whole file.
    pub(crate) bytes: Bytes,
    /// Describes the first tensor whose size does not match its type. The header of such a file can be inspected, but
    /// its tensors cannot be read.
    size_mismatch: Option<String>,
    /// The version of the GGUF format.
    pub(crate) version: u32,
    pub(crate) metadata: Metadata,
    /// The offset in the file of each key's record, in the order of `metadata`.
    pub(crate) key_offsets: Vec<usize>,
    pub(crate) tensors: Vec<TensorInfo>,
}

impl std::fmt::Debug for Gguf {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Gguf")
            .field("version", &self.version)
            .field("tensors", &self.tensors)
            .finish_non_exhaustive()
    }
}

impl Gguf {
    /// Opens a file and checks its structure. No tensor data is read.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::parse_complete(Bytes::map(path)?).in_file(path)
    }

    /// Parses a file, and checks that the data of all its tensors is present.
    pub(crate) fn parse_complete(bytes: Bytes) -> Result<Self, String> {
        let gguf = Self::parse(bytes)?;
        gguf.check_complete()?;
        Ok(gguf)
    }

    /// Returns the file's keys and values.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Returns the tensors, in the order of the file.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.tensors
    }

    /// Returns the stored bytes of the tensor called `name`, if the file has one.
    pub fn tensor_data(&self, name: &str) -> Option<&[u8]> {
        let tensor = self.tensors.iter().find(|tensor| tensor.name == name)?;
        self.bytes
            .get(tensor.offset as usize..)?
            .get(..tensor.byte_len as usize)
    }

    /// Returns a view of one tensor's bytes. The file must have passed [`Self::check_complete`].
    pub(crate) fn data(&self, tensor: &TensorInfo) -> Bytes {
        let start = (tensor.offset as usize).min(self.bytes.len());
        self.bytes.slice(start..start + tensor.byte_len as usize)
    }

    pub(crate) fn file_len(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// Checks that every tensor has the size that its type calls for, and that the file is not truncated.
    pub(crate) fn check_complete(&self) -> Result<(), String> {
        if let Some(size_mismatch) = &self.size_mismatch {
            return Err(size_mismatch.clone());
        }
        let Some(first_truncated) = self.tensors.iter().find(|tensor| tensor.data_end() > self.file_len()) else {
            return Ok(());
        };
        Err(format!(
            "the file is cut short: it has {} of {} bytes, and tensor {} is the first to lack data; download it again",
            self.file_len(),
            self.tensors.iter().map(TensorInfo::data_end).max().unwrap_or(0),
            first_truncated.name
        ))
    }

    /// Reads and checks the header. The tensors' data may be missing.
    pub(crate) fn parse(bytes: Bytes) -> Result<Self, String> {
        let mut cursor = Cursor::new(&bytes);
        let version = read_version(&mut cursor, &bytes)?;
        let tensor_count = cursor.count("tensors", MIN_TENSOR_RECORD_BYTES)?;
        let key_count = cursor.count("keys", MIN_KEY_RECORD_BYTES)?;

        let mut metadata = Metadata::default();
        let mut key_offsets = Vec::new();
        for _ in 0..key_count {
            let key_offset = cursor.position;
            let key = cursor.name()?;
            if key.is_empty() || metadata.get(key).is_some() {
                return Err(format!("the key {key:?} at offset {key_offset} is empty or repeated"));
            }
            let value = Value::read(&mut cursor).map_err(|problem| format!("key {key:.80}: {problem}"))?;
            metadata.set(key, value);
            key_offsets.push(key_offset);
        }

        let mut tensors = Vec::new();
        for _ in 0..tensor_count {
            tensors.push(TensorInfo::read(&mut cursor)?);
        }
        let size_mismatch = resolve_offsets(
            &mut tensors,
            cursor.position as u64,
            alignment(&metadata)?,
            bytes.len() as u64,
        )?;
        // The header has been copied, so its mapped pages need not stay in memory.
        bytes.slice(0..cursor.position).release();
        Ok(Self {
            bytes,
            size_mismatch,
            version,
            metadata,
            key_offsets,
            tensors,
        })
    }
}

/// Reads the magic number and the version. `bytes` is the whole file, whose start is quoted if it is not a GGUF file.
fn read_version(cursor: &mut Cursor, bytes: &[u8]) -> Result<u32, String> {
    if cursor.array() != Ok(*MAGIC) {
        return Err(format!("not a GGUF file: {}", describe_start(bytes)));
    }
    match cursor.u32()? {
        version @ (2 | 3) => Ok(version),
        version if matches!(version.swap_bytes(), 1..=3) => {
            Err("a big-endian GGUF file, which ggmill does not read".into())
        }
        version => Err(format!("GGUF version {version}; ggmill reads versions 2 and 3")),
    }
}

/// Checks that the tensors have distinct names and that their data is contiguous, as llama.cpp requires. It also
/// changes their offsets to count from the start of the file, instead of from the start of the data.
///
/// If a tensor's type is unknown, or does not match the space that the offsets leave for it, that space becomes its
/// `byte_len`. A mismatch is no error here, so that the file can still be inspected. The first one is described in the
/// returned message.
fn resolve_offsets(
    tensors: &mut [TensorInfo],
    header_len: u64,
    alignment: u64,
    file_len: u64,
) -> Result<Option<String>, String> {
    let data_start = header_len.next_multiple_of(alignment);
    let data_len = file_len.saturating_sub(data_start);
    let mut names = HashSet::new();
    let mut size_mismatch = None;
    let mut expected_offset = 0u64;
    for index in 0..tensors.len() {
        let next_offset = tensors.get(index + 1).map(|next| next.offset);
        let tensor = &mut tensors[index];
        if !names.insert(tensor.name.clone()) {
            return Err(format!(
                "tensor {} (offset {}) appears twice",
                tensor.name, tensor.record_offset
            ));
        }
        if tensor.offset != expected_offset {
            return Err(format!(
                "tensor {} (offset {}) puts its data at {} instead of {expected_offset}",
                tensor.name, tensor.record_offset, tensor.offset
            ));
        }

        let space = next_offset.unwrap_or(data_len).saturating_sub(expected_offset);
        // The space of the last tensor proves nothing, since the file may be truncated or have more bytes at its end.
        let fills_its_space = next_offset.is_none() || space == tensor.byte_len.next_multiple_of(alignment);
        if !tensor.ty.is_known() {
            tensor.byte_len = space;
        } else if !fills_its_space || !tensor.ty.fits(tensor.row_len()) {
            if size_mismatch.is_none() {
                size_mismatch = Some(describe_size_mismatch(tensor, space, alignment));
            }
            tensor.byte_len = space;
        }

        let end = expected_offset.saturating_add(tensor.byte_len);
        if end >= DATA_LEN_LIMIT {
            return Err(format!("tensor {} is impossibly large", tensor.name));
        }
        expected_offset = end.next_multiple_of(alignment);
        tensor.offset += data_start;
    }
    Ok(size_mismatch)
}

/// Explains that a tensor's type does not match the `space`, in bytes, that the offsets leave for it. That need not be
/// damage: forks of llama.cpp have given types of their own the same ids as llama.cpp uses for others.
fn describe_size_mismatch(tensor: &TensorInfo, space: u64, alignment: u64) -> String {
    let TensorInfo { name, ty, byte_len, .. } = tensor;
    let problem = if ty.fits(tensor.row_len()) {
        format!("the offsets leave it {space} bytes instead of {byte_len}")
    } else {
        format!("rows of {} do not divide into its blocks", tensor.row_len())
    };
    let weights = tensor.shape.iter().product::<usize>() as u64;
    let hint = match guess_block_layout(weights, space, alignment) {
        Some((block_len, block_bytes)) => format!("; they imply {block_bytes} bytes for each {block_len}"),
        None => String::new(),
    };
    format!(
        "tensor {name} has type {}, which is {ty} with {} bytes for each {} weights, but {problem}{hint}. The file is \
         damaged, or from a fork of llama.cpp that gives this id to another type",
        ty.id(),
        ty.block_bytes(),
        ty.block_len()
    )
}

/// Finds the smallest block with which `weights` weights would fill `space` bytes, apart from the padding to
/// `alignment`. Returns the number of weights in such a block, and its size in bytes.
fn guess_block_layout(weights: u64, space: u64, alignment: u64) -> Option<(u64, u64)> {
    for block_len in [16, 32, 64, 128, 256, 512] {
        let blocks = weights / block_len;
        if blocks == 0 || !weights.is_multiple_of(block_len) {
            continue;
        }
        // Blocks hold f16 scales, so their size is rounded down to an even number.
        let block_bytes = space / blocks / 2 * 2;
        if block_bytes > 0 && space - block_bytes * blocks < alignment {
            return Some((block_len, block_bytes));
        }
    }
    None
}
