//! Lists the tensors in a file that `torch.save` wrote, such as `pytorch_model.bin`, without running any of its code.
//!
//! Such a file has a pickle of the `state_dict`, and flat arrays called storages. The pickle describes each tensor as a
//! view of a storage, with an offset, a shape and strides. Since PyTorch 1.6 the file is a ZIP archive, and before that
//! it was a plain sequence of pickles and storages. Both formats are read. A contiguous tensor is used in place.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::pickle::{Object, ObjectId, Pickle};
use super::{dtype, zip};
use crate::common::text;
use crate::gguf::TensorType;
use crate::gguf::cursor::Cursor;
use crate::source::Tensor;
use crate::sys::bytes::Bytes;

/// How a file from before PyTorch 1.6 starts. These are the first bytes of a pickle of PyTorch's ten-byte magic number.
const LEGACY_MAGIC: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46";
/// The name of the pickle inside a ZIP archive.
pub(in crate::source) const PICKLE_NAME: &[u8] = b"data.pkl";

/// The limits on a tensor's rank and on its name. A pickle can use one object many times, so they bound the memory that
/// a small file can take.
const MAX_DIMENSIONS: usize = 8;
const MAX_NAME_BYTES: usize = 1024;

const NOT_A_STATE_DICT: &str = "its pickle is not a dictionary of tensors";

/// What a file holds, in either format.
struct Contents<'a> {
    tensors: Vec<TensorView<'a>>,
    /// Where each storage lies in the file, by its key.
    storages: HashMap<&'a str, Range<usize>>,
}

/// A tensor as the pickle describes it. Its offset and strides are counted in elements.
struct TensorView<'a> {
    name: &'a str,
    /// The key of the storage that holds its elements.
    storage_key: &'a str,
    ty: TensorType,
    element_bytes: usize,
    /// Where its first element is in the storage.
    offset: usize,
    /// Its dimensions in PyTorch's order, with the outermost first.
    shape: Vec<usize>,
    strides: Vec<usize>,
}

/// Returns the tensors in `bytes`, which are the contents of `file`, under their checkpoint names.
pub(crate) fn read(bytes: &Bytes, file: &Arc<Path>) -> Result<Vec<Tensor>, String> {
    let contents = if bytes.starts_with(zip::LOCAL_HEADER_SIGNATURE) {
        read_archive(bytes)?
    } else if bytes.starts_with(LEGACY_MAGIC) {
        read_legacy(bytes)?
    } else {
        return Err(format!(
            "not a file that torch.save wrote: {}",
            text::describe_start(bytes)
        ));
    };
    // A view with a stride of 0 can be far larger than its storage, so all copies together are limited to the file's
    // size.
    let mut copy_budget = bytes.len();
    let mut tensors = Vec::new();
    for view in contents.tensors {
        let does_not_fit = || format!("tensor {} does not fit in the storage that it names", view.name);
        let storage_range = contents.storages.get(view.storage_key).ok_or_else(does_not_fit)?;
        let storage = bytes.slice(storage_range.clone());
        let data = view
            .contiguous_bytes(&storage, &mut copy_budget)
            .ok_or_else(does_not_fit)?;
        tensors.push(dtype::new_tensor(view.name, &view.shape, view.ty, data, file));
    }
    Ok(tensors)
}

/// Reads the ZIP format, in which the pickle is `data.pkl` and each storage is a file `data/KEY`.
fn read_archive(bytes: &[u8]) -> Result<Contents<'_>, String> {
    let entries = zip::read_entries(bytes)?;
    let find_file = |name: &[u8]| match entries.get(name) {
        Some(entry) => entry.data_range(bytes),
        None => Err(format!("the archive lacks {}", name.escape_ascii())),
    };
    if find_file(b"byteorder").is_ok_and(|range| &bytes[range] == b"big") {
        return Err("it was saved on a big-endian machine, which ggmill does not read".into());
    }
    let mut pickle = Pickle::default();
    let state_dict = pickle.read(&mut Cursor::new(&bytes[find_file(PICKLE_NAME)?]))?;
    let tensors = pickle.state_dict_tensors(state_dict)?;
    let mut storages = HashMap::new();
    for tensor in &tensors {
        let file_name = format!("data/{}", tensor.storage_key);
        storages.insert(tensor.storage_key, find_file(file_name.as_bytes())?);
    }
    Ok(Contents { tensors, storages })
}

