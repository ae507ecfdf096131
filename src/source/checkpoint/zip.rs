//! Where the files of a ZIP archive lie. PyTorch stores them uncompressed, so they can be mapped in place.

use std::collections::HashMap;
use std::ops::Range;

use crate::gguf::cursor::Cursor;

pub(in crate::source) const MAGIC: &[u8] = b"PK\x03\x04";
/// The records that end an archive take no more than this, with a short comment.
pub(in crate::source) const TAIL_BYTES: usize = 1024;
/// In a field of 32 bits, this says that the number is in the ZIP64 form.
const ELSEWHERE: u64 = u32::MAX as u64;

/// The place of the central directory, read from the archive's tail.
pub(in crate::source) fn directory(bytes: &[u8]) -> Result<Range<usize>, String> {
    let tail = bytes.len().saturating_sub(TAIL_BYTES);
    let find = |magic: &[u8]| {
        bytes[tail..]
            .windows(4)
            .rposition(|window| window == magic)
            .map(|at| (tail + at) as u64)
    };
    let end = find(b"PK\x05\x06").ok_or("the archive is cut short; download it again")?;
    let (len, start) = match find(b"PK\x06\x06") {
        Some(long_end) => {
            let mut cursor = Cursor::at(bytes, long_end + 40)?;
            (cursor.u64()?, cursor.u64()?)
        }
        None => {
            let mut cursor = Cursor::at(bytes, end + 12)?;
            (cursor.u32()?.into(), cursor.u32()?.into())
        }
    };
    within(bytes, start, len)
}

fn within(bytes: &[u8], start: u64, len: u64) -> Result<Range<usize>, String> {
    Cursor::at(bytes, start)?.take(len)?;
    Ok(start as usize..(start + len) as usize)
}

#[derive(Clone, Copy)]
pub(in crate::source) struct Entry {
    /// Where its own header starts. That is 30 bytes, and then two fields of the lengths that it gives.
    pub header: u64,
    pub len: u64,
}

impl Entry {
    pub fn data(self, bytes: &[u8]) -> Result<Range<usize>, String> {
        let mut cursor = Cursor::at(bytes, self.header)?;
        cursor.take(26)?;
        let fields = u64::from(cursor.u16()?) + u64::from(cursor.u16()?);
        within(bytes, self.header + 30 + fields, self.len)
    }
}

/// By name, without the one folder that holds them all.
pub(in crate::source) fn entries(bytes: &[u8]) -> Result<HashMap<&[u8], Entry>, String> {
    let mut cursor = Cursor::new(&bytes[directory(bytes)?]);
    let mut entries = HashMap::new();
    while cursor.remaining() > 0 {
        let fixed = cursor.take(46)?;
        let short = |at: usize| u64::from(u16::from_le_bytes([fixed[at], fixed[at + 1]]));
        let long = |at: usize| short(at) | short(at + 2) << 16;
        if !fixed.starts_with(b"PK\x01\x02") {
            return Err("the archive's directory is damaged".into());
        } else if short(10) != 0 {
            return Err("the archive has been compressed; save the weights again with torch.save".into());
        }
        let name = cursor.take(short(28))?;
        let mut extras = Cursor::new(cursor.take(short(30))?);
        cursor.take(short(32))?;
        let mut numbers = [long(24), long(20), long(42)];
        while extras.remaining() > 0 {
            let is_zip64 = extras.u16()? == 1;
            let len = extras.u16()?;
            let mut field = Cursor::new(extras.take(len.into())?);
            for number in numbers.iter_mut().filter(|number| is_zip64 && **number == ELSEWHERE) {
                *number = field.u64()?;
            }
        }
        let [len, _, header] = numbers;
        let inner = name.splitn(2, |&byte| byte == b'/').last().unwrap_or(name);
        entries.insert(inner, Entry { header, len });
    }
    Ok(entries)
}
