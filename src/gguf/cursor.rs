//! Reads little-endian fields from untrusted bytes.

/// How every error begins that more bytes might have prevented.
pub(crate) const CUT_SHORT: &str = "the file is cut short or damaged";

/// A position in a file. No read passes its end, and every error gives the offset.
pub(crate) struct Cursor<'a> {
    bytes: &'a [u8],
    pub position: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    pub fn at(bytes: &'a [u8], position: u64) -> Result<Self, String> {
        let mut cursor = Self::new(bytes);
        cursor.take(position)?;
        Ok(cursor)
    }

    pub fn remaining(&self) -> usize {
        self.bytes.len() - self.position
    }

    /// The bytes that were read since `start`.
    pub fn since(&self, start: usize) -> &'a [u8] {
        &self.bytes[start..self.position]
    }

    pub fn take(&mut self, len: u64) -> Result<&'a [u8], String> {
        let start = self.position;
        if len > self.remaining() as u64 {
            let end = self.bytes.len();
            return Err(format!(
                "{CUT_SHORT}:  offset {start} needs {len} bytes, but it ends at {end}"
            ));
        }
        self.position += len as usize;
        Ok(self.since(start))
    }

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

    /// A count of `things`, each of which takes at least `min_bytes` of what is left.
    pub fn count(&mut self, things: &str, min_bytes: usize) -> Result<usize, String> {
        let at = self.position;
        let count = self.u64()?;
        let left = self.remaining();
        if count > (left / min_bytes) as u64 {
            return Err(format!(
                "{CUT_SHORT}:  offset {at} announces {count} {things}, but {left} bytes are left"
            ));
        }
        Ok(count as usize)
    }

    pub fn string(&mut self) -> Result<&'a [u8], String> {
        let len = self.u64()?;
        self.take(len)
    }

    /// A string that must be UTF-8: a key or a tensor's name.
    pub fn name(&mut self) -> Result<&'a str, String> {
        let at = self.position;
        str::from_utf8(self.string()?).map_err(|_| format!("the name at offset {at} is not UTF-8"))
    }
}
