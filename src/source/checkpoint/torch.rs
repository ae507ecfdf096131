//! The tensors in a file that `torch.save` wrote: a pickle that describes them, and the storages that it points to.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::pickle::{Id, Object, Pickle};
use super::safetensors::{self, UNUSABLE};
use super::zip;
use crate::common::text;
use crate::gguf::TensorType;
use crate::gguf::cursor::Cursor;
use crate::source::Tensor;
use crate::sys::bytes::Bytes;

/// The start of a file from before PyTorch 1.6: a pickle of a number of ten bytes.
const LEGACY_MAGIC: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46";
pub(in crate::source) const PICKLE_NAME: &[u8] = b"data.pkl";
const MAX_DIMENSIONS: usize = 8;

/// A tensor as the pickle describes it. Sizes are in elements.
struct Description<'a> {
    storage: &'a str,
    ty: TensorType,
    width: usize,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

/// The type and the width of an element, from the name of a storage's class or of a dtype.
fn element(name: &str) -> Option<(TensorType, usize)> {
    Some(match name {
        "FloatStorage" | "float32" => (TensorType::F32, 4),
        "HalfStorage" | "float16" => (TensorType::F16, 2),
        "BFloat16Storage" | "bfloat16" => (TensorType::BF16, 2),
        "float8_e4m3fn" => (TensorType::F8_E4M3, 1),
        "UntypedStorage" | "ByteStorage" | "CharStorage" | "BoolStorage" | "float8_e5m2" => (UNUSABLE, 1),
        "ShortStorage" => (UNUSABLE, 2),
        "IntStorage" => (UNUSABLE, 4),
        "LongStorage" => (UNUSABLE, 8),
        "DoubleStorage" | "float64" => (safetensors::F64, 8),
        _ => return None,
    })
}

impl<'a> Pickle<'a> {
    /// Nothing is run in any case, but a file that asks for more than tensors is not one to trust.
    fn check_globals(&self) -> Result<(), String> {
        for object in &self.objects {
            match *object {
                Object::Global("collections", "OrderedDict") => {}
                Object::Global("torch._utils", "_rebuild_tensor_v2" | "_rebuild_tensor_v3" | "_rebuild_parameter") => {}
                Object::Global("torch" | "torch.storage", name) if element(name).is_some() => {}
                Object::Global(module, name) => {
                    return Err(format!(
                        "its pickle asks for {module:.80}.{name:.80}, which is not a tensor; ggmill runs no code from a file"
                    ));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn items(&self, id: Id) -> Option<&[Id]> {
        if let Object::Items(items) = &self.objects[id] {
            Some(items)
        } else {
            None
        }
    }

    fn text(&self, id: Id) -> Option<&'a str> {
        if let Object::Text(text) | Object::Global(_, text) = self.objects[id] {
            Some(text)
        } else {
            None
        }
    }

    fn size(&self, id: Id) -> Option<usize> {
        if let Object::Integer(number) = self.objects[id] {
            number.try_into().ok()
        } else {
            None
        }
    }

    fn sizes(&self, id: Id) -> Option<Vec<usize>> {
        self.items(id)
            .filter(|sizes| sizes.len() <= MAX_DIMENSIONS)?
            .iter()
            .map(|&size| self.size(size))
            .collect()
    }

    fn call(&self, id: Id) -> Option<(&'a str, &[Id])> {
        let Object::Call { function, arguments } = self.objects[id] else {
            return None;
        };
        self.text(function).zip(self.items(arguments))
    }

    fn describe(&self, id: Id) -> Option<Description<'a>> {
        let (function, arguments) = match self.call(id)? {
            ("_rebuild_parameter", [tensor, ..]) => self.call(*tensor)?,
            other => other,
        };
        let &[storage, offset, shape, strides, ..] = arguments else {
            return None;
        };
        let Object::Persistent(storage) = self.objects[storage] else {
            return None;
        };
        let &[_, class, key, ..] = self.items(storage)? else {
            return None;
        };
        let kind = if function == "_rebuild_tensor_v3" {
            *arguments.get(6)?
        } else {
            class
        };
        let (ty, width) = element(self.text(kind)?)?;
        let shape = self.sizes(shape)?;
        let strides = self.sizes(strides).filter(|strides| strides.len() == shape.len())?;
        Some(Description {
            storage: self.text(key)?,
            ty,
            width,
            offset: self.size(offset)?,
            shape,
            strides,
        })
    }

    /// The entries of a dictionary of tensors.
    fn tensors(&self, id: Id) -> Result<Vec<(&'a str, Description<'a>)>, String> {
        self.check_globals()?;
        let entries = self
            .items(id)
            .ok_or("its pickle is not a dictionary of tensors")?
            .as_chunks()
            .0;
        let entry = |&[key, value]: &[Id; 2]| {
            let name = self
                .text(key)
                .filter(|name| name.len() <= 1024)
                .ok_or("its pickle is not a dictionary of tensors")?;
            Ok((
                name,
                self.describe(value)
                    .ok_or_else(|| format!("its entry {name:?} is not a tensor; save only the state_dict"))?,
            ))
        };
        entries.iter().map(entry).collect()
    }
}

impl Description<'_> {
    /// Its elements in order. `None` if they do not all lie in `storage`. Copies may take up to `allowance` bytes in all.
    fn bytes(&self, storage: &Bytes, allowance: &mut usize) -> Option<Bytes> {
        // Sizes of 0 count as 1 here, so that no partial product of the shape can overflow later.
        self.shape
            .iter()
            .try_fold(self.width, |bytes, &size| bytes.checked_mul(size.max(1)))?;
        let count: usize = self.shape.iter().product();
        if count == 0 {
            return Some(storage.slice(0..0));
        }
        let dimensions = self.shape.iter().copied().zip(self.strides.iter().copied()).rev();
        let last = dimensions.clone().try_fold(self.offset, |at, (size, stride)| {
            at.checked_add((size - 1).checked_mul(stride)?)
        })?;
        let end = last
            .checked_add(1)?
            .checked_mul(self.width)
            .filter(|&end| end <= storage.len())?;
        let in_order = dimensions.clone().try_fold(1, |step, (size, stride)| {
            (size == 1 || stride == step).then_some(step * size)
        });
        if in_order.is_some() {
            return Some(storage.slice(self.offset * self.width..end));
        }
        // A view, such as a transposed matrix.
        *allowance = allowance.checked_sub(count * self.width)?;
        let element = |index: usize| {
            let step = |(at, rest), (size, stride): (usize, usize)| (at + rest % size * stride, rest / size);
            let (at, _) = dimensions.clone().fold((self.offset, index), step);
            &storage[at * self.width..][..self.width]
        };
        Some(Vec::from_iter((0..count).flat_map(element).copied()).into())
    }
}

type Contents<'a> = (Vec<(&'a str, Description<'a>)>, HashMap<&'a str, Range<usize>>);

