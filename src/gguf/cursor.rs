//! A bounds-checked reader of little-endian fields, for parsing untrusted bytes.
//!
//! The GGUF reader uses it, and so do the readers of other binary formats, such as the ZIP archives of PyTorch
//! checkpoints.

/// The start of every error message that more bytes might have prevented. Code that downloads only a file's header
/// looks for it, to decide whether to fetch more.
pub(crate) const CUT_SHORT: &str = "the file is cut short or damaged";

/// A read position in a file's bytes. No read goes past their end, and every error gives the offset.
pub(crate) struct Cursor<'a> {
    bytes: &'a [u8],
    /// The offset of the next byte to be read.
    pub position: usize,
}

impl<'a> Cursor<'a> {
    /// Makes a cursor at the start of `bytes`.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    /// Makes a cursor at `position`, or fails if that is past the end of `bytes`.
    pub fn at(bytes: &'a [u8], position: u64) -> Result<Self, String> {
        let mut cursor = Self::new(bytes);
        cursor.take(position)?;
        Ok(cursor)
    }

    /// The number of bytes that are left to read.
    pub fn remaining(&self) -> usize {
        self.bytes.len() - self.position
    }

    /// Returns the bytes from the offset `start` up to the current position.
    pub fn since(&self, start: usize) -> &'a [u8] {
        &self.bytes[start..self.position]
    }

    /// Reads the next `len` bytes.
    pub fn take(&mut self, len: u64) -> Result<&'a [u8], String> {
        let start = self.position;
        if len > self.remaining() as u64 {
            let end = self.bytes.len();
            return Err(format!(
                "{CUT_SHORT}: offset {start} needs {len} bytes, but it ends at {end}"
            ));
        }
        self.position += len as usize;
        Ok(self.since(start))
    }

    /// Reads the next `N` bytes into an array.
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], String> {
        self.take(N as u64).map(|bytes| std::array::from_fn(|i| bytes[i]))
    }

    pub fn u8(&mut self) -> Result<u8, String> {
        self.array().map(u8::from_le_bytes)
    }

    pub fn u16(&mut self) -> Result<u16, String> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn u32(&mut self) -> Result<u32, String> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, String> {
        self.array().map(u64::from_le_bytes)
    }

    /// Reads a `u64` that announces a number of items, each of which takes at least `min_item_bytes`. A count that the
    /// remaining bytes cannot hold is an error, so it is safe to loop or allocate by the result. `item_name` is the
    /// plural noun for the error message.
    pub fn count(&mut self, item_name: &str, min_item_bytes: usize) -> Result<usize, String> {
        let offset = self.position;
        let count = self.u64()?;
        let left = self.remaining();
        if count > (left / min_item_bytes) as u64 {
            return Err(format!(
                "{CUT_SHORT}: offset {offset} announces {count} {item_name}, but {left} bytes are left"
            ));
        }
        Ok(count as usize)
    }

    /// Reads a GGUF string: a `u64` length, and then that many bytes, which need not be UTF-8.
    pub fn string(&mut self) -> Result<&'a [u8], String> {
        let len = self.u64()?;
        self.take(len)
    }

    /// Reads a GGUF string that must be UTF-8, such as a key or a tensor's name.
    pub fn name(&mut self) -> Result<&'a str, String> {
        let offset = self.position;
        str::from_utf8(self.string()?).map_err(|_| format!("the name at offset {offset} is not UTF-8"))
    }
}