/// Reads the format from before PyTorch 1.6. It has five pickles, of which the last lists the keys of the storages. The
/// storages follow in that order, each after a `u64` that counts its elements.
fn read_legacy(bytes: &[u8]) -> Result<Contents<'_>, String> {
    let mut cursor = Cursor::new(bytes);
    let mut pickle = Pickle::default();
    let _magic_number = pickle.read(&mut cursor)?;
    let _format_version = pickle.read(&mut cursor)?;
    let _system_info = pickle.read(&mut cursor)?;
    let state_dict = pickle.read(&mut cursor)?;
    let storage_keys = pickle.read(&mut cursor)?;
    let tensors = pickle.state_dict_tensors(state_dict)?;

    // The size of a storage's elements is known only from the tensors that use it.
    let element_bytes_by_key: HashMap<&str, usize> = tensors
        .iter()
        .map(|tensor| (tensor.storage_key, tensor.element_bytes))
        .collect();
    let mut storages = HashMap::new();
    for &key_id in pickle.as_items(storage_keys).unwrap_or_default() {
        const UNUSED_STORAGE: &str = "it has a storage that no tensor uses";
        let key = pickle.as_text(key_id).ok_or(UNUSED_STORAGE)?;
        let element_bytes = *element_bytes_by_key.get(key).ok_or(UNUSED_STORAGE)?;
        let size = cursor.count("elements", element_bytes)? * element_bytes;
        let start = cursor.position;
        cursor.take(size as u64)?;
        storages.insert(key, start..cursor.position);
    }
    Ok(Contents { tensors, storages })
}

/// Returns the type and the size in bytes of an element, from the name of a storage's class or of a dtype.
fn element_type(name: &str) -> Option<(TensorType, usize)> {
    Some(match name {
        "DoubleStorage" | "float64" => (dtype::F64, 8),
        "FloatStorage" | "float32" => (TensorType::F32, 4),
        "HalfStorage" | "float16" => (TensorType::F16, 2),
        "BFloat16Storage" | "bfloat16" => (TensorType::BF16, 2),
        "float8_e4m3fn" => (TensorType::F8_E4M3, 1),
        "ByteStorage" => (dtype::U8, 1),
        "CharStorage" => (TensorType::I8, 1),
        "UntypedStorage" | "BoolStorage" | "float8_e5m2" => (dtype::UNSUPPORTED, 1),
        "ShortStorage" => (dtype::UNSUPPORTED, 2),
        "IntStorage" => (TensorType::I32, 4),
        "LongStorage" => (TensorType::I64, 8),
        _ => return None,
    })
}

/// These methods interpret a pickle's objects as PyTorch's. Each `as_` method returns `None` for an object of another
/// kind.
impl<'a> Pickle<'a> {
    /// Returns the tensors in the dict `id`. It fails if the dict holds anything else.
    fn state_dict_tensors(&self, id: ObjectId) -> Result<Vec<TensorView<'a>>, String> {
        self.check_globals()?;
        let (entries, _) = self.as_items(id).ok_or(NOT_A_STATE_DICT)?.as_chunks();
        let mut tensors = Vec::new();
        for &[key, value] in entries {
            let name = match self.as_text(key) {
                Some(name) if name.len() <= MAX_NAME_BYTES => name,
                _ => return Err(NOT_A_STATE_DICT.into()),
            };
            let Some(tensor) = self.as_tensor(name, value) else {
                return Err(format!("its entry {name:?} is not a tensor; save only the state_dict"));
            };
            tensors.push(tensor);
        }
        Ok(tensors)
    }

    /// Refuses a pickle that names any function or class that a `state_dict` does not need. Nothing would be run in any
    /// case, but such a file is not one to trust.
    fn check_globals(&self) -> Result<(), String> {
        for object in &self.objects {
            let Object::Global(module, name) = *object else {
                continue;
            };
            let is_allowed = match module {
                "collections" => name == "OrderedDict",
                "torch._utils" => matches!(name, "_rebuild_tensor_v2" | "_rebuild_tensor_v3" | "_rebuild_parameter"),
                "torch" | "torch.storage" => element_type(name).is_some(),
                _ => false,
            };
            if !is_allowed {
                return Err(format!(
                    "its pickle asks for {module:.80}.{name:.80}, which is not a tensor; ggmill runs no code from a file"
                ));
            }
        }
        Ok(())
    }

    /// Interprets the call that would rebuild a tensor, which is one of these:
    ///
    /// ```text
    /// _rebuild_tensor_v2(storage, offset, shape, strides, requires_grad, hooks)
    /// _rebuild_tensor_v3(storage, offset, shape, strides, requires_grad, hooks, dtype)
    /// _rebuild_parameter(tensor, requires_grad, hooks)
    /// ```
    fn as_tensor(&self, name: &'a str, id: ObjectId) -> Option<TensorView<'a>> {
        const V3_DTYPE_ARGUMENT: usize = 6;

        let (function, arguments) = match self.as_call(id)? {
            ("_rebuild_parameter", [tensor, ..]) => self.as_call(*tensor)?,
            call => call,
        };
        let &[storage, offset, shape, strides, ..] = arguments else {
            return None;
        };
        // A storage's persistent id is the tuple `("storage", class, key, device, element_count)`.
        let Object::PersistentId(storage_id) = self.objects[storage] else {
            return None;
        };
        let &[_, storage_class, storage_key, ..] = self.as_items(storage_id)? else {
            return None;
        };
        let type_name = if function == "_rebuild_tensor_v3" {
            *arguments.get(V3_DTYPE_ARGUMENT)?
        } else {
            storage_class
        };
        let (ty, element_bytes) = element_type(self.as_text(type_name)?)?;
        let shape = self.as_dimensions(shape)?;
        let strides = self.as_dimensions(strides)?;
        if strides.len() != shape.len() {
            return None;
        }
        Some(TensorView {
            name,
            storage_key: self.as_text(storage_key)?,
            ty,
            element_bytes,
            offset: self.as_size(offset)?,
            shape,
            strides,
        })
    }

    fn as_items(&self, id: ObjectId) -> Option<&[ObjectId]> {
        match &self.objects[id] {
            Object::Items(items) => Some(items),
            _ => None,
        }
    }

    /// Returns a string, or the name of a function or class without its module.
    fn as_text(&self, id: ObjectId) -> Option<&'a str> {
        match self.objects[id] {
            Object::Text(text) | Object::Global(_, text) => Some(text),
            _ => None,
        }
    }

    /// Returns an integer that is not negative.
    fn as_size(&self, id: ObjectId) -> Option<usize> {
        match self.objects[id] {
            Object::Integer(number) => number.try_into().ok(),
            _ => None,
        }
    }

    /// Returns a tuple with a size for each dimension, such as a shape or strides.
    fn as_dimensions(&self, id: ObjectId) -> Option<Vec<usize>> {
        let items = self.as_items(id)?;
        if items.len() > MAX_DIMENSIONS {
            return None;
        }
        items.iter().map(|&item| self.as_size(item)).collect()
    }

    /// Returns the name of the function that a call is to, and its arguments.
    fn as_call(&self, id: ObjectId) -> Option<(&'a str, &[ObjectId])> {
        let Object::Call { function, arguments } = self.objects[id] else {
            return None;
        };
        Some((self.as_text(function)?, self.as_items(arguments)?))
    }
}