fn read_archive(bytes: &[u8]) -> Result<Contents<'_>, String> {
    let entries = zip::entries(bytes)?;
    let place = |name: &[u8]| {
        entries
            .get(name)
            .ok_or_else(|| format!("the archive lacks {}", name.escape_ascii()))?
            .data(bytes)
    };
    if place(b"byteorder").is_ok_and(|place| &bytes[place] == b"big") {
        return Err("it was saved on a big-endian machine, which ggmill does not read".into());
    }
    let mut pickle = Pickle::default();
    let top = pickle.read(&mut Cursor::new(&bytes[place(PICKLE_NAME)?]))?;
    let tensors = pickle.tensors(top)?;
    let storages = tensors
        .iter()
        .map(|(_, tensor)| Ok((tensor.storage, place(format!("data/{}", tensor.storage).as_bytes())?)));
    let storages = storages.collect::<Result<_, String>>()?;
    Ok((tensors, storages))
}

/// Five pickles: the magic number, a version, facts of the machine, the tensors, and their storages' keys. Each storage
/// follows in that order, after its count of elements.
fn read_legacy(bytes: &[u8]) -> Result<Contents<'_>, String> {
    let mut cursor = Cursor::new(bytes);
    let mut pickle = Pickle::default();
    let ids = (0..5)
        .map(|_| pickle.read(&mut cursor))
        .collect::<Result<Vec<_>, _>>()?;
    let tensors = pickle.tensors(ids[3])?;
    let widths = HashMap::<_, _>::from_iter(tensors.iter().map(|(_, tensor)| (tensor.storage, tensor.width)));
    let mut storages = HashMap::new();
    for &key in pickle.items(ids[4]).unwrap_or_default() {
        let (&key, &width) = pickle
            .text(key)
            .and_then(|key| widths.get_key_value(key))
            .ok_or("it has a storage that no tensor uses")?;
        let len = cursor.count("elements", width)? * width;
        cursor.take(len as u64)?;
        storages.insert(key, cursor.position - len..cursor.position);
    }
    Ok((tensors, storages))
}

pub(crate) fn read(bytes: &Bytes, file: &Arc<Path>) -> Result<Vec<Tensor>, String> {
    let (tensors, storages) = if bytes.starts_with(zip::MAGIC) {
        read_archive(bytes)?
    } else if bytes.starts_with(LEGACY_MAGIC) {
        read_legacy(bytes)?
    } else {
        return Err(format!(
            "not a file that torch.save wrote: {}",
            text::describe_start(bytes)
        ));
    };
    let mut allowance = bytes.len();
    let mut tensor = |(name, description): (&str, Description)| {
        let storage = storages
            .get(description.storage)
            .map(|place| bytes.slice(place.clone()));
        let data = storage.and_then(|storage| description.bytes(&storage, &mut allowance));
        let data = data.ok_or_else(|| format!("tensor {name} does not fit in the storage that it names"))?;
        let shape = Vec::from_iter(description.shape.iter().rev().copied());
        Ok(safetensors::tensor(name, &shape, description.ty, data, file))
    };
    tensors.into_iter().map(&mut tensor).collect()
}
