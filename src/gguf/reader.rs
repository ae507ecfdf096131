//! Opens a GGUF file: validates it once, then lends views of the mapping.

use std::collections::HashSet;
use std::path::Path;

use super::cursor::Cursor;
use super::header::{MAGIC, alignment};
use super::{Metadata, Value};
use crate::common::error::{InFile, Result};
use crate::gguf::TensorType;
use crate::sys::bytes::Bytes;

const MAX_DIMENSIONS: u32 = 4;
const MAX_NAME_BYTES: usize = 63;

/// One tensor of a [`Gguf`].
#[derive(Clone, Debug)]
pub struct TensorInfo {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) ty: TensorType,
    /// Where the tensor's record starts in the header.
    pub(crate) record_offset: usize,
    /// Where the data starts, from the start of the file.
    pub(crate) offset: u64,
    pub(crate) byte_len: u64,
}

impl TensorInfo {
    /// Such as `blk.0.attn_q.weight`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The dimensions, row length first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// How the weights are stored.
    pub fn tensor_type(&self) -> TensorType {
        self.ty
    }

    /// The size of the data. For an unknown type, the distance to the next tensor.
    pub fn byte_len(&self) -> u64 {
        self.byte_len
    }

    pub(crate) fn row_len(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    fn read(cursor: &mut Cursor) -> Result<Self, String> {
        let record_offset = cursor.position;
        let name = cursor.name()?;
        if name.len() > MAX_NAME_BYTES {
            return Err(format!(
                "the tensor name at offset {record_offset} is longer than {MAX_NAME_BYTES} bytes"
            ));
        }
        let fault = |problem: String| format!("tensor {name} (offset {record_offset}): {problem}");
        let dimensions = cursor.u32()?;
        if dimensions > MAX_DIMENSIONS {
            return Err(fault(format!(
                "{dimensions} dimensions, where the limit is {MAX_DIMENSIONS}"
            )));
        }
        let shape = (0..dimensions)
            .map(|_| cursor.u64().map(|size| size as usize))
            .collect::<Result<Vec<_>, _>>()?;
        let ty = TensorType::from_id(cursor.u32()?);
        // Sizes of 0 count as 1 here, so that no partial product of the shape can overflow later.
        let weights = shape
            .iter()
            .try_fold(1usize, |product, &size| product.checked_mul(size.max(1)));
        if weights.is_none_or(|weights| weights > 1 << 48) {
            return Err(fault(format!("the shape {shape:?} is impossibly large")));
        }
        if !shape.get(1).unwrap_or(&1).is_multiple_of(ty.interleaved_rows()) {
            return Err(fault(format!("its rows do not divide into the records of {ty}")));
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
    pub(crate) bytes: Bytes,
    /// Why the tensors cannot be read as their types say, though the header is sound.
    misfit: Option<String>,
    pub(crate) version: u32,
    pub(crate) metadata: Metadata,
    /// Where each key's record starts.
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
        Self::whole(Bytes::map(path)?).in_file(path)
    }

    pub(crate) fn whole(bytes: Bytes) -> Result<Self, String> {
        let gguf = Self::parse(bytes)?;
        gguf.check_whole().map(|()| gguf)
    }

    /// The keys and values.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The tensors, in the order of the file.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.tensors
    }

    /// The stored bytes of the tensor called `name`.
    pub fn tensor_data(&self, name: &str) -> Option<&[u8]> {
        let tensor = self.tensors.iter().find(|tensor| tensor.name == name)?;
        self.bytes
            .get(tensor.offset as usize..)?
            .get(..tensor.byte_len as usize)
    }

    /// A view of one tensor of a file that is whole.
    pub(crate) fn data(&self, tensor: &TensorInfo) -> Bytes {
        let start = (tensor.offset as usize).min(self.bytes.len());
        self.bytes.slice(start..start + tensor.byte_len as usize)
    }

    pub(crate) fn file_len(&self) -> u64 {
        self.bytes.len() as u64
    }

    pub(crate) fn check_whole(&self) -> Result<(), String> {
        if let Some(misfit) = &self.misfit {
            return Err(misfit.clone());
        }
        let end = |tensor: &TensorInfo| {
            if tensor.byte_len == 0 {
                0
            } else {
                tensor.offset + tensor.byte_len
            }
        };
        let Some(first_cut) = self.tensors.iter().find(|tensor| end(tensor) > self.file_len()) else {
            return Ok(());
        };
        Err(format!(
            "the file is cut short: it has {} of {} bytes, and tensor {} is the first to lack data; download it again",
            self.file_len(),
            self.tensors.iter().map(end).max().unwrap_or(0),
            first_cut.name
        ))
    }

    /// Reads and checks the header. The tensors' data may be missing.
    pub(crate) fn parse(bytes: Bytes) -> Result<Self, String> {
        let mut cursor = Cursor::new(&bytes);
        let version = read_version(&mut cursor, &bytes)?;
        let tensor_count = cursor.count("tensors", 24)?;
        let key_count = cursor.count("keys", 13)?;

        let mut metadata = Metadata::default();
        let mut key_offsets = Vec::new();
        for _ in 0..key_count {
            let at = cursor.position;
            let key = cursor.name()?;
            if key.is_empty() || metadata.get(key).is_some() {
                return Err(format!("the key {key:?} at offset {at} is empty or repeated"));
            }
            metadata.set(
                key,
                Value::read(&mut cursor).map_err(|problem| format!("key {key:.80}: {problem}"))?,
            );
            key_offsets.push(at);
        }

        let mut tensors = Vec::new();
        for _ in 0..tensor_count {
            tensors.push(TensorInfo::read(&mut cursor)?);
        }
        let misfit = place(
            &mut tensors,
            cursor.position as u64,
            alignment(&metadata)?,
            bytes.len() as u64,
        )?;
        bytes.slice(0..cursor.position).release();
        Ok(Self {
            bytes,
            misfit,
            version,
            metadata,
            key_offsets,
            tensors,
        })
    }
}

fn read_version(cursor: &mut Cursor, bytes: &[u8]) -> Result<u32, String> {
    if &cursor.array().unwrap_or_default() != MAGIC {
        return Err(format!(
            "not a GGUF file: {}",
            crate::common::text::describe_start(bytes)
        ));
    }
    match cursor.u32()? {
        version @ (2 | 3) => Ok(version),
        version if matches!(version.swap_bytes(), 1..=3) => {
            Err("a big-endian GGUF file, which ggmill does not read".into())
        }
        version => Err(format!("GGUF version {version}; ggmill reads versions 2 and 3")),
    }
}

/// Checks that the tensors follow one another, and makes their offsets count from the start of the file. Returns what
/// is wrong with the first whose size is not that of its type.
fn place(tensors: &mut [TensorInfo], header_len: u64, alignment: u64, file_len: u64) -> Result<Option<String>, String> {
    let data_start = header_len.next_multiple_of(alignment);
    let next_offsets = Vec::from_iter(tensors.iter().skip(1).map(|next| Some(next.offset)).chain([None]));
    let mut names = HashSet::new();
    let mut misfit = None;
    let mut expected = 0u64;
    for (tensor, next_offset) in tensors.iter_mut().zip(next_offsets) {
        let TensorInfo {
            name,
            offset,
            record_offset,
            ..
        } = &*tensor;
        if !names.insert(name.clone()) {
            return Err(format!("tensor {name} (offset {record_offset}) appears twice"));
        }
        if *offset != expected {
            return Err(format!(
                "tensor {name} (offset {record_offset}) puts its data at {offset} instead of {expected}"
            ));
        }
        let room = next_offset
            .unwrap_or(file_len.saturating_sub(data_start))
            .saturating_sub(expected);
        // A file that is cut short, or has more at its end, says nothing of its last tensor's size.
        let takes_its_room = next_offset.is_none() || room == tensor.byte_len.next_multiple_of(alignment);
        if !tensor.ty.is_known() {
            tensor.byte_len = room;
        } else if !takes_its_room || !tensor.ty.fits(tensor.row_len()) {
            misfit.get_or_insert_with(|| describe_misfit(tensor, room, alignment));
            tensor.byte_len = room;
        }
        let end = expected.checked_add(tensor.byte_len).filter(|&end| end < 1 << 60);
        expected = end
            .ok_or_else(|| format!("tensor {} is impossibly large", tensor.name))?
            .next_multiple_of(alignment);
        tensor.offset += data_start;
    }
    Ok(misfit)
}

/// Forks of llama.cpp have given ids that it now uses to types of their own.
fn describe_misfit(tensor: &TensorInfo, room: u64, alignment: u64) -> String {
    let TensorInfo { name, ty, byte_len, .. } = tensor;
    let weights = tensor.shape.iter().product::<usize>() as u64;
    let problem = match ty.fits(tensor.row_len()) {
        true => format!("the offsets leave it {room} bytes instead of {byte_len}"),
        false => format!("rows of {} do not divide into its blocks", tensor.row_len()),
    };
    // Blocks hold f16 scales, so their size is even.
    let implied = (4..10).map(|power| 1 << power).find_map(|block_len: u64| {
        let blocks = Some(weights / block_len).filter(|&blocks| blocks > 0 && weights.is_multiple_of(block_len))?;
        let bytes = room / blocks / 2 * 2;
        (bytes > 0 && room - bytes * blocks < alignment)
            .then(|| format!("; they imply {bytes} bytes for each {block_len}"))
    });
    format!(
        "tensor {name} has type {}, which is {ty} with {} bytes for each {} weights, but {problem}{}. The file is damaged, \
         or from a fork of llama.cpp that gives this id to another type",
        ty.id(),
        ty.block_bytes(),
        ty.block_len(),
        implied.unwrap_or_default()
    )
}