impl TensorView<'_> {
    /// Returns the tensor's elements in row-major order. A contiguous tensor is a slice of `storage`. Any other, such
    /// as a transposed matrix, is copied, and its size is subtracted from `copy_budget`.
    ///
    /// It returns `None` if an element lies outside the storage, or if the copy would exceed the budget.
    fn contiguous_bytes(&self, storage: &Bytes, copy_budget: &mut usize) -> Option<Bytes> {
        if self.size_overflows() {
            return None;
        }
        let element_count: usize = self.shape.iter().product();
        if element_count == 0 {
            return Some(storage.slice(0..0));
        }
        let end = self.end_in_storage()?;
        if end > storage.len() {
            return None;
        }
        if self.is_contiguous() {
            return Some(storage.slice(self.offset * self.element_bytes..end));
        }

        let size = element_count * self.element_bytes;
        *copy_budget = copy_budget.checked_sub(size)?;
        let mut copy = Vec::with_capacity(size);
        for index in 0..element_count {
            let start = self.storage_index(index) * self.element_bytes;
            copy.extend_from_slice(&storage[start..][..self.element_bytes]);
        }
        Some(copy.into())
    }

    /// Yields the size and the stride of each dimension, from the innermost to the outermost.
    fn dimensions(&self) -> impl Iterator<Item = (usize, usize)> {
        self.shape.iter().copied().zip(self.strides.iter().copied()).rev()
    }

    /// Whether the tensor's size in bytes overflows. A dimension of 0 counts as 1 here, so that no product of only some
    /// of the dimensions can overflow later.
    fn size_overflows(&self) -> bool {
        let mut bytes = self.element_bytes;
        for &size in &self.shape {
            match bytes.checked_mul(size.max(1)) {
                Some(product) => bytes = product,
                None => return true,
            }
        }
        false
    }

    /// Returns the offset in bytes just past the last element, or `None` if that overflows. The tensor must not be
    /// empty.
    fn end_in_storage(&self) -> Option<usize> {
        let mut last_element = self.offset;
        for (size, stride) in self.dimensions() {
            last_element = last_element.checked_add((size - 1).checked_mul(stride)?)?;
        }
        last_element.checked_add(1)?.checked_mul(self.element_bytes)
    }

    /// Whether the elements follow one another in row-major order. The stride of a dimension of size 1 does not matter.
    fn is_contiguous(&self) -> bool {
        let mut expected_stride = 1;
        for (size, stride) in self.dimensions() {
            if size != 1 && stride != expected_stride {
                return false;
            }
            expected_stride *= size;
        }
        true
    }

    /// Maps an element's index in row-major order to its index in the storage.
    fn storage_index(&self, flat_index: usize) -> usize {
        let mut storage_index = self.offset;
        let mut outer_index = flat_index;
        for (size, stride) in self.dimensions() {
            storage_index += outer_index % size * stride;
            outer_index /= size;
        }
        storage_index
    }
}
